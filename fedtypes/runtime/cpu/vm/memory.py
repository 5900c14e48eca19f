"""Raw memory, held by NumPy arrays."""

import ctypes
import sys
from typing import Any

import numpy as np

from fedtypes.runtime.cpu.native.abi import ALIGNMENT

_Anywhere: Any = ctypes.c_char * (sys.maxsize // 2)
_GUARD_SIZE, _GUARD_BYTE = 4 * ALIGNMENT, 0xFF  # As floats, guard bytes are NaN, so reading them shows too.
_HUGE_PAGE = 2**21


def address_of(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # That is the quick way, but not for read-only or empty arrays.
        return array.ctypes.data


def as_native(value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """An array that kernels can read. It is a copy only if it has to be."""
    if (
        type(value) is np.ndarray
        and value.dtype == dtype
        and (flags := value.flags).c_contiguous
        and flags.aligned
    ):
        return value
    return np.array(value, dtype, order="C")


def copy_from(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return np.ndarray(shape, dtype, _Anywhere.from_address(address)).copy()


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


class Memory:
    """Aligned bytes. With `guarded`, they lie between others that nothing may write."""

    def __init__(self, size: int, guarded: bool = False, *, huge: bool = False) -> None:
        margin, unit = _GUARD_SIZE * guarded, _HUGE_PAGE if huge else ALIGNMENT
        self._bytes = np.empty(round_up(size, unit) + unit + 2 * margin, np.uint8)
        self._start = margin + -(address_of(self._bytes) + margin) % unit
        self.address, self._size, self._guarded = address_of(self._bytes) + self._start, size, guarded
        if guarded:
            self._bytes.fill(_GUARD_BYTE)

    def check_guards(self) -> None:
        if self._guarded:
            guards = np.concatenate([self._bytes[: self._start], self._bytes[self._start + self._size :]])
            if (guards != _GUARD_BYTE).any():
                raise MemoryError("a kernel wrote outside its buffer")
