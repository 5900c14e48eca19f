"""Slices, integer indexing, and their functional updates."""

import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.tensor.array import Array, Size, TracedArray, as_dim
from fedtypes.core.tensor.creation import as_operand, as_traced
from fedtypes.core.tensor.numpy_api.shapes import flat_or_axis, on_array
from fedtypes.core.tensor.operands import apply, dims_of, operand, shape_error
from fedtypes.core.tensor.primitives.gathers import GATHER, SCATTER, check_index
from fedtypes.core.tensor.primitives.layout import SLICE, broadcast, iota, reshape, transpose, with_size
from fedtypes.core.tensor.promotion import common_shape, convert, stretch
from fedtypes.core.tensor.refusals import untraceable


def _static_step(step: Any) -> int:
    if not isinstance(step, int | np.integer) or step == 0:
        raise shape_error(f"the step of a slice must be a known integer other than 0, found {step!r}")
    return int(step)


def _slice_bounds(piece: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The first position, the count and the step."""
    step = 1 if piece.step is None else _static_step(piece.step)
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
    distance = _known_distance(piece, step, size)
    if distance is None:
        distance = stop - start if step > 0 else start - stop
    return start, (dims.maximum(0, distance) + abs(step) - 1) // abs(step), step


def _known_distance(piece: slice, step: int, size: Dim) -> Dim | None:
    """How far a slice with known bounds reaches, in a form that names `size` once, and so simplifies."""
    if isinstance(piece.start, Size) or isinstance(piece.stop, Size):
        return None
    # A slice that runs backwards is as long as its mirror image.
    start, stop = (b if b is None else int(b) if step > 0 else ~int(b) for b in (piece.start, piece.stop))
    start = start or 0
    if stop is None or stop < 0:
        return (size - start if start >= 0 else dims.minimum(size, -start)) + (stop or 0)
    return dims.minimum(size, stop) - start if start >= 0 else None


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


@on_array(operator.getitem)
def getitem(x: Array, index: Any) -> Array:
    """`x[index]`, for an ordinary `x` too."""
    parts = _expanded(index, x.ndim)
    picks = [i for i, part in enumerate(parts) if not isinstance(part, slice | NoneType | EllipsisType)]
    # Plain ints slice. Next to an index array they count as arrays, which decides where the axes go.
    is_basic = all(type(parts[i]) is int or isinstance(parts[i], np.integer) for i in picks)
    sizes = iter(dims_of(x))
    bounds: list[tuple[Dim, Dim, int]] = []
    shape: list[Dim] = []
    arrays: dict[int, Array] = {}
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            bounds.append(_slice_bounds(part, next(sizes)))
            shape.append(bounds[-1][1])
        elif part is not ...:
            size = next(sizes)
            if is_basic:
                bounds.append((_static_position(int(part), size), 1, 1))
            else:
                arrays[len(shape)] = check_index(_as_index(part), size, wrap=True)
                bounds.append((0, size, 1))
                shape.append(size)
    if any(bound != (0, size, 1) for bound, size in zip(bounds, dims_of(x))):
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


def _gather_axes(x: Array, axes: Sequence[int], indices: Sequence[Array]) -> Array:
    """Merges the `axes` into one, and takes the rows that the indices, all in range, name together."""
    common_shape(*map(dims_of, indices))  # It raises before NumPy would, in our words.
    x = transpose(x, (*axes, *(axis for axis in range(x.ndim) if axis not in axes)))
    indexed, rest = dims_of(x)[: len(axes)], dims_of(x)[len(axes) :]
    rows = indices[0]
    for size, index in zip(x.shape[1:], indices[1:]):
        rows = rows * size + index
    return apply(GATHER, reshape(x, (dims.product(indexed), *rest)), rows)


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The index that applies `part` to one axis."""
    return (slice(None),) * axis + (part,)


@on_array(np.take)
def take(a: Array, indices: Array, axis: int | None = None, mode: str = "raise") -> Array:
    a, axis = flat_or_axis(a, axis)
    if mode == "wrap":
        indices = as_traced(indices) % a.shape[axis]
    elif mode == "clip":
        indices = np.clip(as_traced(indices), 0, a.shape[axis] - 1)
    elif mode != "raise":
        raise FedtypesValueError(f"the mode must be 'raise', 'wrap' or 'clip', found {mode!r}")
    return a[along(axis, indices)]


@on_array(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    arr, axis = flat_or_axis(arr, axis)
    if len(dims_of(indices)) != arr.ndim:
        raise shape_error("the array and its indices must have one rank", arr.dims, dims_of(indices))
    grids = [reshape(iota(size), with_size((1,) * arr.ndim, i, size)) for i, size in enumerate(arr.dims)]
    grids[axis] = check_index(indices, arr.dims[axis], wrap=True)
    return _gather_axes(arr, range(arr.ndim), grids)


def scatter(x: Array, rows: Array, values: Array, *, add: bool) -> Array:
    """A copy of `x` after `x[rows] = values`, or `np.add.at(x, rows, values)`. The rows are in range."""
    updates, shape = convert(as_operand(values), x.dtype), dims_of(rows) + dims_of(x)[1:]
    while updates.ndim > len(shape) and dims_of(updates)[0] == 1:
        updates = reshape(updates, dims_of(updates)[1:])
    return apply(SCATTER, x, rows, stretch(updates, shape), add=add)


def setitem(x: Array, index: Any, values: Array) -> Array:
    """A copy of `x` after `x[index] = values`."""
    shape = dims_of(x)
    if isinstance(index, TracedArray | np.ndarray | int | np.integer) and shape:
        if operand(index).dtype.kind == "b" and not dims_of(as_operand(values)):
            mask = reshape(index, dims_of(index) + (1,) * (len(shape) - len(dims_of(index))))
            return np.where(broadcast(mask, shape), convert(values, x.dtype), x)
        return scatter(x, check_index(_as_index(index), shape[0], wrap=True), values, add=False)
    flat = reshape(x, (dims.product(shape),))
    cells = getitem(reshape(iota(dims.product(shape)), shape), index)
    return reshape(scatter(flat, cells, values, add=False), shape)
