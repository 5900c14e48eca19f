"""Checks and joins the named arrays that files hold."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike

Examples = dict[str, np.ndarray]


def check_one_length(arrays: Examples, keys: Mapping[str, str], place: str) -> int:
    """The number of rows, which each array must have. `keys` gives their names in the file."""
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = {keys[name]: array.shape for name, array in arrays.items()}
        hint = 'choose some, as in `fields={"x": "x_train", "y": "y_train"}`'
        raise data_error(f"{place}: the arrays must have one length, and their shapes are {shapes}", hint)
    return int(lengths.pop()[0])


def check_alike(arrays: Examples, first: Examples, place: str) -> None:
    """Raises unless one client's examples have the fields and shapes of the `first` client's."""
    if arrays.keys() != first.keys():
        raise data_error(f"{place}: expected the fields {sorted(first)}, found {sorted(arrays)}")
    for name, array in arrays.items():
        if _kind(array) != _kind(first[name]):
            raise data_error(f"{place}, field {name!r}: expected {_kind(first[name])}, found {_kind(array)}")


def joined(parts: Sequence[Examples], path: PathLike) -> Examples:
    """The examples of all parts in turn."""
    if not parts:
        raise data_error(f"{path} has no examples")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _kind(array: np.ndarray) -> str:
    return f"{'text' if array.dtype.kind == 'U' else 'numbers'} of shape {list(array.shape[1:])}"
