"""Safetensors files with a JSON header and a checksum, which safetensors itself lacks."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.files import accessing, write_atomically

FORMAT_VERSION = 1
_KEY = "fedtypes"  # One entry holds the whole header: safetensors writes several in any order.


class DamagedFileError(FedtypesValueError):
    """A file is not as it was written."""

    _default_code = Code.FORMAT


def write_tensors(path: Path, tensors: Mapping[str, Any], **header: Any) -> str:
    """Writes the file atomically, and gives its checksum."""
    # safetensors copies an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(x, x.dtype.newbyteorder("<"), order="C") for name, x in tensors.items()}
    header["format_version"] = FORMAT_VERSION
    checksum = _checksum(dense, header)
    write_atomically(path, safetensors.numpy.save(dense, {_KEY: json.dumps({**header, "sha256": checksum})}))
    return checksum


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and the header of a file that is intact. That of another tool's file is empty."""
    with accessing(path, "read"):
        if not path.exists():
            raise DamagedFileError(f"{path} is damaged: it is gone")
        path.open("rb").close()  # Whatever keeps safetensors from opening a file, it calls the file missing.
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored = (file.metadata() or {}).get(_KEY)
                tensors = {name: _tensor(file, name, path) for name in file.keys()}  # noqa: SIM118 (no dict)
            if stored is None:
                return tensors, {}
            header = json.loads(stored)
            intact = header["sha256"] == _checksum(
                tensors, {k: x for k, x in header.items() if k != "sha256"}
            )
        except FedtypesValueError:
            raise
        except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
            raise DamagedFileError(f"{path} is damaged: {error}") from error
    if not intact:
        raise DamagedFileError(f"{path} is damaged: its checksum is wrong")
    if header["format_version"] > FORMAT_VERSION:
        raise FedtypesValueError(
            f"{path} has format version {header['format_version']}, and this fedtypes reads {FORMAT_VERSION}",
            Code.FORMAT,
            hint="upgrade fedtypes",
        )
    return tensors, header


def _tensor(file: Any, name: str, path: Path) -> Any:
    dtype = file.get_slice(name).get_dtype()
    if dtype.startswith(("BF", "F8", "F6_", "F4")):
        message = f"{path} holds {name!r} as {dtype}, which NumPy lacks"
        raise FedtypesValueError(message, Code.FORMAT, hint="save the tensors as float32 or float16")
    return file.get_tensor(name)


def _checksum(tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> str:
    layout = {name: (x.dtype.name, x.shape) for name, x in tensors.items()}
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
