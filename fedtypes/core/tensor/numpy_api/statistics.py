"""Reductions, running sums and sorting."""

import functools
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array, as_size, implements
from fedtypes.core.tensor.numpy_api.shapes import require_elements
from fedtypes.core.tensor.operands import apply, to_axes, to_axis
from fedtypes.core.tensor.primitives.layout import iota, reshape
from fedtypes.core.tensor.primitives.reductions import ARGSORT, CUMSUM, REDUCE
from fedtypes.core.tensor.promotion import convert, strong


def _prepared(a: Array, axis: Any) -> tuple[Array, tuple[int, ...]]:
    a = strong(a) if a.spec.ranked or axis is not None else np.ravel(a)
    return a, tuple(sorted(to_axes(axis, a.ndim)))


def _drop(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return x if keepdims else reshape(x, tuple(size for i, size in enumerate(x.dims) if i not in axes))


def _reduce(kind: str, a: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return _drop(apply(REDUCE, a, kind=kind, axes=axes), axes, keepdims) if axes else a


def _accumulator(a: Array, dtype: Any) -> Array:
    widened = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(a.dtype.kind, a.dtype)
    return convert(a, widened if dtype is None else dtype)


def _total(kind: str, a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    a, axes = _prepared(a, axis)
    return _reduce(kind, _accumulator(a, dtype), axes, keepdims)


def _extreme(kind: str, a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Array:
    a, axes = _prepared(a, axis)
    if initial is None:
        require_elements(a, axes, kind)
    result = _reduce(kind, a, axes, keepdims)
    return result if initial is None else {"max": np.maximum, "min": np.minimum}[kind](result, initial)


def _truth(kind: str, a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    a, axes = _prepared(a, axis)
    return _reduce(kind, convert(a, bool), axes, keepdims)


def _position(kind: str, a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    x, along = (np.ravel(a), 0) if axis is None else (a, to_axis(axis, a.ndim))
    is_best = x == _extreme(kind, x, along, keepdims=True)
    if x.dtype.kind == "f":
        is_best = is_best | np.isnan(x)
    # Narrow positions fill a vector better, and serve whenever the axis is known to be short.
    size = x.dims[along]
    dtype = np.int32 if isinstance(size, int) and size < 2**31 else np.int64
    positions = reshape(iota(size, dtype), (size,) + (1,) * (x.ndim - along - 1))
    first = _reduce("min", np.where(is_best, positions, np.iinfo(dtype).max), (along,), keepdims)
    return convert(reshape(first, (1,) * a.ndim) if keepdims and axis is None else first, np.int64)


implements(np.sum)(functools.partial(_total, "sum"))
implements(np.prod)(functools.partial(_total, "prod"))
implements(np.max, np.amax)(functools.partial(_extreme, "max"))
implements(np.min, np.amin)(functools.partial(_extreme, "min"))
implements(np.any)(functools.partial(_truth, "max"))
implements(np.all)(functools.partial(_truth, "min"))
implements(np.argmax)(functools.partial(_position, "max"))
implements(np.argmin)(functools.partial(_position, "min"))


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(convert(a, bool), axis, keepdims=keepdims)


def _count(a: Array, axes: tuple[int, ...]) -> Any:
    return as_size(dims.product(a.dims[axis] for axis in axes), a.variable)


def _as_float(a: Array, dtype: Any) -> Array:
    return convert(a, dtype or (a.dtype if a.dtype.kind == "f" else np.float64))


@implements(np.mean)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    a, axes = _prepared(_as_float(a, dtype), axis)
    wide = convert(a, np.float32) if a.dtype == np.float16 else a
    return convert(_reduce("sum", wide, axes, keepdims) / _count(a, axes), a.dtype)


@implements(np.var)
def var(a: Array, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    a, axes = _prepared(_as_float(a, dtype), axis)
    squares = _reduce("sum", np.square(a - mean(a, axes, keepdims=True)), axes, keepdims)
    count = _count(a, axes) - ddof
    return squares / (max(count, 0) if isinstance(count, int) else np.maximum(count, 0))


@implements(np.std)
def std(a: Array, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return np.sqrt(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _along(op: Any, a: Array, axis: int | None) -> Array:
    if axis is None:
        return apply(op, np.ravel(a))
    return np.swapaxes(apply(op, np.swapaxes(a, axis, -1)), axis, -1)


@implements(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _along(CUMSUM, _accumulator(a, dtype), axis)


@implements(np.argsort)
def argsort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """Always stable."""
    return _along(ARGSORT, a, axis)


@implements(np.sort)
def sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return np.take_along_axis(a, argsort(a, axis), axis)
