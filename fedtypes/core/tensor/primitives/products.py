"""The general matrix product, and the sliding windows that make it a convolution."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dtype_error, ranked, same_dtype, shape_error
from fedtypes.core.tensor.primitives.layout import (
    Mapped,
    broadcast,
    iota,
    join_leading,
    reshape,
    split_leading,
    transpose,
)


def contract_groups(a: Any, b: Any, batch: int, summed: int) -> tuple[Any, Any, Any, Any]:
    """The shapes of the batch, the rows, the sum and the columns."""
    return a[:batch], a[batch : len(a) - summed], a[len(a) - summed :], b[batch + summed :]


def _contract_type(a: Shaped, b: Shaped, *, batch: int, summed: int) -> Shaped:
    shared, rows, inner, columns = contract_groups(ranked(a), ranked(b), batch, summed)
    if min(batch, summed) < 0 or batch + summed > len(a.shape) or b.shape[: batch + summed] != shared + inner:
        raise shape_error("the shapes of a product do not fit", a.shape, b.shape)
    if a.dtype.kind not in "iuf":
        raise dtype_error("a product needs numbers", a)
    return Shaped(same_dtype("a product", [a, b]), shared + rows + columns)


def _contract(a: np.ndarray, b: np.ndarray, *, batch: int, summed: int) -> Any:
    shared, rows, inner, columns = contract_groups(a.shape, b.shape, batch, summed)
    n, m, k, p = map(math.prod, (shared, rows, inner, columns))
    return (a.reshape(n, m, k) @ b.reshape(n, k, p)).reshape(shared + rows + columns)


def swap_groups(x: Array, batch: int, first: int) -> Array:
    """Moves the `first` axes that follow the batch axes to the end."""
    axes = tuple(range(x.ndim))
    return transpose(x, axes[:batch] + axes[batch + first :] + axes[batch : batch + first])


def _contract_gradient(g: Array, out: Array, a: Array, b: Array, *, batch: int, summed: int) -> list[Array]:
    rows, columns = a.ndim - batch - summed, b.ndim - batch - summed
    return [
        apply(CONTRACT, g, swap_groups(b, batch, summed), batch=batch, summed=columns),
        apply(CONTRACT, swap_groups(a, batch, rows), g, batch=batch, summed=rows),
    ]


def _contract_batch(mapped: Mapped, a: Array, b: Array, *, batch: int, summed: int) -> Array:
    """The new axis is a batch axis if both factors have it, and else one of the rows or of the columns."""
    if all(mapped):
        return apply(CONTRACT, a, b, batch=batch + 1, summed=summed)
    if mapped[0]:
        a, position = np.moveaxis(a, 0, batch), batch
    else:
        b, position = np.moveaxis(b, 0, batch + summed), a.ndim - summed
    return np.moveaxis(apply(CONTRACT, a, b, batch=batch, summed=summed), position, 0)


# [batch..., rows..., summed...] times [batch..., summed..., columns...]; the params count axes.
CONTRACT: Op = Op("contract", _contract_type, _contract, _contract_gradient, batch=_contract_batch)


def on_joined_batch(op: Op, x: Array, *others: Array, **params: Any) -> Array:
    """Maps an op that works on a batch of images, by making the mapped axis of `x` a part of that batch."""
    if "shape" in params:  # That of the result.
        params["shape"] = (x.dims[0] * x.dims[1], *params["shape"][1:])
    return split_leading(apply(op, join_leading(x), *others, **params), x.dims[:2])


def window_count(length: Dim, size: int, step: int) -> Dim:
    """How many whole windows fit."""
    return dims.maximum(0, (length - size + step) // step)


def _windows_shape(shape: Shape, sizes: tuple[int, ...], steps: tuple[int, ...]) -> Shape:
    if len(shape) != len(sizes) + 2 or len(steps) != len(sizes) or min(sizes + steps, default=0) < 1:
        raise shape_error(f"cannot take windows of {list(sizes)} in steps of {list(steps)}", shape)
    return (shape[0], *map(window_count, shape[1:-1], sizes, steps), *sizes, shape[-1])


def _windows(x: np.ndarray, *, sizes: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    shape: Any = _windows_shape(x.shape, sizes, steps)
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    view = sliding_window_view(x, sizes, tuple(range(1, x.ndim - 1)))
    return np.moveaxis(view[(slice(None), *(slice(None, None, step) for step in steps))], x.ndim - 1, -1)


# From [batch, positions..., channels] to [batch, windows..., sizes..., channels].
WINDOWS: Op = Op(
    "windows",
    lambda x, *, sizes, steps: Shaped(x.dtype, _windows_shape(ranked(x), sizes, steps)),
    _windows,
    lambda g, out, x, *, sizes, steps: [apply(OVERLAP_ADD, g, shape=x.dims, sizes=sizes, steps=steps)],
    batch=lambda mapped, x, **params: on_joined_batch(WINDOWS, x, **params),
)


def _overlap_add_type(x: Shaped, *, shape: Shape, sizes: tuple[int, ...], steps: tuple[int, ...]) -> Shaped:
    if ranked(x) != _windows_shape(shape, sizes, steps) or x.dtype.kind != "f":
        raise shape_error("these are not the windows of such an array", x.shape, shape)
    return Shaped(x.dtype, shape)


def _overlap_add(x: np.ndarray, *, shape: Any, sizes: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    out = np.zeros(shape, x.dtype)
    for cell in np.ndindex(*sizes):
        region = [slice(start, start + n * step, step) for start, n, step in zip(cell, x.shape[1:], steps)]
        out[(slice(None), *region)] += x[(..., *cell, slice(None))]
    return out


# The transpose of `WINDOWS`.
OVERLAP_ADD: Op = Op(
    "overlap_add",
    _overlap_add_type,
    _overlap_add,
    lambda g, out, x, *, shape, sizes, steps: [apply(WINDOWS, g, sizes=sizes, steps=steps)],
    batch=lambda mapped, x, **params: on_joined_batch(OVERLAP_ADD, x, **params),
)


def _max_window_type(x: Shaped) -> Shaped:
    shape = ranked(x)
    if len(shape) != 6 or not all(isinstance(size, int) and size > 0 for size in shape[3:5]):
        raise shape_error("expected the windows of images", shape)
    if x.dtype.kind not in "iuf":
        raise dtype_error("pooling needs numbers", x)
    return Shaped(x.dtype, (*shape[:3], shape[5]))


_UNROLLED_CELLS = 9  # Up to here, a chain of selects fuses into one loop and beats a reduction.


def _max_window_gradient(g: Array, out: Array, x: Array) -> list[Array]:
    cells = list(np.ndindex(*x.dims[3:5]))
    positions = reshape(iota(len(cells), np.int32), (*x.dims[3:5], 1))
    spread = (*out.dims[:3], 1, 1, out.dims[3])
    winner: Array = np.int32(len(cells) - 1)
    if len(cells) > _UNROLLED_CELLS:
        winner = np.min(np.where(x == reshape(out, spread), positions, winner), (3, 4))
    else:
        for position, (row, column) in reversed(list(enumerate(cells[:-1]))):
            winner = np.where(x[:, :, :, row, column] == out, np.int32(position), winner)
    return [np.where(positions == reshape(broadcast(winner, out.dims), spread), reshape(g, spread), 0)]


# `np.max` over each of the `WINDOWS` of images, except that a tie's gradient goes to the first cell.
MAX_WINDOW: Op = Op(
    "max_window",
    _max_window_type,
    lambda x: x.max((3, 4)),
    _max_window_gradient,
    batch=lambda mapped, x: on_joined_batch(MAX_WINDOW, x),
)
