"""The file of a saved computation: a heading with the version, a checksum, one line of JSON, and arrays."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError, FedtypesValueError, user_frames
from fedtypes.core.files import accessing, write_atomically
from fedtypes.core.language.computation import Computation
from fedtypes.core.saving.reader import read_computation
from fedtypes.core.saving.validation import MAX_FILE_BYTES, MAX_TEXT_BYTES, check_limit, invalid
from fedtypes.core.saving.writer import write_computation

VERSION = 1
_HEADING = re.compile(rb"fedtypes computation ([0-9]{1,9})\n")


def save(computation: Computation, path: str | os.PathLike[str]) -> None:
    """Stores `computation` in a file that holds no pickle and no code, replacing any earlier one at once.

    A computation that runs opaque code, such as a `python_computation`, is refused.
    """
    with user_frames:
        target = _to_path(path)
        description, arrays = write_computation(computation)
        body = json.dumps(description, separators=(",", ":")).encode() + b"\n" + arrays
        content = b"fedtypes computation %d\n%s\n%s" % (VERSION, _checksum(body), body)
        _decode(content, f"cannot save `{computation.__name__}`")  # Never write what could not be read.
        write_atomically(target, content)


def load(path: str | os.PathLike[str]) -> Computation:
    """The computation that `save` stored. Its types are checked again, and nothing is imported or run."""
    with user_frames:
        source = _to_path(path)
        with accessing(source, "read"), source.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            check_limit(size, MAX_FILE_BYTES, "bytes")
            content = file.read(size)
        return _decode(content, f"cannot load {source}")


def _to_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FedtypesTypeError(f"expected the path of a file, found {path!r}", Code.SIGNATURE)
    if not Path(path).name or "\0" in str(path):
        raise FedtypesValueError(f"{str(path)!r} is not the path of a file", Code.STORAGE)
    return Path(path)


def _checksum(body: bytes | memoryview) -> bytes:
    return b"sha256 " + hashlib.sha256(body).hexdigest().encode()


def _decode(content: bytes, context: str) -> Computation:
    try:
        return read_computation(*_split(content))
    except FedtypesError as error:
        code = Code.LIMIT if error.code is Code.LIMIT else Code.FORMAT
        raise FedtypesValueError(f"{context}: {error.message}", code, details=error.details) from None
    except Exception as error:  # Type rules and lookups assume the operands that tracing gives them.
        raise invalid(f"{context}: it is malformed ({type(error).__name__}: {error!s:.200})") from None


def _split(content: bytes) -> tuple[Any, memoryview]:
    """The description and the bytes of the arrays."""
    check_limit(len(content), MAX_FILE_BYTES, "bytes")
    heading = _HEADING.match(content)
    if heading is None:
        raise invalid("it is not a saved computation")
    if (version := int(heading[1])) != VERSION:
        raise invalid(f"it has version {version} of the format, and this fedtypes reads version {VERSION}")
    start = content.find(b"\n", heading.end()) + 1
    if content[heading.end() : start] != _checksum(memoryview(content)[start:]) + b"\n":
        raise invalid("it is damaged or cut short, since its checksum differs")
    stop = content.index(b"\n", start)
    check_limit(stop - start, MAX_TEXT_BYTES, "bytes besides its arrays")
    return json.loads(content[start:stop]), memoryview(content)[stop + 1 :]
