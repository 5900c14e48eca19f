"""Slices, lookups and their updates."""

import sys
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import to_axis
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast, require_defaults
from fedtypes.learning.frameworks.source import Unconvertible


def _along(x: Array, dim: int, part: Any) -> tuple[Any, ...]:
    return (slice(None),) * to_axis(dim, x.ndim) + (part,)


def _slice(x: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    is_open = isinstance(end, int) and end == sys.maxsize
    return x[_along(x, dim, slice(start, None if is_open else end, step))]


def narrow(x: Array, dim: int, start: Any, length: Any) -> Array:
    """`length` positions of one axis, from `start` on."""
    if isinstance(start, int) and start < 0:
        start += x.shape[dim]
    return _slice(x, dim, start, start + length, 1)


def _select(x: Array, dim: int, index: Any) -> Array:
    return x[_along(x, dim, index)]


def _as_index(indices: list[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == bool for index in indices):
        raise Unconvertible("a boolean mask selects a number of elements that depends on the data")
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    *skipped, last = indices
    if last is not None and last.dtype == bool and not values.ndim and all(i is None for i in skipped):
        mask = last[(..., *[None] * (x.ndim - len(skipped) - last.ndim))]
        return np.where(mask, x + values if accumulate else values, x)
    return _write(x, _positions(x)[_as_index(indices)], values, accumulate)


def _positions(x: Array) -> Array:
    """The position of each element in the flattened array."""
    return ft.ops.arange(x.size, dtype=np.int64).reshape(x.shape)


def _write(x: Array, positions: Array, values: Array, accumulate: bool) -> Array:
    update = ft.ops.scatter_add if accumulate else ft.ops.index_update
    values = np.broadcast_to(cast(values, x.dtype), positions.shape)
    return update(np.ravel(x), np.ravel(positions), np.ravel(values)).reshape(x.shape)


def _corner(x: Array, index: Array, but: int | None = None) -> Array:
    """The part of `x` that has the shape of `index`, except along one axis."""
    return x[tuple(slice(None if axis == but else size) for axis, size in enumerate(index.shape))]


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    ft.ops.check(index >= 0, "an index of `gather` or `scatter` is negative")
    return np.take_along_axis(_corner(x, index, to_axis(dim, x.ndim)), index, dim)


def _scatter(x: Array, dim: int, index: Array, values: Array, accumulate: bool = False) -> Array:
    values = _corner(values, index) if getattr(values, "ndim", 0) else values
    return _write(x, _gather(_positions(x), dim, index), values, accumulate)


def _embedding(weight: Array, x: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Array:
    require_defaults(scale_grad_by_freq=(scale_grad_by_freq, False))
    rows = ft.ops.gather(weight, x)
    return (
        rows if padding_idx < 0 else np.where((x == padding_idx)[..., None], ft.ops.stop_gradient(rows), rows)
    )


def _one_hot(x: Array, num_classes: int, *, dtype: Any) -> Array:
    if num_classes < 0:
        raise Unconvertible("without `num_classes` the shape depends on the data")
    return ft.ops.one_hot(x, num_classes, dtype)


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    axis = to_axis(dim, x.ndim)
    starts = ft.ops.arange((x.shape[axis] - size) // step + 1) * step
    return np.moveaxis(ft.ops.gather(x, starts[:, None] + ft.ops.arange(size), axis), axis + 1, -1)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("index", "_unsafe_index"), lambda x, indices: x[_as_index(indices)]),
    "embedding": _embedding,
    "gather": _gather,
    "index_put": _index_put,
    "index_select": lambda x, dim, index: ft.ops.gather(x, np.ravel(index), dim),
    "narrow": narrow,
    "one_hot": _one_hot,
    "scatter.src": _scatter,
    "scatter.value": _scatter,
    "scatter_add": lambda x, dim, index, values: _scatter(x, dim, index, values, True),
    "select": _select,
    "slice": _slice,
    "unfold": _unfold,
}
