"""Primitives that move elements without computing."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dims_of, lift, ranked, same_dtype, shape_error, to_axis
from fedtypes.core.types.classes import to_dtype

Mapped = Sequence[bool]  # For each input of a batching rule, whether `vmap` has given it a new first axis.


def sizes_error(message: str) -> FedtypesValueError:
    """A mismatch of sizes that were unknown until the data arrived."""
    return FedtypesValueError(message, Code.SHAPE)


def _valid(shape: Shape) -> Shape:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise shape_error("a size cannot be negative", shape)
    return shape


def _valid_at_run_time(shape: tuple[int, ...]) -> tuple[int, ...]:
    if any(size < 0 for size in shape):
        raise sizes_error(f"a size cannot be negative: found {dims.show(shape)}")
    return shape


def surely_differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


IOTA = Op(
    "iota",
    lambda *, size, dtype: Shaped(to_dtype(dtype), _valid((size,))),
    lambda *, size, dtype: np.arange(*_valid_at_run_time((size,))).astype(dtype),
)


def iota(size: Dim, dtype: Any = np.int64) -> Array:
    """The numbers below `size`."""
    return apply(IOTA, size=size, dtype=np.dtype(dtype))


def _broadcast_type(x: Shaped, *, shape: Shape) -> Shaped:
    if len(ranked(x)) != len(shape) or any(a != b and a != 1 for a, b in zip(x.shape, shape)):
        raise shape_error("cannot broadcast the first shape to the second", x.shape, shape)
    return Shaped(x.dtype, _valid(shape))


def _broadcast_gradient(g: Array, out: Array, x: Array, *, shape: Shape) -> list[Array]:
    grown = tuple(axis for axis, size in enumerate(x.dims) if size != shape[axis])
    return [np.sum(g, grown, keepdims=True)]


BROADCAST = Op(
    "broadcast",
    _broadcast_type,
    lambda x, *, shape: np.broadcast_to(x, _valid_at_run_time(shape)),
    _broadcast_gradient,
    batch=lambda mapped, x, *, shape: broadcast(x, (x.dims[0], *shape)),
)


def broadcast(x: Array, shape: Shape) -> Array:
    """Adds leading axes and stretches those of size 1. An unknown size is checked, and never stretched."""
    own = dims_of(x)
    padded = (1,) * (len(shape) - len(own)) + own
    if len(own) > len(shape) or any(a != 1 and surely_differ(a, b) for a, b in zip(padded, shape)):
        raise shape_error("cannot broadcast the first shape to the second", own, shape)
    x = ensure_shape(reshape(x, padded), tuple(1 if a == 1 else b for a, b in zip(padded, shape)))
    return x if dims_of(x) == shape else apply(BROADCAST, x, shape=shape)


def zeros_as(x: Array) -> Array:
    """Traced zeros of the dtype and shape of `x`."""
    return broadcast(lift(np.zeros((), x.dtype)), dims_of(x))


def batch_size(mapped: Mapped, inputs: Sequence[Array]) -> Dim:
    """The size of the axis that `vmap` has added."""
    size: Dim = next(itertools.compress(inputs, mapped)).dims[0]
    return size


def all_mapped(mapped: Mapped, inputs: Sequence[Array]) -> list[Array]:
    """The inputs of a batching rule, of which those that lack the new axis are repeated along it."""
    size = batch_size(mapped, inputs)
    return [x if flag else broadcast(x, (size, *x.dims)) for x, flag in zip(inputs, mapped)]


def _reshape_type(x: Shaped, *, shape: Shape) -> Shaped:
    if surely_differ(dims.product(ranked(x)), dims.product(shape)):
        raise shape_error("cannot reshape the first shape to the second", x.shape, shape)
    return Shaped(x.dtype, _valid(shape))


def _reshape(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    if x.size != dims.product(_valid_at_run_time(shape)):
        raise sizes_error(f"cannot reshape {dims.show(x.shape)} to {dims.show(shape)}")
    return x.reshape(shape)


RESHAPE = Op(
    "reshape",
    _reshape_type,
    _reshape,
    lambda g, out, x, *, shape: [reshape(g, x.dims)],
    batch=lambda mapped, x, *, shape: reshape(x, (x.dims[0], *shape)),
)


def reshape(x: Array, shape: Shape) -> Array:
    return x if dims_of(x) == shape else apply(RESHAPE, x, shape=shape)


def join_leading(x: Array) -> Array:
    """From `[a, b, ...]` to `[a * b, ...]`."""
    return reshape(x, (x.dims[0] * x.dims[1], *x.dims[2:]))


def split_leading(x: Array, sizes: Shape) -> Array:
    """The inverse of `join_leading`."""
    return reshape(x, (*sizes, *x.dims[1:]))


# Flattens an array of unknown rank.
RAVEL = Op(
    "ravel",
    lambda x: Shaped(x.dtype, (dims.product(x.shape) if x.ranked else dims.fresh(),)),
    np.ravel,
    effect=True,
    batch=lambda mapped, x: reshape(x, (x.dims[0], dims.product(x.dims[1:]))),
)


def _ensure_shape_type(x: Shaped, *, shape: Shape) -> Shaped:
    if x.ranked and (len(x.shape) != len(shape) or any(map(surely_differ, x.shape, shape))):
        raise shape_error("the shapes must be equal", shape, x.shape)
    return Shaped(x.dtype, _valid(shape))


def _ensure_shape(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    if x.shape != shape:
        raise sizes_error(f"the shapes must be equal: found {dims.show(shape)} and {dims.show(x.shape)}")
    return x


ENSURE_SHAPE = Op(
    "ensure_shape",
    _ensure_shape_type,
    _ensure_shape,
    lambda g, out, x, *, shape: [ensure_shape(g, x.dims)],
    effect=True,
    batch=lambda mapped, x, *, shape: ensure_shape(x, (x.dims[0], *shape)),
)


def ensure_shape(x: Array, shape: Shape) -> Array:
    """`x` with other symbols for its unknown sizes. Their values are compared when the data arrives."""
    return x if dims_of(x) == shape else apply(ENSURE_SHAPE, x, shape=shape)


def _transpose_type(x: Shaped, *, axes: tuple[int, ...]) -> Shaped:
    if sorted(axes) != list(range(len(ranked(x)))):
        raise shape_error(f"{list(axes)} is no permutation of the axes", x.shape)
    return Shaped(x.dtype, tuple(x.shape[axis] for axis in axes))


TRANSPOSE = Op(
    "transpose",
    _transpose_type,
    lambda x, *, axes: x.transpose(axes),
    lambda g, out, x, *, axes: [transpose(g, tuple(map(axes.index, range(len(axes)))))],
    batch=lambda mapped, x, *, axes: transpose(x, (0, *(axis + 1 for axis in axes))),
)


def transpose(x: Array, axes: tuple[int, ...]) -> Array:
    return x if axes == tuple(range(len(dims_of(x)))) else apply(TRANSPOSE, x, axes=axes)


def _check_region(whole: Shape, part: Shape, starts: Shape, steps: tuple[int, ...]) -> None:
    if not len(whole) == len(part) == len(starts) == len(steps) or 0 in steps:
        raise shape_error("a slice needs a start, a size and a step for each axis", whole, part)
    for size, count, start, step in zip(_valid(whole), _valid(part), starts, steps):
        if not (isinstance(size, int) and isinstance(count, int) and isinstance(start, int)):
            continue
        if count and not (0 <= start < size and 0 <= start + (count - 1) * step < size):
            raise shape_error("the slice lies outside the array", whole, part)


def _region(whole: Any, part: Any, starts: Any, steps: tuple[int, ...]) -> tuple[slice, ...]:
    _check_region(whole, _valid_at_run_time(part), starts, steps)
    stops = (start + count * step for start, count, step in zip(starts, part, steps))
    return tuple(
        slice(start, None if stop < 0 else stop, step) if count else slice(0)
        for start, stop, step, count in zip(starts, stops, steps, part)
    )


def _slice_type(x: Shaped, *, starts: Shape, shape: Shape, steps: tuple[int, ...]) -> Shaped:
    _check_region(ranked(x), shape, starts, steps)
    return Shaped(x.dtype, shape)


def _slice_gradient(
    g: Array, out: Array, x: Array, *, starts: Shape, shape: Shape, steps: Any
) -> list[Array]:
    return [embed_in_zeros(g, starts, x.dims, steps)]


def _with_whole_first_axis(x: Array, *, starts: Shape, shape: Shape, steps: Any) -> dict[str, Any]:
    return {"starts": (0, *starts), "shape": (x.dims[0], *shape), "steps": (1, *steps)}


SLICE: Op = Op(
    "slice",
    _slice_type,
    lambda x, *, starts, shape, steps: x[_region(x.shape, shape, starts, steps)],
    _slice_gradient,
    batch=lambda mapped, x, **region: apply(SLICE, x, **_with_whole_first_axis(x, **region)),
)


def _embed_type(x: Shaped, fill: Shaped, *, starts: Shape, shape: Shape, steps: tuple[int, ...]) -> Shaped:
    _check_region(shape, ranked(x), starts, steps)
    if ranked(fill):
        raise shape_error("the padding must be a scalar", fill.shape)
    return Shaped(same_dtype("pad", [x, fill]), shape)


def _embed(x: np.ndarray, fill: np.ndarray, *, starts: Any, shape: Any, steps: Any) -> np.ndarray:
    out = np.full(_valid_at_run_time(shape), fill, np.result_type(x, fill))
    out[_region(shape, x.shape, starts, steps)] = x
    return out


def _embed_gradient(
    g: Array, out: Array, x: Array, fill: Array, *, starts: Any, shape: Any, steps: Any
) -> Any:
    inside = apply(SLICE, g, starts=starts, shape=x.dims, steps=steps)
    return [inside, np.sum(g) - np.sum(inside)]


def _embed_batch(mapped: Mapped, x: Array, fill: Array, **region: Any) -> Array:
    return None if mapped[1] else apply(EMBED, x, fill, **_with_whole_first_axis(x, **region))


# The transpose of a slice: `x` at its place in an array that is `fill` elsewhere.
EMBED: Op = Op("embed", _embed_type, _embed, _embed_gradient, batch=_embed_batch)


def embed_in_zeros(x: Array, starts: Shape, shape: Shape, steps: tuple[int, ...] | None = None) -> Array:
    """Zeros of `shape`, with `x` at these starts and steps."""
    return apply(EMBED, x, np.zeros((), x.dtype), starts=starts, shape=shape, steps=steps or (1,) * x.ndim)


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    """`shape` with another size at `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def _concatenate_type(*parts: Shaped, axis: int) -> Shaped:
    first = ranked(parts[0])
    axis = to_axis(axis, len(first))
    for part in parts:
        if len(ranked(part)) != len(first) or with_size(part.shape, axis, 0) != with_size(first, axis, 0):
            raise shape_error(f"the shapes must be equal except along axis {axis}", first, part.shape)
    return Shaped(same_dtype("concatenate", parts), with_size(first, axis, sum(p.shape[axis] for p in parts)))


CONCATENATE: Op = Op(
    "concatenate",
    _concatenate_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    lambda g, out, *parts, axis: apply(SPLIT, g, axis=axis, sizes=tuple(p.dims[axis] for p in parts)),
    batch=lambda mapped, *parts, axis: apply(
        CONCATENATE, *all_mapped(mapped, parts), axis=axis + (axis >= 0)
    ),
)


def _split_type(x: Shaped, *, axis: int, sizes: Shape) -> list[Shaped]:
    axis = to_axis(axis, len(ranked(x)))
    if sum(_valid(sizes)) != x.shape[axis]:
        raise shape_error(f"the parts must add up to axis {axis}", sizes, x.shape)
    return [Shaped(x.dtype, with_size(x.shape, axis, size)) for size in sizes]


def _split_gradient(gs: list[Array], outs: list[Array], x: Array, *, axis: int, sizes: Shape) -> list[Array]:
    return [apply(CONCATENATE, *[zeros_as(out) if g is None else g for g, out in zip(gs, outs)], axis=axis)]


SPLIT: Op = Op(
    "split",
    _split_type,
    lambda x, *, axis, sizes: np.split(x, list(itertools.accumulate(_valid_at_run_time(sizes)))[:-1], axis),
    _split_gradient,
    multiple=True,
    batch=lambda mapped, x, *, axis, sizes: apply(SPLIT, x, axis=axis + (axis >= 0), sizes=sizes),
)
