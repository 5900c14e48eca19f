"""Triangles and diagonals."""

from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.numpy_api.joining import pad_with
from fedtypes.core.tensor.numpy_api.shapes import on_array
from fedtypes.core.tensor.operands import shape_error
from fedtypes.core.tensor.primitives.layout import iota


def _offsets(m: Array) -> Array:
    """How far each cell lies above the main diagonal. A vector stands for the rows of a square."""
    if not m.ndim:
        raise shape_error("a scalar has no triangles")
    return iota(m.dims[-1], np.int32) - iota(m.dims[-min(2, m.ndim)], np.int32)[:, None]


def _only(mask: Array, m: Array) -> Array:
    return np.where(mask, m, np.zeros((), m.dtype))


@on_array(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    return _only(_offsets(m) <= k, m)


@on_array(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    return _only(_offsets(m) >= k, m)


@on_array(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    row, column = max(0, -int(offset)), max(0, int(offset))
    steps = iota(dims.maximum(0, dims.minimum(a.dims[-2] - row, a.dims[-1] - column)))
    return a[..., steps + row, steps + column]


@on_array(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@on_array(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise shape_error("np.diag takes a vector or a matrix", v.dims)
    if v.ndim == 2:
        return diagonal(v, k)
    columns = pad_with(v, [(max(0, int(k)), max(0, -int(k)))])
    return _only(_offsets(columns) == k, columns)
