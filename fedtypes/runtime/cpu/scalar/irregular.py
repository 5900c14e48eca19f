"""Kernels whose accesses depend on the data. On a bad index they return 1, and touch nothing out of range."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.runtime.cpu.scalar.numba_support import Pointer, copy_bytes, inlined, pointer

Kernel = Callable[[Pointer, Pointer, int, int], int]


def check_index(dtype: Any) -> Kernel:
    is_signed = np.dtype(dtype).kind == "i"

    def kernel(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        out, given = pointer(r[o[0]], np.int64), pointer(r[o[1]], dtype)
        count, size, wraps = r[o[2]], r[o[3]], r[o[4]]
        for i in range(count):
            index = np.int64(given[i])
            if index < 0 and wraps and is_signed:
                index += size
            if not 0 <= index < size:
                return 1
            out[i] = index
        return 0

    return kernel


def gather(dtype: Any) -> Kernel:
    itemsize = np.dtype(dtype).itemsize

    def kernel(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        out, table, indices = r[o[0]], r[o[1]], pointer(r[o[2]], np.int64)
        count, rows, width = r[o[3]], r[o[4]], r[o[5]]
        for i in range(count):
            if not 0 <= indices[i] < rows:
                return 1
            if width == 1:
                pointer(out, dtype)[i] = pointer(table, dtype)[indices[i]]
            else:
                copy_bytes(
                    out + i * width * itemsize, table + indices[i] * width * itemsize, width * itemsize
                )
        return 0

    return kernel


def scatter(dtype: Any) -> Kernel:
    def kernel(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        table, updates, indices = pointer(r[o[0]], dtype), pointer(r[o[1]], dtype), pointer(r[o[2]], np.int64)
        count, rows, width, adds = r[o[3]], r[o[4]], r[o[5]], r[o[6]]
        for i in range(count):
            if not 0 <= indices[i] < rows:
                return 1
            start = indices[i] * width
            for j in range(width):
                table[start + j] = (
                    dtype(table[start + j] + updates[i * width + j]) if adds else updates[i * width + j]
                )
        return 0

    return kernel


def cumsum(dtype: Any) -> Kernel:
    def kernel(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        out, x, rows, length = pointer(r[o[0]], dtype), pointer(r[o[1]], dtype), r[o[2]], r[o[3]]
        for row in range(rows):
            total = dtype(0)
            for i in range(row * length, (row + 1) * length):
                total = dtype(total + x[i])
                out[i] = total
        return 0

    return kernel


@inlined
def _merge(x: Pointer, source: Pointer, target: Pointer, start: int, middle: int, stop: int) -> None:
    left, right = start, middle
    for i in range(start, stop):
        takes_right = left == middle
        if left < middle and right < stop:
            a, b = x[source[left]], x[source[right]]
            takes_right = (b < a) | ((a != a) & (b == b))  # NaN sorts last.
        target[i] = source[right if takes_right else left]
        left, right = left + (not takes_right), right + takes_right


def argsort(dtype: Any) -> Kernel:
    """A merge sort, since the order of equal keys must be the same everywhere."""
    itemsize = np.dtype(dtype).itemsize

    def kernel(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        rows, length = r[o[2]], r[o[3]]
        for row in range(rows):
            out, x = r[o[0]] + 8 * row * length, pointer(r[o[1]] + itemsize * row * length, dtype)
            source, target, run = out, r[o[4]], 1
            for i in range(length):
                pointer(out, np.int64)[i] = i
            while run < length:
                start = 0
                while start < length:
                    middle, stop = min(start + run, length), min(start + 2 * run, length)
                    _merge(x, pointer(source, np.int64), pointer(target, np.int64), start, middle, stop)
                    start = stop
                source, target, run = target, source, 2 * run
            if source != out:
                copy_bytes(out, source, 8 * length)
        return 0

    return kernel
