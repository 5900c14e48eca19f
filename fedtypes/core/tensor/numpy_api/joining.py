"""Functions that join, split, repeat and pad."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.tensor.array import Array, as_dim, as_shape, as_size, implements
from fedtypes.core.tensor.creation import as_operand, as_traced
from fedtypes.core.tensor.numpy_api.indexing import along
from fedtypes.core.tensor.numpy_api.shapes import at_least, expand_dims, flat_or_axis, on_array, ravel
from fedtypes.core.tensor.operands import apply, dims_of, shape_error, to_axis
from fedtypes.core.tensor.primitives import layout
from fedtypes.core.tensor.primitives.layout import iota, with_size
from fedtypes.core.tensor.promotion import common_size, convert, default_dtype
from fedtypes.core.tensor.refusals import untraceable


def _of_one_dtype(arrays: Sequence[Array], dtype: Any) -> list[Array]:
    given = [as_operand(x) for x in arrays]
    dtype = default_dtype(*given) if dtype is None else dtype
    return [convert(x, dtype) for x in given]


@implements(np.concatenate)
def concatenate(arrays: Sequence[Array], axis: int | None = 0, *, dtype: Any = None) -> Array:
    parts = _of_one_dtype(arrays, dtype)
    parts, axis = ([ravel(x) for x in parts], 0) if axis is None else (parts, to_axis(axis, parts[0].ndim))
    shape = tuple(map(common_size, zip(*(x.dims for x in parts))))
    wanted = [with_size(shape, axis, x.dims[axis]) for x in parts if x.ndim == parts[0].ndim == len(shape)]
    if len(wanted) < len(parts):
        raise shape_error("the arrays must have one rank", *(x.dims for x in parts))
    return apply(layout.CONCATENATE, *map(layout.ensure_shape, parts, wanted), axis=axis)


@implements(np.stack)
def stack(arrays: Sequence[Array], axis: int = 0, *, dtype: Any = None) -> Array:
    return concatenate([expand_dims(x, axis) for x in _of_one_dtype(arrays, dtype)], axis)


@implements(np.hstack)
def hstack(tup: Sequence[Array], *, dtype: Any = None) -> Array:
    parts = [at_least(x, 1) for x in _of_one_dtype(tup, dtype)]
    return concatenate(parts, min(1, parts[0].ndim - 1))


@implements(np.vstack)
def vstack(tup: Sequence[Array], *, dtype: Any = None) -> Array:
    return concatenate([at_least(x, 2) for x in _of_one_dtype(tup, dtype)])


@implements(np.column_stack)
def column_stack(tup: Sequence[Array]) -> Array:
    return concatenate([x if x.ndim > 1 else at_least(x, 2).T for x in _of_one_dtype(tup, None)], 1)


@implements(np.append)
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


@on_array(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = to_axis(axis, ary.ndim)
    length, cuts = ary.shape[axis], indices_or_sections
    if isinstance(cuts, int | np.integer):
        count = _section_count(cuts)
        cuts = [length // count * i + np.minimum(length % count, i) for i in range(1, count)]
    pieces = [slice(*pair) for pair in itertools.pairwise([None, *cuts, None])]
    if all(isinstance(size, int | np.integer) for size in (length, *cuts)):
        # One split has a cheaper gradient than many slices.
        sizes = tuple(len(range(length)[piece]) for piece in pieces)
        if sum(sizes) == length:
            return list(apply(layout.SPLIT, ary, axis=axis, sizes=sizes))
    return [ary[along(axis, piece)] for piece in pieces]


def _section_count(sections: Any) -> int:
    if sections < 1:
        raise shape_error(f"cannot split an array into {sections} parts")
    return int(sections)


@on_array(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if not isinstance(indices_or_sections, int | np.integer):
        return array_split(ary, indices_or_sections, axis)
    axis, count = to_axis(axis, ary.ndim), _section_count(indices_or_sections)
    size = ary.dims[axis] // count
    if layout.surely_differ(size * count, ary.dims[axis]):
        raise shape_error(f"axis {axis} does not divide into {count} equal parts", ary.dims)
    ary = layout.ensure_shape(ary, with_size(ary.dims, axis, size * count))
    return list(apply(layout.SPLIT, ary, axis=axis, sizes=(size,) * count))


implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, min(1, ary.ndim - 1)))

if hasattr(np, "unstack"):  # Since NumPy 2.1.
    implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


@on_array(np.tile)
def tile(A: Array, reps: Any) -> Array:
    counts = as_shape(reps)
    A, counts = at_least(A, len(counts)), (1,) * (A.ndim - len(counts)) + counts
    spread = layout.reshape(A, tuple(n for size in A.dims for n in (1, size)))
    spread = layout.broadcast(spread, tuple(n for pair in zip(counts, A.dims) for n in pair))
    return layout.reshape(spread, tuple(count * size for count, size in zip(counts, A.dims)))


@on_array(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    a, axis = flat_or_axis(a, axis)
    counts = as_shape(repeats)
    if len(counts) != 1:
        a = layout.ensure_shape(a, with_size(a.dims, axis, len(counts)))
        return a[along(axis, np.repeat(np.arange(len(counts)), repeats))]
    spread = expand_dims(a, axis + 1)
    spread = layout.broadcast(spread, with_size(spread.dims, axis + 1, counts[0]))
    return layout.reshape(spread, with_size(a.dims, axis, a.dims[axis] * counts[0]))


@on_array(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return layout.reshape(roll(ravel(a), shift, 0), a.dims)
    shifts, axes = (list(x) if isinstance(x, tuple | list) or dims_of(x) else [x] for x in (shift, axis))
    if len({len(shifts), len(axes)} - {1}) > 1:
        raise shape_error(f"{len(shifts)} shifts do not fit {len(axes)} axes")
    for i in range(max(len(shifts), len(axes))):
        rolled = to_axis(axes[i % len(axes)], a.ndim)
        a = a[along(rolled, (iota(a.dims[rolled]) - shifts[i % len(shifts)]) % a.shape[rolled])]
    return a


@on_array(np.diff)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Array:
    axis = to_axis(axis, a.ndim)
    if n < 0:
        raise shape_error(f"the order of a difference cannot be negative, found {n}")
    if n > 0 and (prepend is not None or append is not None):
        parts = _of_one_dtype([x for x in (prepend, a, append) if x is not None], None)
        edge = with_size(a.dims, axis, 1)
        a = concatenate([x if x.ndim else layout.broadcast(x, edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.meshgrid)
def meshgrid(*xi: Array, indexing: str = "xy") -> tuple[Array, ...]:
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [expand_dims(ravel(as_traced(x)), [i for i in axes if i != axis]) for x, axis in zip(xi, axes)]
    return tuple(np.broadcast_arrays(*lines))


def pad_with(x: Array, widths: Sequence[tuple[Dim, Dim]], value: Array = 0) -> Array:
    """`x` with `value` before and after each axis."""
    if all(pair == (0, 0) for pair in widths):
        return x
    shape = tuple(before + size + after for size, (before, after) in zip(dims_of(x), widths))
    starts = tuple(before for before, _ in widths)
    fill = convert(value, x.dtype)
    return apply(layout.EMBED, x, fill, starts=starts, shape=shape, steps=(1,) * len(shape))


def _mirrored(position: Array, period: Any, turn: Any) -> Array:
    return np.minimum(position % period, turn - position % period)


# From a position, which may lie outside an axis of `n`, to the one whose value it takes.
_PAD_SOURCES: dict[str, Callable[[Array, Any], Array]] = {
    "edge": lambda position, n: np.minimum(np.maximum(position, 0), n - 1),
    "wrap": lambda position, n: position % n,
    "reflect": lambda position, n: _mirrored(position, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda position, n: _mirrored(position, 2 * n, 2 * n - 1),
}


def _pairs(value: Any, rank: int) -> list[tuple[Any, Any]]:
    """What comes before and after each axis, from one value, one pair, or a pair for each."""

    def is_sequence(x: Any) -> bool:
        return isinstance(x, tuple | list) or bool(dims_of(x))

    rows = list(value) if is_sequence(value) else [value]
    rows = rows if rows and is_sequence(rows[0]) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise shape_error(f"{value!r} does not give a pair for each of {rank} axes")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


@on_array(np.pad)
def pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    widths = [(as_dim(before), as_dim(after)) for before, after in _pairs(pad_width, array.ndim)]
    if any(dims.never_negative(-width - 1) for pair in widths for width in pair):
        raise shape_error(f"a width cannot be negative, found {pad_width!r}")
    if mode == "constant":
        return _pad_constants(array, widths, _pairs(constant_values, array.ndim))
    if mode not in _PAD_SOURCES:
        hint = f"use one of constant, {', '.join(_PAD_SOURCES)}"
        raise untraceable(f"np.pad has no mode {mode!r} on traced arrays", hint)
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            positions = iota(before + array.dims[axis] + after) - as_size(before, array.variable)
            array = array[along(axis, _PAD_SOURCES[mode](positions, array.shape[axis]))]
    return array


def _pad_constants(x: Array, widths: Sequence[tuple[Dim, Dim]], values: Sequence[tuple[Any, Any]]) -> Array:
    if values and all(value is values[0][0] for pair in values for value in pair):
        return pad_with(x, widths, values[0][0])
    for axis, (before, after) in enumerate(widths):
        for width, value in zip([(before, 0), (0, after)], values[axis]):
            x = pad_with(x, [width if i == axis else (0, 0) for i in range(x.ndim)], value)
    return x
