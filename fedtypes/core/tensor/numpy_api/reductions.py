"""Reductions over axes, and their running forms."""

import functools
from typing import Any

import numpy as np

from fedtypes.core.graph.builder import build_graph, emit
from fedtypes.core.graph.nodes import Shaped, Var
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.control import SCAN
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.numpy_api.shapes import flat_or_axis, on_array, require_elements
from fedtypes.core.tensor.operands import apply, lift, to_axes
from fedtypes.core.tensor.primitives.layout import broadcast, iota, reshape
from fedtypes.core.tensor.primitives.reductions import CUMSUM, REDUCE, REDUCING_UFUNCS, identity_of
from fedtypes.core.tensor.promotion import convert
from fedtypes.core.tensor.refusals import untraceable

Axes = tuple[int, ...]


def with_axes(a: Array, axis: Any, keepdims: bool) -> tuple[Array, Axes]:
    """The array and the axes to reduce. One of unknown rank can only be reduced to a scalar."""
    a = a if a.spec.ranked or axis is not None or keepdims else np.ravel(a)
    return a, tuple(sorted(to_axes(axis, a.ndim)))


def mask_for(a: Array, where: Array) -> Array:
    """NumPy's `where=` as booleans in the shape of `a`."""
    return broadcast(convert(as_operand(where), bool), a.dims)


def _reduce(kind: str, a: Array, axis: Any, keepdims: bool, initial: Array, where: Array) -> Array:
    a, axes = with_axes(a, axis, keepdims)
    if a.dtype == bool:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if where is not True:
        a = np.where(mask_for(a, where), a, identity_of(kind, a.dtype))
    result = apply(REDUCE, a, kind=kind, axes=axes) if axes else a
    if initial is not None:
        result = REDUCING_UFUNCS[kind](result, convert(initial, a.dtype))
    return result if keepdims else reshape(result, tuple(n for i, n in enumerate(a.dims) if i not in axes))


def _widened(a: Array, dtype: Any) -> Array:
    """`a` in the dtype of its sum or product."""
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(a.dtype.kind, a.dtype)
    return convert(a, wide if dtype is None else dtype)


def _total(
    kind: str,
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    return _reduce(kind, _widened(a, dtype), axis, keepdims, initial, where)


def _extreme(
    kind: str, a: Array, axis: Any = None, keepdims: bool = False, initial: Array = None, where: Array = True
) -> Array:
    a, axes = with_axes(a, axis, keepdims)
    if initial is None:
        if where is not True:
            raise untraceable(f"`where` may leave no element to take the {kind} of", "give `initial` too")
        require_elements(a, axes, kind)
    return _reduce(kind, a, axes, keepdims, initial, where)


def _truth(kind: str, a: Array, axis: Any = None, keepdims: bool = False, *, where: Array = True) -> Array:
    return _reduce(kind, convert(a, bool), axis, keepdims, None, where)


def _position(kind: str, a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    x, along = flat_or_axis(a, axis)
    is_best = x == _extreme(kind, x, along, keepdims=True)
    if x.dtype.kind == "f":
        is_best = is_best | np.isnan(x)
    # Narrow positions fill a vector better, and serve whenever the axis is known to be short.
    size = x.dims[along]
    dtype = np.int32 if isinstance(size, int) and size < 2**31 else np.int64
    positions = reshape(iota(size, dtype), (size,) + (1,) * (x.ndim - along - 1))
    first = _reduce("min", np.where(is_best, positions, np.iinfo(dtype).max), along, keepdims, None, True)
    return convert(reshape(first, (1,) * a.ndim) if keepdims and axis is None else first, np.int64)


on_array(np.sum)(functools.partial(_total, "sum"))
on_array(np.prod)(functools.partial(_total, "prod"))
on_array(np.max, np.amax)(functools.partial(_extreme, "max"))
on_array(np.min, np.amin)(functools.partial(_extreme, "min"))
on_array(np.any)(functools.partial(_truth, "max"))
on_array(np.all)(functools.partial(_truth, "min"))
on_array(np.argmax)(functools.partial(_position, "max"))
on_array(np.argmin)(functools.partial(_position, "min"))


def _ufunc_reduce(function: Any, array: Array, axis: Any = 0, dtype: Any = None, **options: Any) -> Array:
    if function in (np.sum, np.prod):
        return function(array, axis, dtype, **options)
    return function(array if dtype is None else convert(array, dtype), axis, **options)


for _ufunc, _function in [
    (np.add, np.sum),
    (np.multiply, np.prod),
    (np.maximum, np.max),
    (np.minimum, np.min),
    (np.logical_or, np.any),
    (np.logical_and, np.all),
]:
    on_array((_ufunc, "reduce"))(functools.partial(_ufunc_reduce, _function))


@on_array(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(convert(a, bool), axis, keepdims=keepdims)


@on_array(np.ptp)
def ptp(a: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _running(kind: str, a: Array, axis: int | None) -> Array:
    """Each partial result of a reduction."""
    a, axis = flat_or_axis(a, axis)
    if kind == "sum" and a.dtype != bool:
        return np.swapaxes(apply(CUMSUM, np.swapaxes(a, axis, -1)), axis, -1)
    rows = np.swapaxes(a, axis, 0)
    row = Shaped(a.dtype, rows.dims[1:])

    def step(so_far: Var, current: Var) -> list[Var]:
        return [REDUCING_UFUNCS[kind](TracedArray(so_far), TracedArray(current)).variable] * 2

    inputs = [broadcast(lift(identity_of(kind, a.dtype)), row.shape).variable, rows.variable]
    body = build_graph([row, row], step).graph
    _, results = emit(SCAN, inputs, body=body, carries=1, sliced=1, length=rows.dims[0], reverse=False)
    return np.swapaxes(TracedArray(results), axis, 0)


@on_array(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _running("sum", _widened(a, dtype), axis)


@on_array(np.cumprod)
def cumprod(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _running("prod", _widened(a, dtype), axis)


on_array((np.add, "accumulate"))(lambda array, axis=0, dtype=None: cumsum(array, axis, dtype))
on_array((np.multiply, "accumulate"))(lambda array, axis=0, dtype=None: cumprod(array, axis, dtype))
on_array((np.maximum, "accumulate"))(lambda array, axis=0: _running("max", array, axis))
on_array((np.minimum, "accumulate"))(lambda array, axis=0: _running("min", array, axis))
