"""Functions that give the same elements another shape, and those that make arrays of a shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code
from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array, F, as_shape, as_size, implements
from fedtypes.core.tensor.creation import as_operand, as_traced, filled
from fedtypes.core.tensor.operands import apply, dims_of, shape_error, to_axes, to_axis
from fedtypes.core.tensor.primitives import layout
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.layout import with_size
from fedtypes.core.tensor.promotion import common_shape, convert, stretch


def on_array(*functions: Any) -> Callable[[F], F]:
    """As `implements`, where the first argument is an array. It arrives traced and strongly typed."""

    def register(implementation: F) -> F:
        @implements(*functions)
        @functools.wraps(implementation)
        def _(*args: Any, **kwargs: Any) -> Any:
            return implementation(*map(as_traced, args[:1]), *args[1:], **kwargs)

        return implementation

    return register


def flat_or_axis(a: Array, axis: int | None) -> tuple[Array, int]:
    """The array and the axis to work along. No axis stands for the flattened array."""
    return (ravel(a), 0) if axis is None else (a, to_axis(axis, a.ndim))


def require_elements(x: Array, axes: Sequence[int], what: str) -> None:
    """Refuses an empty axis: at once if its size is known, and otherwise when the data arrives."""
    count, message = dims.product(x.dims[axis] for axis in axes), f"cannot take the {what} of an empty array"
    if count == 0:
        raise shape_error(message, x.dims)
    if not isinstance(count, int):
        check(as_size(count, x.variable) > 0, message, Code.SHAPE)


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)


@implements(np.size)
def size(a: Array, axis: int | None = None) -> Any:
    if axis is not None:
        return a.shape[to_axis(axis, a.ndim)]
    return as_size(dims.product(a.dims), a.variable) if a.spec.ranked else ravel(a).shape[0]


@on_array(np.ravel)
def ravel(a: Array) -> Array:
    return layout.reshape(a, (dims.product(a.dims),)) if a.spec.ranked else apply(layout.RAVEL, a)


@on_array(np.reshape)
def reshape(a: Array, shape: Any) -> Array:
    a, sizes = a if a.spec.ranked else ravel(a), as_shape(shape)
    if sizes.count(-1) == 1:
        known = dims.product(size for size in sizes if size != -1)
        sizes = with_size(sizes, sizes.index(-1), dims.floordiv(dims.product(a.dims), known))
    return layout.reshape(a, sizes)


@on_array(np.transpose)
def transpose(a: Array, axes: Any = None) -> Array:
    order = to_axes(axes.tolist() if isinstance(axes, np.ndarray) else axes, a.ndim)
    return apply(layout.TRANSPOSE, a, axes=order[::-1] if axes is None else order)


@on_array(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    first, second = to_axis(axis1, a.ndim), to_axis(axis2, a.ndim)
    return layout.transpose(a, tuple({first: second, second: first}.get(i, i) for i in range(a.ndim)))


@on_array(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


@on_array(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    sources, destinations = to_axes(source, a.ndim), to_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise shape_error(f"cannot move the axes {source} to {destination}")
    moved = dict(zip(destinations, sources))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return layout.transpose(a, tuple(moved[i] if i in moved else next(others) for i in range(a.ndim)))


@on_array(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    rank = len(dims_of(a)) + (len(axis) if isinstance(axis, tuple | list) else 1)
    added, sizes = to_axes(axis, rank), iter(dims_of(a))
    return layout.reshape(a, tuple(1 if i in added else next(sizes) for i in range(rank)))


@on_array(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    axes = [i for i, size in enumerate(a.dims) if size == 1] if axis is None else to_axes(axis, a.ndim)
    a = layout.ensure_shape(a, tuple(1 if i in axes else size for i, size in enumerate(a.dims)))
    return layout.reshape(a, tuple(size for i, size in enumerate(a.dims) if i not in axes))


def at_least(x: Array, rank: int) -> Array:
    """`x` with as many leading axes of size 1 as it needs to have `rank`."""
    x = as_traced(x)
    return layout.reshape(x, (1,) * (rank - x.ndim) + x.dims)


def _each_at_least(rank: int, *arys: Array) -> Any:
    results = tuple(at_least(x, rank) for x in arys)
    return results[0] if len(results) == 1 else results


implements(np.atleast_1d)(functools.partial(_each_at_least, 1))
implements(np.atleast_2d)(functools.partial(_each_at_least, 2))


@on_array(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    axes = to_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


implements(np.flipud)(lambda m: np.flip(m, 0))
implements(np.fliplr)(lambda m: np.flip(m, 1))


@on_array(np.broadcast_to)
def broadcast_to(array: Array, shape: Any) -> Array:
    return stretch(array, as_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Array) -> tuple[Array, ...]:
    shape = common_shape(*(as_traced(x).dims for x in args))
    return tuple(stretch(as_traced(x), shape) for x in args)


@on_array(np.full_like)
def full_like(a: Array, fill_value: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    value = convert(as_operand(fill_value), a.dtype if dtype is None else dtype)
    if shape is None and not a.spec.ranked:
        return np.where(a == a, value, value)  # Only an elementwise op can give an unknown rank.
    return filled(a.dims if shape is None else as_shape(shape), value)


@on_array(np.zeros_like, np.empty_like)
def zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, np.zeros((), a.dtype if dtype is None else dtype), dtype, shape=shape)


@on_array(np.ones_like)
def ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, 1, dtype, shape=shape)
