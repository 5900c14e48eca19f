"""Large arrays that can never change, so that graphs, arguments and results hold them without a copy.

A graph holds any immutable array as it is. A shared array is an immutable one that calls also hand back as it
is, where their results are otherwise copies that may be written to. Any other array is copied on its way into
a graph and out of a call, since its owner may write to it.
"""

import weakref
from typing import Any

import numpy as np

LEAST_SHARED_BYTES = 2**18
"""A smaller array costs little to copy, and so stays an ordinary one that its owner may change."""

_by_place: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


class _Memory:
    """Keeps memory alive, and shows it as read-only in a way that no array's flags can undo."""

    def __init__(self, owner: Any, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": shape,
            "typestr": dtype.str,
        }


def immutable_memory(owner: Any, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An immutable array on memory in C order, which stays as it is for as long as `owner` lives."""
    return np.asarray(_Memory(owner, address, shape, dtype))


def is_immutable(array: np.ndarray) -> bool:
    """Whether the array is an immutable one itself, shared or not."""
    return isinstance(array.base, _Memory)


def read_only_copy(array: np.ndarray) -> np.ndarray:
    """A copy in C order. A large one is immutable, and so needs no further copy."""
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return immutable_memory(copy, copy.ctypes.data, copy.shape, copy.dtype) if _is_large(copy) else copy


def share_memory(owner: Any, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """As `immutable_memory`, but the array is shared."""
    array = immutable_memory(owner, address, shape, dtype)
    return _by_place.setdefault(_place(array), array)


def share(array: np.ndarray, like: Any = None) -> np.ndarray:
    """A shared array with the same values, or `array` itself if it is too small to be worth it.

    It is a copy only if `array` is not shared yet, and `like` is no shared array of the same bits.
    """
    if not _is_large(array):
        return array
    if (found := find_shared(array)) is not None:
        return found
    if (found := find_shared(like)) is not None and same_bits(array, found):
        return found
    copy = np.array(array, order="C")
    return share_memory(copy, copy.ctypes.data, copy.shape, copy.dtype)


def share_like(value: Any, like: Any) -> Any:
    """`value`, shared if `like` is: for a value that takes the place of another, as one from a file does."""
    return value if find_shared(like) is None else share(value, like)


def find_shared(value: Any) -> np.ndarray | None:
    """The shared array that `value` is, or is a whole view of, if any."""
    return _by_place.get(_place(value)) if _is_large(value) else None


def is_shared(value: Any) -> bool:
    """Whether `value` is a shared array itself."""
    return value is not None and find_shared(value) is value


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays of numbers are alike in dtype, shape and every bit, so NaN equals NaN."""
    bits = f"u{a.dtype.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes >= LEAST_SHARED_BYTES and value.dtype.kind in "biuf"


def _place(array: np.ndarray) -> Any:
    return array.ctypes.data, array.shape, array.flags.c_contiguous, array.dtype
