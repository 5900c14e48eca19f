"""Client ids, which are text."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, warn
from fedtypes.core.tensor.masks import check_unmasked
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.marks import missing_among, trimmed


def as_id(value: Any) -> str:
    """The id that a text or a whole number stands for."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer) or (isinstance(value, float | np.floating) and value % 1 == 0):
        return str(int(value))
    raise FedtypesTypeError(f"a client id is text or a whole number, found {value!r}")


def as_ids(values: Iterable[Any]) -> tuple[str, ...]:
    """The ids in a list."""
    if isinstance(values, str) or not np.iterable(values):
        raise FedtypesTypeError(f"expected a list of client ids, found {values!r}")
    return tuple(map(as_id, values))


def distinct_ids(values: Iterable[Any]) -> tuple[str, ...]:
    """The ids of different clients."""
    ids = as_ids(values)
    if len(set(ids)) < len(ids):
        raise data_error(f"the client id {collections.Counter(ids).most_common(1)[0][0]!r} is given twice")
    return ids


def without_twins(names: Sequence[Any]) -> list[str]:
    """The ids for these names, of which those that differ only in blanks become one. The others stay.

    It warns of any that may stand for a missing id, since arrays have no rule for what is missing.
    """
    ids = [as_id(name) for name in names]
    plain = {text: trimmed(text) for text in ids}
    spellings = collections.Counter(plain.values())
    if marks := missing_among(spellings):
        problem = (
            f"the client id {min(marks)!r} may stand for a missing one, and its rows count as one client"
        )
        warn(problem, Code.DOUBTFUL_DATA, hint="leave those rows out, or give the client another id")
    return [plain[text] if spellings[plain[text]] > 1 else text for text in ids]


def group_by_id(names: Iterable[Any], codes: np.ndarray) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """Groups rows, of which row `i` belongs to `names[codes[i]]`.

    Returns:
        The sorted ids, the rows of each in turn and in their original order, and how many rows each has.
    """
    texts = [as_id(name) for name in names]
    ids = tuple(sorted(set(texts)))
    positions = {text: position for position, text in enumerate(ids)}
    owners = np.array([positions[text] for text in texts], np.int64)[codes]
    sizes = np.bincount(owners, minlength=len(ids))
    # A sort of keys that end in the row's number is several times as fast as a stable argsort.
    keys = owners * len(owners) + np.arange(len(owners))
    keys.sort()
    return ids, np.remainder(keys, len(keys), out=keys), sizes


def number_values(values: Any) -> tuple[list[Any], np.ndarray]:
    """The different ids in an array, and for each row the number of its id."""
    check_unmasked(values, "the column of client ids")
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim != 1:
        raise data_error(f"expected one client id for each row, found an array of shape {array.shape}")
    if array.dtype.kind not in "iuUS":
        for row, value in enumerate(array):
            if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
                raise data_error(f"row {row} has no client id")
        array = np.array([as_id(value) for value in array], str)
    names, codes = np.unique(array, return_inverse=True)
    return (np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names).tolist(), codes
