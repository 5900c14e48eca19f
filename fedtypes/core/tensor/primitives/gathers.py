"""Primitives that index the rows of an array with another."""

from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dtype_error, ranked, same_dtype, shape_error
from fedtypes.core.tensor.primitives.layout import (
    Mapped,
    all_mapped,
    broadcast,
    iota,
    join_leading,
    reshape,
    zeros_as,
)


def _check_index_type(index: Shaped, *, size: Dim, wrap: bool) -> Shaped:
    if index.dtype.kind not in "iu":
        raise dtype_error(
            "an index, label or token must be an integer", index, hint="use `x.astype(np.int32)`"
        )
    return Shaped(np.dtype(np.int64), ranked(index))


def _check_index(index: np.ndarray, *, size: int, wrap: bool) -> np.ndarray:
    outside = (index < (-size if wrap else 0)) | (index >= size)
    if outside.any():
        message = f"the index or label {index[outside].flat[0]} is out of range for size {size}"
        raise FedtypesValueError(message, Code.INDEX)
    index = index.astype(np.int64)
    return np.where(index < 0, index + size, index)


CHECK_INDEX = Op(
    "check_index",
    _check_index_type,
    _check_index,
    effect=True,
    batch=lambda mapped, index, *, size, wrap: check_index(index, size, wrap=wrap),
)


def check_index(index: Array, size: Dim, *, wrap: bool = False) -> Array:
    """`index` as int64 in `[0, size)`, or an error. With `wrap`, negative ones count from the end."""
    return apply(CHECK_INDEX, index, size=size, wrap=wrap)


def _gather_type(x: Shaped, index: Shaped) -> Shaped:
    if not ranked(x):
        raise shape_error("a scalar cannot be indexed")
    if index.dtype != np.int64:
        raise dtype_error("the rows must be int64", index)
    return Shaped(x.dtype, ranked(index) + x.shape[1:])


def _joined_index(x: Array, index: Array) -> Array:
    """For mapped `x` and `index`, the index into `join_leading(x)`."""
    size, rows = x.dims[:2]
    starts = reshape(iota(size) * x.shape[1], (size, *[1] * (index.ndim - 1)))
    # Unchecked, an index that is out of range would land in a neighbour's rows.
    return check_index(index, rows) + broadcast(starts, index.dims)


def _gather_batch(mapped: Mapped, x: Array, index: Array) -> Array:
    if not mapped[0]:
        return apply(GATHER, x, index)
    if not mapped[1]:
        return np.moveaxis(apply(GATHER, np.swapaxes(x, 0, 1), index), index.ndim, 0)
    return apply(GATHER, join_leading(x), _joined_index(x, index))


GATHER: Op = Op(
    "gather",
    _gather_type,
    lambda x, index: x[_check_index(index, size=len(x), wrap=False)],
    lambda g, out, x, index: [apply(SCATTER, zeros_as(x), index, g, add=True), None],
    batch=_gather_batch,
)


def _scatter_type(x: Shaped, index: Shaped, updates: Shaped, *, add: bool) -> Shaped:
    if ranked(updates) != _gather_type(x, index).shape:
        raise shape_error("there must be one row of updates for each index", index.shape, updates.shape)
    if add and x.dtype.kind not in "iuf":
        raise dtype_error("only numbers can be added", x)
    return Shaped(same_dtype("scatter", [x, updates]), x.shape)


def _scatter(x: np.ndarray, index: np.ndarray, updates: np.ndarray, *, add: bool) -> np.ndarray:
    out, index = x.astype(np.result_type(x, updates)), _check_index(index, size=len(x), wrap=False)
    if add:
        np.add.at(out, index, updates)
    else:
        out[index] = updates
    return out


def _scatter_gradient(g: Array, out: Array, x: Array, index: Array, updates: Array, *, add: bool) -> Any:
    picked = apply(GATHER, g, index)
    if add:
        return [g, None, picked]
    # Of several updates to one row, only the last reaches the result.
    order = reshape(iota(dims.product(index.dims)), index.dims)
    winners = apply(SCATTER, broadcast(np.int64(0), x.dims[:1]), index, order, add=False)
    won = reshape(apply(GATHER, winners, index) == order, index.dims + (1,) * (x.ndim - 1))
    return [apply(SCATTER, g, index, zeros_as(updates), add=False), None, np.where(won, picked, 0)]


def _scatter_batch(mapped: Mapped, *inputs: Array, add: bool) -> Array:
    x, index, updates = all_mapped(mapped, inputs)
    return reshape(apply(SCATTER, join_leading(x), _joined_index(x, index), updates, add=add), x.dims)


SCATTER: Op = Op("scatter", _scatter_type, _scatter, _scatter_gradient, batch=_scatter_batch)
