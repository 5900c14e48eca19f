"""Reads NumPy's archives, without ever unpickling."""

from collections.abc import Mapping

import numpy as np

from fedtypes.core.checks import choices
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.examples import check_one_length
from fedtypes.simulation.data.readers.files import PathLike, reading


def read_npz(
    path: PathLike, client_column: str | None, fields: Mapping[str, str] | None
) -> dict[str, np.ndarray]:
    """The arrays that `fields` names, or all, and the clients' ids. They have one length."""
    with reading(path) as file, file.open("rb") as stream:
        archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
        keys = dict(fields or zip(archive.files, archive.files))
        if client_column is not None:
            keys[client_column] = client_column
        arrays = {}
        for name, key in keys.items():
            if key not in archive.files:
                raise data_error(f"{path} has no array {key!r}", choices(key, archive.files))
            try:
                array = np.asarray(archive[key])
            except ValueError as error:
                hint = "save numbers or `str` arrays: objects need pickle, which can run code"
                raise data_error(f"{path}: cannot read the array {key!r}: {error}", hint) from error
            arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    check_one_length(arrays, keys, str(path))
    return arrays
