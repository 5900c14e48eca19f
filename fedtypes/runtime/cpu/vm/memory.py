"""Raw memory, held by NumPy arrays."""

import ctypes
import sys
from typing import Any

import numpy as np

from fedtypes.core.shared import find_shared
from fedtypes.runtime.cpu.native.abi import ALIGNMENT

TOO_MANY_ELEMENTS = "an array has more elements than 64 bits can count"
_UnboundedBytes: Any = ctypes.c_char * (sys.maxsize // 2)
_GUARD_SIZE, _GUARD_BYTE = 4 * ALIGNMENT, 0xFF  # As floats, guard bytes are NaN, so reading them shows too.
HUGE_PAGE = 2**21
# On a huge page, weights of about this size or more cannot collide with themselves in the cache.
_LARGE_WEIGHTS = 2**18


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
    """An array that outlives the memory at `address`. One that can never change needs no copy."""
    view = np.ndarray(shape, dtype, _UnboundedBytes.from_address(address))
    return view.copy() if (shared := find_shared(view)) is None else shared


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


class Memory:
    """Aligned bytes. With `guarded`, they lie between others that nothing may write.

    From the size `huge_from` on, they take whole huge pages.
    """

    def __init__(self, size: int, guarded: bool = False, huge_from: int = _LARGE_WEIGHTS) -> None:
        if size > sys.maxsize // 2:
            raise MemoryError(f"cannot allocate {size:,} bytes")
        margin, unit = _GUARD_SIZE * guarded, HUGE_PAGE if size >= huge_from and not guarded else ALIGNMENT
        self._bytes = np.empty(round_up(size, unit) + unit + 2 * margin, np.uint8)
        self._start = margin + -(address_of(self._bytes) + margin) % unit
        self.address, self.size, self._guarded = address_of(self._bytes) + self._start, size, guarded
        if guarded:
            self._bytes.fill(_GUARD_BYTE)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """An array that keeps this memory alive."""
        return np.ndarray(shape, dtype, self._bytes, self._start + offset)

    def check_guards(self) -> None:
        if self._guarded:
            guards = np.concatenate([self._bytes[: self._start], self._bytes[self._start + self.size :]])
            if (guards != _GUARD_BYTE).any():
                raise MemoryError("a kernel wrote outside its buffer")
