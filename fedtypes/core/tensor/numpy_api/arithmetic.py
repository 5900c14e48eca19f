"""Ufuncs, and the functions that work element by element."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.tensor.array import Array, Size, TracedArray, as_dim, as_size, implements
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.operands import apply, dims_of, operand, shape_error
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.elementwise import RSQRT, UFUNC_OPS, WHERE, loop_dtypes
from fedtypes.core.tensor.primitives.layout import surely_differ
from fedtypes.core.tensor.promotion import broadcast_operands, common_dtype, convert, is_weak
from fedtypes.core.tensor.refusals import untraceable
from fedtypes.core.types.classes import to_dtype

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_PREDICATES = (*_COMPARISONS, np.isnan, np.isinf, np.isfinite, np.signbit)

# Of sizes and ints, these give a size, which may serve in a shape.
_ON_SIZES: dict[np.ufunc, Callable[..., dims.Dim]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.floor_divide: dims.floordiv,
    np.remainder: lambda a, b: a - dims.floordiv(a, b) * b,
    np.minimum: dims.minimum,
    np.maximum: dims.maximum,
}


def _result(value: Array, *operands: Array) -> Array:
    """What weak operands alone give is weak too."""
    is_number = value.dtype.kind != "b" and all(map(is_weak, operands))
    return TracedArray(value.variable, weak=True) if is_number else value


def _call_ufunc(ufunc: np.ufunc, *operands: Array, dtype: Any = None) -> Array:
    if ufunc in _PREDICATES and dtype is not None and to_dtype(dtype).kind == "b":
        dtype = None  # It names the result's dtype, and the operands keep theirs.
    if dtype is None and all(isinstance(x, Size) or type(x) is int for x in operands):
        sizes = list(map(as_dim, operands))
        if ufunc in _ON_SIZES:
            return as_size(_ON_SIZES[ufunc](*sizes), next(x for x in operands if isinstance(x, Size)).origin)
        if ufunc in _COMPARISONS and sizes[0] == sizes[1]:
            return ufunc(0, 0)  # Known while tracing, so that `assert x.shape == y.shape` works.
    given = [as_operand(x) if dtype is None else convert(as_operand(x), dtype) for x in operands]
    if ufunc in (np.maximum, np.minimum) and not isinstance(given[0], TracedArray):
        given.reverse()  # The gradient of a tie goes to the second operand, and should to the constant.
    common = common_dtype(*given)
    if ufunc in _COMPARISONS and common.kind in "iu":
        given = [_comparable(x, common) for x in given]
    dtypes = loop_dtypes(ufunc, [common if is_weak(x) else to_dtype(operand(x).dtype) for x in given])
    return _result(apply(UFUNC_OPS[ufunc], *broadcast_operands(list(map(convert, given, dtypes)))), *given)


def _comparable(x: Array, dtype: np.dtype[Any]) -> Array:
    """A weak integer compares by its value, also with a dtype that cannot hold it."""
    if isinstance(x, TracedArray):
        return convert(x, np.int64) if x.weak and (dtype.kind == "u" or dtype.itemsize < 4) else x
    if type(x) is int and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
        return np.float32(np.inf if x > 0 else -np.inf)
    return x


for _ufunc in UFUNC_OPS:
    implements(_ufunc)(functools.partial(_call_ufunc, _ufunc))


@implements(np.power)
def power(x: Array, y: Array, *, dtype: Any = None) -> Array:
    x, y = (as_operand(z) if dtype is None else convert(as_operand(z), dtype) for z in (x, y))
    is_float = common_dtype(x, y).kind == "f"
    # The exponents that models and optimizers use have far cheaper kernels than a general power.
    if type(y) in (int, float) and x.dtype.kind in ("f" if is_float else "iu") and y in (0.5, 2, 3, 4):
        square = np.square(x)
        return np.sqrt(x) if y == 0.5 else square if y == 2 else square * (x if y == 3 else square)
    if type(y) in (int, float) and x.dtype.kind == "f" and y in (1, -0.5, -1, -2):
        if y == -0.5:
            return _result(apply(RSQRT, x), x)
        return x if y == 1 else np.reciprocal(x) if y == -1 else np.square(np.reciprocal(x))
    if not is_float and (isinstance(y, TracedArray) or np.any(np.less(y, 0))):
        check(np.greater_equal(y, 0), "integers cannot be raised to negative integer powers")
    return _call_ufunc(np.power, x, y)


implements(np.float_power)(lambda x, y: power(x, y, dtype=np.float64))
implements(np.divmod)(lambda x, y: (np.floor_divide(x, y), np.remainder(x, y)))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)


def _scaled(factor: float, x: Array) -> Array:
    return (x if is_weak(x) else convert(x, np.result_type(x.dtype, np.float16))) * factor


implements(np.deg2rad, np.radians)(functools.partial(_scaled, math.pi / 180))
implements(np.rad2deg, np.degrees)(functools.partial(_scaled, 180 / math.pi))


@implements(np.where)
def where(condition: Array, x: Array = None, y: Array = None) -> Array:
    if x is None or y is None:
        raise untraceable(
            "np.where of a condition alone gives a number of indices that is unknown while tracing",
            "write `np.where(condition, x, y)`",
        )
    x, y = as_operand(x), as_operand(y)
    dtype = common_dtype(x, y)
    operands = [convert(as_operand(condition), bool), convert(x, dtype), convert(y, dtype)]
    return _result(apply(WHERE, *broadcast_operands(operands)), x, y)


@implements(np.select)
def select(condlist: Sequence[Array], choicelist: Sequence[Array], default: Array = 0) -> Array:
    if len(condlist) != len(choicelist):
        raise shape_error(f"np.select has {len(condlist)} conditions and {len(choicelist)} choices")
    choices = [as_operand(x) for x in (*choicelist, default)]
    result = convert(choices[-1], common_dtype(*choices))
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(condition, convert(choice, result.dtype), result)
    return _result(result, *choices)


@implements(np.clip)
def clip(
    a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None
) -> Array:
    low, high = a_min if min is None else min, a_max if max is None else max
    if (dtype := common_dtype(as_operand(a))).kind in "iu" and not is_weak(a):
        # A bound that the dtype cannot hold never binds.
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
    a = a if low is None else _call_ufunc(np.maximum, a, low)
    return a if high is None else _call_ufunc(np.minimum, a, high)


@implements(np.astype)
def astype(x: Array, dtype: Any) -> Array:
    """NaN becomes the integer 0, and a float that is out of range the nearest integer."""
    return convert(x, dtype)


implements(np.copy)(lambda a: a)


@implements(np.round, np.around)
def round_(a: Array, decimals: int = 0) -> Array:
    if decimals >= 0 and a.dtype.kind != "f":
        return a
    if decimals == 0:
        return np.rint(a)
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return _result(convert(rounded, a.dtype), a)


@implements(np.nan_to_num)
def nan_to_num(
    x: Array, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    finite = [nan, largest if posinf is None else posinf, -largest if neginf is None else neginf]
    cases = [np.isnan(x), np.isposinf(x), np.isneginf(x)]
    return select(cases, finite, x)


@implements(np.isclose)
def isclose(a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False) -> Array:
    a, b = as_operand(a), as_operand(b)
    b = float(b) if type(b) is int else b if is_weak(b) else convert(b, common_dtype(b, 1.0))
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | np.equal(a, b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False) -> Array:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Array:
    """Unknown sizes that turn out to differ raise."""
    a, b = as_operand(a1), as_operand(a2)
    if len(dims_of(a)) != len(dims_of(b)) or any(map(surely_differ, dims_of(a), dims_of(b))):
        return np.False_
    same = np.equal(a, b)
    return np.all(same | (np.isnan(a) & np.isnan(b)) if equal_nan else same)


@implements(np.result_type)
def result_type(*operands: Any) -> np.dtype[Any]:
    return common_dtype(*(np.zeros((), x) if isinstance(x, type | np.dtype | str) else x for x in operands))
