"""Reads HDF5 files with a group for each client, as TensorFlow Federated's older data sets have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtypes.core.checks import choices
from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.examples import Examples, check_alike, check_one_length, joined
from fedtypes.simulation.data.readers.files import PathLike, reading


def read_hdf5(
    path: PathLike, group: str, fields: Mapping[str, str] | None
) -> tuple[Examples, list[str], list[int]]:
    """The examples under `group`, client after client, with the clients' names and sizes."""
    h5py = require("h5py", "data")
    sizes: dict[str, int] = {}
    parts: list[Examples] = []
    with reading(path) as file:
        file.stat()  # h5py's own error for a missing file is a page of its flags.
        with h5py.File(file, "r") as root:
            if not isinstance(clients := root.get(group), h5py.Group):
                raise data_error(f"{path} has no group {group!r}", choices(group, root))
            for name, client in clients.items():
                place = f"{path}, client {name!r}"
                if not isinstance(client, h5py.Group):
                    raise data_error(f"{place}: expected a group with an array for each feature")
                keys = dict(fields or zip(client, client))
                arrays = {field: _array(client, key, place) for field, key in keys.items()}
                sizes[name] = check_one_length(arrays, keys, place) if arrays else 0
                if sizes[name]:
                    parts.append(arrays)
                    check_alike(arrays, parts[0], place)
    return joined(parts, path), list(sizes), list(sizes.values())


def _array(client: Any, key: str, place: str) -> np.ndarray:
    h5py = require("h5py", "data")
    if not isinstance(stored := client.get(key), h5py.Dataset):
        raise data_error(f"{place} has no array {key!r}", choices(key, client))
    if h5py.check_string_dtype(stored.dtype):
        try:
            return np.array(stored.asstr("utf-8")[()], str)
        except UnicodeDecodeError as error:
            raise data_error(f"{place}, field {key!r}: the text is not UTF-8") from error
    if stored.dtype.kind not in "biuf" or stored.shape is None:
        raise data_error(f"{place}, field {key!r}: expected numbers or text, found {stored.dtype}")
    return np.asarray(stored[()], stored.dtype.newbyteorder("="))
