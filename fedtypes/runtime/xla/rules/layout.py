"""Ops that make or move elements. Along an axis of unknown size, most become gathers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Node
from fedtypes.runtime.xla.frame import Frame, Rule
from fedtypes.runtime.xla.sizes import Size, bounds_of, take


def _bounds(frame: Frame, node: Node) -> tuple[int, ...]:
    return bounds_of(frame.extent(node.outputs[0]))


def _require_equal(frame: Frame, a: Dim, b: Dim) -> None:
    if a != b:
        frame.require(frame.size(a).value == frame.size(b).value)


def _ensure_shape(frame: Frame, node: Node, x: Any, *, shape: Shape) -> Any:
    for found, wanted in zip(node.inputs[0].type.shape, shape):
        _require_equal(frame, found, wanted)
    return x


def _runs(frame: Frame, shape: Shape) -> list[tuple[Dim, int]]:
    """Joins each padded axis with the exact ones after it, since the padding of such a run is at its end.

    It gives each run's size and bound. The first is that of the exact axes in front.
    """
    runs: list[tuple[Dim, int]] = [(1, 1)]
    for dim in shape:
        if (size := frame.size(dim)).is_exact:
            runs[-1] = (runs[-1][0] * size.value, runs[-1][1] * size.bound)
        else:
            runs.append((dim, size.bound))
    return runs


def _reshape(frame: Frame, node: Node, x: Any, **_: Any) -> Any:
    shapes, bounds = (node.inputs[0].type.shape, node.outputs[0].type.shape), _bounds(frame, node)
    _require_equal(frame, *map(dims.product, shapes))
    old, new = (_runs(frame, shape) for shape in shapes)
    if 0 in bounds or 0 in x.shape:
        return jnp.zeros(bounds, x.dtype)
    if old == new:
        return lax.reshape(x, bounds)
    # The padding moves. Elements that stay neighbours are gathered together, as rows.
    row = math.gcd(*(_exact_tail(frame, shape) for shape in shapes))
    sources, targets = (_in_rows(frame, runs, row) for runs in (old, new))
    position: Any = 0
    for axis, size in enumerate(targets):
        position = position * size.value + lax.broadcasted_iota(np.int64, bounds_of(targets), axis)
    index, stride = 0, 1
    for size in reversed(sources):
        position, coordinate = jnp.divmod(position, jnp.maximum(size.value, 1))
        index, stride = index + coordinate * stride, stride * size.bound
    return take(x.reshape(-1, row), index).reshape(bounds)


def _exact_tail(frame: Frame, shape: Shape) -> int:
    product = 1
    for size in map(frame.size, reversed(shape)):
        if not size.is_exact:
            break
        product *= size.bound
    return product


def _in_rows(frame: Frame, runs: list[tuple[Dim, int]], row: int) -> tuple[Size, ...]:
    *first, last = (Size(bound, frame.size(dim).value) for dim, bound in runs)
    return (*first, Size(last.bound // row, last.value // row))


def _require_region(frame: Frame, whole: Dim, part: Dim, start: Dim, step: int) -> None:
    last = start + (part - 1) * step
    low, high = (start, last) if step > 0 else (last, start)
    if not (dims.never_negative(low) and dims.never_negative(whole - 1 - high)):
        fits = (frame.size(low).value >= 0) & (frame.size(high).value < frame.size(whole).value)
        frame.require(fits | (frame.size(part).value == 0))


def _slice_axis(x: Any, axis: int, start: Size, count: int, step: int) -> Any:
    if start.is_exact and count:
        low, high = sorted((start.value, start.value + (count - 1) * step))
        if low >= 0 and high < x.shape[axis]:
            x = lax.slice_in_dim(x, low, high + 1, abs(step), axis)
            return x if step > 0 else lax.rev(x, (axis,))
    return take(x, start.value + step * lax.iota(np.int64, count), axis)


def _slice(frame: Frame, node: Node, x: Any, *, starts: Shape, shape: Shape, steps: tuple[int, ...]) -> Any:
    for axis, (whole, part, start, step) in enumerate(zip(node.inputs[0].type.shape, shape, starts, steps)):
        if (part, start, step) != (whole, 0, 1):
            _require_region(frame, whole, part, start, step)
            x = _slice_axis(x, axis, frame.size(start), frame.size(part).bound, step)
    return x


def _embed_axis(x: Any, fill: Any, axis: int, start: Size, count: Size, bound: int, step: int) -> Any:
    if start.is_exact and count.is_exact and count.value > 0 and step > 0:
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (start.value, bound - start.value - (count.value - 1) * step - 1, step - 1)
        return lax.pad(x, fill, widths)
    index, rest = jnp.divmod(lax.iota(np.int64, bound) - start.value, step)
    is_filled = (rest != 0) | (index < 0) | (index >= count.value)
    x = take(x, index, axis)
    return jnp.where(lax.broadcast_in_dim(is_filled, x.shape, (axis,)), fill, x)


def _embed(
    frame: Frame, node: Node, x: Any, fill: Any, *, starts: Shape, shape: Shape, steps: tuple[int, ...]
) -> Any:
    for axis, (part, whole, start, step) in enumerate(zip(node.inputs[0].type.shape, shape, starts, steps)):
        if (part, start, step) != (whole, 0, 1):
            _require_region(frame, whole, part, start, step)
            x = _embed_axis(x, fill, axis, frame.size(start), frame.size(part), frame.size(whole).bound, step)
    return x


def _concatenate(frame: Frame, node: Node, *parts: Any, axis: int) -> Any:
    axis %= parts[0].ndim
    sizes, joined = [frame.extent(var)[axis] for var in node.inputs], lax.concatenate(parts, axis)
    if all(size.is_exact for size in sizes[:-1]):
        return joined
    start = 0
    for size, part in zip(sizes, parts[1:]):  # Each part covers the padding of the one before it.
        start = start + size.value
        joined = lax.dynamic_update_slice_in_dim(joined, part, start, axis)
    return joined


def _split(frame: Frame, node: Node, x: Any, *, axis: int, sizes: Shape) -> list[Any]:
    return [
        _slice_axis(x, axis % x.ndim, frame.size(sum(sizes[:i])), frame.size(size).bound, 1)
        for i, size in enumerate(sizes)
    ]


def _broadcast(frame: Frame, node: Node, x: Any, *, shape: Shape) -> Any:
    return lax.broadcast_in_dim(x, _bounds(frame, node), range(x.ndim))


RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "concatenate": _concatenate,
    "constant": lambda frame, node, *, value: frame.translation.constant(value),
    "embed": _embed,
    "ensure_shape": _ensure_shape,
    "iota": lambda frame, node, *, size, dtype: lax.iota(np.int64, frame.size(size).bound).astype(dtype),
    "ravel": _reshape,
    "reshape": _reshape,
    "size": lambda frame, node, *, size: jnp.asarray(frame.size(size).value, np.int64),
    "slice": _slice,
    "split": _split,
    "transpose": lambda frame, node, x, *, axes: lax.transpose(x, axes),
}
