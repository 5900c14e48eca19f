"""Sorting, searching, and the statistics of order."""

from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array, implements
from fedtypes.core.tensor.creation import as_operand, as_traced
from fedtypes.core.tensor.numpy_api.joining import pad_with
from fedtypes.core.tensor.numpy_api.reductions import Axes, with_axes
from fedtypes.core.tensor.numpy_api.shapes import flat_or_axis, on_array
from fedtypes.core.tensor.operands import apply, dims_of, shape_error
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.layout import ensure_shape, reshape
from fedtypes.core.tensor.primitives.reductions import ARGSORT
from fedtypes.core.tensor.promotion import convert, floating, is_weak
from fedtypes.core.tensor.refusals import untraceable


@on_array(np.argsort)
def argsort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """Always stable."""
    a, axis = flat_or_axis(a, axis)
    return np.swapaxes(apply(ARGSORT, np.swapaxes(a, axis, -1)), axis, -1)


@on_array(np.sort)
def sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return np.take_along_axis(a, argsort(a, axis), axis)


# What is sorted is partitioned at every position.
on_array(np.partition)(lambda a, kth, axis=-1: sort(a, axis))
on_array(np.argpartition)(lambda a, kth, axis=-1: argsort(a, axis))


@on_array(np.searchsorted)
def searchsorted(a: Array, v: Array, side: str = "left") -> Array:
    """It compares each value with all of `a`."""
    if a.ndim != 1 or side not in ("left", "right"):
        raise shape_error(f"expected a sorted vector and the side 'left' or 'right', not {side!r}", a.dims)
    v = as_operand(v)
    v = np.expand_dims(v, -1) if dims_of(v) else v
    is_nan = np.not_equal(v, v)  # NaN sorts last.
    return np.sum((a < v) | (is_nan & (a == a)) if side == "left" else (a <= v) | is_nan, -1)


@implements(np.isin)
def isin(element: Array, test_elements: Array, *, invert: bool = False) -> Array:
    found = np.any(as_traced(element)[..., None] == np.ravel(as_operand(test_elements)), -1)
    return ~found if invert else found


@implements(np.interp)
def interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None) -> Array:
    x, xp, fp = (convert(as_operand(values), np.float64) for values in (x, xp, fp))
    fp = ensure_shape(fp, xp.dims)
    above = searchsorted(xp, x, "right")
    low, high = np.maximum(above - 1, 0), np.minimum(above, xp.shape[0] - 1)
    slope = (fp[high] - fp[low]) / np.where(low == high, 1, xp[high] - xp[low])
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right]
    # Next to an infinity the line from the left is NaN. NumPy then takes it from the right, or as flat.
    line = fp[low] + slope * (x - xp[low])
    line = np.where(np.isnan(line), fp[high] + slope * (x - xp[high]), line)
    is_flat = ~np.isfinite(line) & ((x == xp[low]) | (np.isnan(line) & (fp[low] == fp[high]) & (x == x)))
    return np.select([x < xp[0], x > xp[-1], is_flat], [*ends, fp[low]], line)


def _ranked(a: Array, axes: Axes) -> tuple[Array, Any]:
    """The elements along `axes` in order on a first axis, and their count.

    Their statistics are NaN if one of them is, which sorts last, or if there is none. So a NaN follows
    them, and position `count - 1` tells of both.
    """
    rest = tuple(size for axis, size in enumerate(a.dims) if axis not in axes)
    merged = reshape(
        np.moveaxis(a, axes, list(range(len(axes)))), (dims.product(a.dims[i] for i in axes), *rest)
    )
    return pad_with(sort(merged, 0), [(0, 1)] + [(0, 0)] * len(rest), np.nan), merged.shape[0]


def _statistic(value: Array, largest: Array, axes: Axes, keepdims: bool) -> Array:
    result = np.where(np.isnan(largest), np.nan, value)
    added = result.ndim - largest.ndim
    return np.expand_dims(result, [added + axis for axis in axes]) if keepdims else result


@on_array(np.median)
def median(a: Array, axis: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Array:
    a, axes = with_axes(floating(a), axis, keepdims)
    ranked, count = _ranked(a, axes)
    low, high = ranked[(count - 1) // 2], ranked[count // 2]
    return _statistic(np.where(count % 2 == 1, low, (low + high) / 2), ranked[count - 1], axes, keepdims)


def _between(low: Array, high: Array, share: Array) -> Array:
    """`low + (high - low) * share` for a share in [0, 1), and its limit where that difference is infinite."""
    is_near = np.isfinite(high - low)
    # Each branch sees only values that it can take, so that the other's gradient is not NaN.
    gap = np.where(is_near, high, 0) - np.where(is_near, low, 0)
    share_if_far, high_if_far = np.where(is_near, 0, share), np.where(is_near | (share == 0), 0, high)
    return np.where(is_near, low + gap * share, low * (1 - share_if_far) + high_if_far * share_if_far)


@on_array(np.quantile)
def quantile(
    a: Array, q: Array, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    if method != "linear":
        raise untraceable(f"quantiles have no method {method!r} on traced arrays", "index `np.sort(x)`")
    q = as_operand(q)
    a, axes = with_axes(floating(a), axis, keepdims)
    check(np.greater_equal(q, 0) & np.less_equal(q, 1), "a quantile must lie between 0 and 1")
    ranked, count = _ranked(a, axes)
    position = convert(q, np.float64) * (count - 1)
    below = convert(np.floor(position), np.int64)
    low, high = ranked[below], ranked[np.minimum(below + 1, count - 1)]
    share = convert(position - below, a.dtype if is_weak(q) else np.result_type(a, q))
    share = reshape(share, share.dims + (1,) * (ranked.ndim - 1))
    return _statistic(_between(low, high, share), ranked[count - 1], axes, keepdims)


@on_array(np.percentile)
def percentile(a: Array, q: Array, axis: Any = None, **options: Any) -> Array:
    return quantile(a, q / 100 if is_weak(q) else np.divide(as_operand(q), 100), axis, **options)
