"""Means and spreads, also of the elements that are not NaN."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array, as_size
from fedtypes.core.tensor.creation import as_traced
from fedtypes.core.tensor.numpy_api.reductions import Axes, mask_for, with_axes
from fedtypes.core.tensor.numpy_api.shapes import on_array
from fedtypes.core.tensor.operands import shape_error, to_axes
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.layout import broadcast, ensure_shape
from fedtypes.core.tensor.primitives.reductions import identity_of
from fedtypes.core.tensor.promotion import common_dtype, convert, floating


def _count(a: Array, axes: Axes, keepdims: bool, where: Array) -> Array:
    """How many elements each result of a reduction stands on."""
    if where is True:
        return as_size(dims.product(a.dims[axis] for axis in axes), a.variable)
    return convert(np.sum(mask_for(a, where), axes, keepdims=keepdims), a.dtype)


@on_array(np.mean)
def mean(
    a: Array, axis: Any = None, dtype: Any = None, keepdims: bool = False, *, where: Array = True
) -> Array:
    a, axes = with_axes(floating(a) if dtype is None else convert(a, dtype), axis, keepdims)
    wide = convert(a, np.float32) if a.dtype == np.float16 else a
    total = np.sum(wide, axes, keepdims=keepdims, where=where)
    return convert(total / _count(wide, axes, keepdims, where), a.dtype)


@on_array(np.var)
def var(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Array = True,
    correction: Any = None,
) -> Array:
    a, axes = with_axes(floating(a) if dtype is None else convert(a, dtype), axis, keepdims)
    deviations = a - mean(a, axes, keepdims=True, where=where)
    if where is not True:  # Before squaring, so that what is left out cannot make a gradient NaN.
        deviations = np.where(mask_for(a, where), deviations, 0)
    freedom = _count(a, axes, keepdims, where) - (ddof if correction is None else correction)
    return np.sum(np.square(deviations), axes, keepdims=keepdims) / convert(np.maximum(freedom, 0), a.dtype)


def root(x: Array, degree: float = 2) -> Array:
    """The root of a sum of powers. At 0 it has no slope, and takes the usual subgradient of 0."""
    return np.where(x == 0, 0 if degree > 0 else np.inf, np.where(x == 0, 1, x) ** (1 / degree))


@on_array(np.std)
@functools.wraps(var)
def std(*args: Any, **options: Any) -> Array:
    return root(var(*args, **options))


@on_array(np.average)
def average(
    a: Array, axis: Any = None, weights: Array = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = convert(_count(*with_axes(a, axis, keepdims), keepdims, True), result.dtype)
    else:
        weights = _aligned(as_traced(weights), a, to_axes(axis, a.ndim))
        dtype = common_dtype(floating(a), weights)
        total = np.sum(weights, axis, dtype, keepdims=keepdims)
        check(total != 0, "the weights of an average sum to 0")
        result = np.sum(np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / total
    return (result, broadcast(total, result.dims)) if returned else result


def _aligned(weights: Array, a: Array, axes: Axes) -> Array:
    """Weights for all of `a`, or for its `axes` alone, so that they broadcast against it."""
    if weights.ndim == a.ndim:
        return ensure_shape(weights, a.dims)
    if weights.ndim != len(axes):
        raise shape_error(
            "the weights must have the shape of the array, or of its `axis`", a.dims, weights.dims
        )
    weights = ensure_shape(weights, tuple(a.dims[axis] for axis in axes))
    return np.moveaxis(weights[(..., *[None] * (a.ndim - len(axes)))], list(range(len(axes))), axes)


def _skipping_nan(function: Callable[..., Array]) -> Callable[..., Array]:
    def skipping(
        a: Array, axis: Any = None, dtype: Any = None, *, where: Array = True, **options: Any
    ) -> Array:
        return function(a, axis, dtype, where=(a == a) & where, **options)

    return skipping


on_array(np.nansum)(_skipping_nan(np.sum))
on_array(np.nanprod)(_skipping_nan(np.prod))
on_array(np.nanmean)(_skipping_nan(np.mean))
on_array(np.nanvar)(_skipping_nan(np.var))
on_array(np.nanstd)(_skipping_nan(np.std))


def _extreme_skipping_nan(kind: str, a: Array, axis: Any = None, keepdims: bool = False) -> Array:
    extreme = np.max if kind == "max" else np.min
    if a.dtype.kind != "f":
        return extreme(a, axis, keepdims=keepdims)
    found = extreme(np.where(np.isnan(a), identity_of(kind, a.dtype), a), axis, keepdims=keepdims)
    return np.where(np.all(np.isnan(a), axis, keepdims=keepdims), np.nan, found)


on_array(np.nanmax)(functools.partial(_extreme_skipping_nan, "max"))
on_array(np.nanmin)(functools.partial(_extreme_skipping_nan, "min"))
