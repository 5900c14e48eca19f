"""Functions that reshape, join and split."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code
from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array, as_dim, as_shape, as_size, implements, untraceable
from fedtypes.core.tensor.creation import as_operand, filled
from fedtypes.core.tensor.operands import apply, dims_of, lift, shape_error, to_axes, to_axis
from fedtypes.core.tensor.primitives import layout
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.layout import with_size
from fedtypes.core.tensor.promotion import common_dtype, common_shape, common_size, convert, strong

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)


@implements(np.size)
def size(a: Array, axis: int | None = None) -> Any:
    if axis is not None:
        return a.shape[to_axis(axis, a.ndim)]
    return as_size(dims.product(a.dims), a.variable) if a.spec.ranked else ravel(a).shape[0]


@implements(np.ravel)
def ravel(a: Array) -> Array:
    return layout.reshape(a, (dims.product(a.dims),)) if a.spec.ranked else apply(layout.RAVEL, a)


@implements(np.reshape)
def reshape(a: Array, shape: Any) -> Array:
    a, sizes = a if a.spec.ranked else ravel(a), as_shape(shape)
    if sizes.count(-1) == 1:
        known = dims.product(size for size in sizes if size != -1)
        sizes = with_size(sizes, sizes.index(-1), dims.floordiv(dims.product(a.dims), known))
    return layout.reshape(a, sizes)


@implements(np.transpose)
def transpose(a: Array, axes: Any = None) -> Array:
    order = to_axes(axes, a.ndim)
    return apply(layout.TRANSPOSE, a, axes=order[::-1] if axes is None else order)


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    first, second = to_axis(axis1, a.ndim), to_axis(axis2, a.ndim)
    return layout.transpose(a, tuple({first: second, second: first}.get(i, i) for i in range(a.ndim)))


@implements(np.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    moved = dict(zip(to_axes(destination, a.ndim), to_axes(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return layout.transpose(a, tuple(moved[i] if i in moved else next(others) for i in range(a.ndim)))


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    rank = len(dims_of(a)) + (len(axis) if isinstance(axis, tuple | list) else 1)
    added, sizes = to_axes(axis, rank), iter(dims_of(a))
    return layout.reshape(strong(a), tuple(1 if i in added else next(sizes) for i in range(rank)))


@implements(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    axes = [i for i, size in enumerate(a.dims) if size == 1] if axis is None else to_axes(axis, a.ndim)
    a = layout.ensure_shape(a, tuple(1 if i in axes else size for i, size in enumerate(a.dims)))
    return layout.reshape(a, tuple(size for i, size in enumerate(a.dims) if i not in axes))


@implements(np.broadcast_to)
def broadcast_to(array: Array, shape: Any) -> Array:
    return layout.broadcast(strong(array), as_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Array) -> tuple[Array, ...]:
    shape = common_shape(*map(dims_of, args))
    return tuple(layout.broadcast(lift(strong(x)), shape) for x in args)


@implements(np.full_like)
def full_like(a: Array, fill_value: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    value = convert(fill_value, strong(a).dtype if dtype is None else dtype)
    if shape is None and not a.spec.ranked:
        return np.where(a == a, value, value)  # Only an elementwise op can give an unknown rank.
    return filled(a.dims if shape is None else as_shape(shape), value)


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, np.zeros((), a.dtype if dtype is None else dtype), dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Array], axis: int | None = 0, *, dtype: Any = None) -> Array:
    given = [as_operand(x) for x in arrays]
    parts = [convert(x, common_dtype(*given) if dtype is None else dtype) for x in given]
    parts, axis = ([ravel(x) for x in parts], 0) if axis is None else (parts, to_axis(axis, parts[0].ndim))
    if any(x.ndim != parts[0].ndim for x in parts):
        raise shape_error("the arrays must have one rank", *(x.dims for x in parts))
    shape = tuple(map(common_size, zip(*(x.dims for x in parts))))
    parts = [layout.ensure_shape(x, with_size(shape, axis, x.dims[axis])) for x in parts]
    return apply(layout.CONCATENATE, *parts, axis=axis)


@implements(np.stack)
def stack(arrays: Sequence[Array], axis: int = 0, *, dtype: Any = None) -> Array:
    given = [as_operand(x) for x in arrays]
    dtype = common_dtype(*given) if dtype is None else dtype
    return concatenate([expand_dims(convert(x, dtype), axis) for x in given], axis)


def _at_least(x: Array, rank: int) -> Array:
    return layout.reshape(strong(x), (1,) * (rank - len(dims_of(x))) + dims_of(x))


@implements(np.hstack)
def hstack(tup: Sequence[Array]) -> Array:
    return concatenate([_at_least(x, 1) for x in tup], 1 if len(dims_of(tup[0])) > 1 else 0)


@implements(np.vstack)
def vstack(tup: Sequence[Array]) -> Array:
    return concatenate([_at_least(x, 2) for x in tup])


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = to_axis(axis, ary.ndim)
    length = ary.dims[axis]
    if not isinstance(indices_or_sections, int | np.integer):
        cuts = [None, *indices_or_sections, None]
        if isinstance(length, int) and all(isinstance(cut, int | np.integer | None) for cut in cuts):
            sizes = tuple(len(range(length)[a:b]) for a, b in itertools.pairwise(cuts))
            if sum(sizes) == length:
                return list(apply(layout.SPLIT, ary, axis=axis, sizes=sizes))
        return [ary[(slice(None),) * axis + (slice(a, b),)] for a, b in itertools.pairwise(cuts)]
    count = int(indices_or_sections)
    if count < 1 or layout.surely_differ(length // count * count, length):
        raise shape_error(f"axis {axis} does not divide into {count} equal parts", ary.dims)
    ary = layout.ensure_shape(ary, with_size(ary.dims, axis, length // count * count))
    return list(apply(layout.SPLIT, ary, axis=axis, sizes=(length // count,) * count))


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    axes = to_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@implements(np.tile)
def tile(A: Array, reps: Any) -> Array:
    counts = as_shape(reps)
    A, counts = _at_least(A, len(counts)), (1,) * (A.ndim - len(counts)) + counts
    spread = layout.reshape(A, tuple(n for size in A.dims for n in (1, size)))
    spread = layout.broadcast(spread, tuple(n for pair in zip(counts, A.dims) for n in pair))
    return layout.reshape(spread, tuple(count * size for count, size in zip(counts, A.dims)))


@implements(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    a, axis = (ravel(a), 0) if axis is None else (a, to_axis(axis, a.ndim))
    spread = expand_dims(a, axis + 1)
    spread = layout.broadcast(spread, with_size(spread.dims, axis + 1, as_dim(repeats)))
    return layout.reshape(spread, with_size(a.dims, axis, a.dims[axis] * as_dim(repeats)))


def pad_with(x: Array, widths: Sequence[tuple[dims.Dim, dims.Dim]], value: Array = 0) -> Array:
    """`x` with `value` before and after each axis."""
    if all(pair == (0, 0) for pair in widths):
        return x
    shape = tuple(before + size + after for size, (before, after) in zip(dims_of(x), widths))
    starts = tuple(before for before, _ in widths)
    return apply(
        layout.EMBED, x, convert(value, x.dtype), starts=starts, shape=shape, steps=(1,) * len(shape)
    )


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Array = 0) -> Array:
    if mode != "constant":
        raise untraceable(
            f"np.pad has no mode {mode!r} on traced arrays", "join slices with `np.concatenate`"
        )
    pairs = list(pad_width) if isinstance(pad_width, list | tuple | np.ndarray) else [pad_width]
    if not isinstance(pairs[0], list | tuple | np.ndarray):
        pairs = [pairs]
    pairs = pairs * array.ndim if len(pairs) == 1 else pairs
    if len(pairs) != array.ndim:
        raise shape_error(f"{len(pairs)} pairs of widths do not fit", array.dims)
    return pad_with(array, [(as_dim(pair[0]), as_dim(pair[-1])) for pair in pairs], constant_values)


def require_elements(x: Array, axes: Sequence[int], what: str) -> None:
    """Refuses an empty axis: at once if its size is known, and otherwise when the data arrives."""
    count = dims.product(x.dims[axis] for axis in axes)
    if count == 0:
        raise shape_error(f"cannot take the {what} of an empty array", x.dims)
    if not isinstance(count, int):
        check(as_size(count, x.variable) > 0, f"cannot take the {what} of an empty array", Code.SHAPE)
