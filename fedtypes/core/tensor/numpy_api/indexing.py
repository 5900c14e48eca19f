"""Slices, integer indexing, and their functional updates."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import is_tracing
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.tensor.array import Array, Size, TracedArray, as_dim, implements, untraceable
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.operands import apply, dims_of, lift, operand, shape_error, to_axis
from fedtypes.core.tensor.primitives.gathers import GATHER, SCATTER, check_index
from fedtypes.core.tensor.primitives.layout import SLICE, broadcast, iota, reshape, transpose, with_size
from fedtypes.core.tensor.promotion import common_shape, convert


def _slice_bounds(piece: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The first position, the count and the step."""
    step = 1 if piece.step is None else operator.index(piece.step)
    if step == 0:
        raise shape_error("the step of a slice cannot be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, TracedArray) and not isinstance(bound, Size):
            raise untraceable("the bounds of a slice cannot be traced", "write `x[start + np.arange(n)]`")
        value = as_dim(bound)
        is_negative = dims.minimum(1, dims.maximum(0, -value))
        return dims.minimum(high, dims.maximum(low, value + is_negative * size))

    start = position(piece.start, low if step > 0 else high)
    stop = position(piece.stop, high if step > 0 else low)
    return (
        start,
        dims.maximum(0, ((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)),
        step,
    )


def _expanded(index: Any, rank: int) -> list[Any]:
    """The parts of an index, with an `...` somewhere that is followed by the slices it stands for."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not any(part is ... for part in parts):
        parts.append(...)
    spare = rank - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or sum(part is ... for part in parts) > 1:
        raise shape_error(f"too many indices for an array of rank {rank}")
    at = next(i for i, part in enumerate(parts) if part is ...) + 1
    return parts[:at] + [slice(None)] * spare + parts[at:]


def _as_index(part: Any) -> Array:
    index = operand(np.zeros(0, int) if isinstance(part, list) and not part else as_operand(part))
    if index.dtype.kind == "b":
        raise untraceable(
            "a boolean mask selects a number of elements that is unknown while tracing",
            "write `np.where(mask, x, 0)`, and for a mean divide its sum by `np.sum(mask)`",
        )
    return index


@implements(operator.getitem)
def getitem(x: Array, index: Any) -> Array:
    parts = _expanded(index, x.ndim)
    picks = [
        i for i, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))
    ]
    sizes = iter(x.dims)
    bounds, shape, arrays = [], [], {}
    plain = all(isinstance(parts[i], int | np.integer) and not isinstance(parts[i], bool) for i in picks)
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            bounds.append(_slice_bounds(part, next(sizes)))
            shape.append(bounds[-1][1])
        elif part is not ...:
            size = next(sizes)
            if plain:
                bounds.append((_static_position(int(part), size), 1, 1))
            else:
                arrays[len(shape)] = _as_index(part)
                bounds.append((0, size, 1))
                shape.append(size)
    if any(bound != (0, size, 1) for bound, size in zip(bounds, x.dims)):
        starts, counts, steps = zip(*bounds)
        x = apply(SLICE, x, starts=starts, shape=counts, steps=steps)
    x = reshape(x, tuple(shape))
    if not arrays:
        return x
    picked = _gather_axes(x, list(arrays), list(arrays.values()))
    if picks[-1] - picks[0] >= len(picks):
        return picked  # As in NumPy, indices with a slice between them put their axes first.
    added, first = picked.ndim - (x.ndim - len(arrays)), min(arrays)
    return np.moveaxis(picked, list(range(added)), list(range(first, first + added)))


def _static_position(index: int, size: Dim) -> Dim:
    if not isinstance(size, int):
        check_index(np.int64(index), size, wrap=True)
    elif not -size <= index < size:
        raise shape_error(f"the index {index} is out of range for size {size}")
    return index + size if index < 0 else index


def _rows(sizes: Shape, indices: Sequence[Array]) -> Array:
    """The row that the indices name, once axes of these sizes are merged."""
    common_shape(*map(dims_of, indices))
    rows = check_index(indices[0], sizes[0], wrap=True)
    for size, index in zip(sizes[1:], indices[1:]):
        rows = rows * (size if isinstance(size, int) else Size(size, rows.variable))
        rows = rows + check_index(index, size, wrap=True)
    return rows


def _gather_axes(x: Array, axes: Sequence[int], indices: Sequence[Array]) -> Array:
    x = transpose(x, (*axes, *(axis for axis in range(x.ndim) if axis not in axes)))
    indexed, rest = x.dims[: len(axes)], x.dims[len(axes) :]
    return apply(GATHER, reshape(x, (dims.product(indexed), *rest)), _rows(indexed, indices))


@implements(np.take)
def take(a: Array, indices: Array, axis: int | None = None) -> Array:
    a, axis = (np.ravel(lift(a)), 0) if axis is None else (lift(a), to_axis(axis, len(dims_of(a))))
    return a[(slice(None),) * axis + (indices,)]


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    arr, axis = (np.ravel(lift(arr)), 0) if axis is None else (lift(arr), to_axis(axis, len(dims_of(arr))))
    if len(dims_of(indices)) != arr.ndim:
        raise shape_error("the array and its indices must have one rank", arr.dims, dims_of(indices))
    grids = [reshape(iota(size), with_size((1,) * arr.ndim, i, size)) for i, size in enumerate(arr.dims)]
    return _gather_axes(arr, range(arr.ndim), [*grids[:axis], indices, *grids[axis + 1 :]])


def scatter(x: Array, index: Any, values: Array, *, add: bool) -> Array:
    """A copy of `x` after `x[index] = values`, or after `np.add.at(x, index, values)`."""
    x = lift(x) if is_tracing() else operand(x)
    shape = dims_of(x)
    if isinstance(index, TracedArray | np.ndarray | int | np.integer) and shape:
        table, rows = x, check_index(_as_index(index), shape[0], wrap=True)
    else:
        table = reshape(x, (dims.product(shape),))
        rows = reshape(iota(dims.product(shape)), shape)[index]
    updates = broadcast(convert(as_operand(values), x.dtype), dims_of(rows) + dims_of(table)[1:])
    return reshape(apply(SCATTER, table, rows, updates, add=add), shape)
