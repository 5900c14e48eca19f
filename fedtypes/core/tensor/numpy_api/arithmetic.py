"""Ufuncs, and the functions that work element by element."""

import functools
from typing import Any

import numpy as np

from fedtypes.core.tensor.array import Array, TracedArray, implements
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.operands import apply, operand
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.elementwise import UFUNC_OPS, WHERE, loop_dtypes
from fedtypes.core.tensor.promotion import broadcast_operands, common_dtype, convert, is_weak
from fedtypes.core.types.classes import to_dtype

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def _result(value: Array, *operands: Array) -> Array:
    is_number = value.dtype.kind != "b" and all(map(is_weak, operands))
    return TracedArray(value.variable, weak=True) if is_number else value


def _call_ufunc(ufunc: np.ufunc, *operands: Array, dtype: Any = None) -> Array:
    given = [as_operand(x) if dtype is None else convert(as_operand(x), dtype) for x in operands]
    common = common_dtype(*given)
    if ufunc in _COMPARISONS and common.kind in "iu" and any(_may_not_fit(x, common) for x in given):
        common = np.dtype(np.int64)
    dtypes = loop_dtypes(ufunc, [common if is_weak(x) else to_dtype(operand(x).dtype) for x in given])
    return _result(apply(UFUNC_OPS[ufunc], *broadcast_operands(list(map(convert, given, dtypes)))), *given)


def _may_not_fit(x: Array, dtype: np.dtype[Any]) -> bool:
    if isinstance(x, TracedArray):
        return x.weak and dtype.itemsize < 4
    return type(x) is int and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


for _ufunc in UFUNC_OPS:
    implements(_ufunc)(functools.partial(_call_ufunc, _ufunc))


@implements(np.power)
def power(x: Array, y: Array) -> Array:
    is_float = common_dtype(as_operand(x), as_operand(y)).kind == "f"
    if isinstance(x, TracedArray) and x.dtype.kind != "b" and type(y) is int and 2 <= y <= 4:
        square = np.square(x)
        return square if y == 2 else square * (x if y == 3 else square)
    if not is_float and (isinstance(y, TracedArray) or np.any(np.less(y, 0))):
        check(np.greater_equal(y, 0), "integers cannot be raised to negative integer powers")
    return _call_ufunc(np.power, x, y)


@implements(np.where)
def where(condition: Array, x: Array, y: Array) -> Array:
    x, y = as_operand(x), as_operand(y)
    dtype = common_dtype(x, y)
    operands = [convert(as_operand(condition), bool), convert(x, dtype), convert(y, dtype)]
    return _result(apply(WHERE, *broadcast_operands(operands)), x, y)


@implements(np.clip)
def clip(
    a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None
) -> Array:
    low, high = a_min if min is None else min, a_max if max is None else max
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.astype)
def astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    return convert(x, to_dtype(dtype))


@implements(np.copy)
def copy(a: Array) -> Array:
    return a


@implements(np.round, np.around)
def round_(a: Array, decimals: int = 0) -> Array:
    if a.dtype.kind != "f" and decimals >= 0:
        return a
    return np.rint(a) if decimals == 0 else (np.rint(a * 10.0**decimals) / 10.0**decimals).astype(a.dtype)


@implements(np.nan_to_num)
def nan_to_num(
    x: Array, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    if x.dtype.kind != "f":
        return x
    largest = np.finfo(x.dtype).max
    finite = np.where(x == np.inf, largest if posinf is None else posinf, x)
    finite = np.where(x == -np.inf, -largest if neginf is None else neginf, finite)
    return np.where(np.isnan(x), nan, finite)


@implements(np.isclose)
def isclose(a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8) -> Array:
    return ((np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | (a == b)


@implements(np.result_type)
def result_type(*operands: Any) -> np.dtype[Any]:
    return common_dtype(*(np.zeros((), x) if isinstance(x, type | np.dtype) else x for x in operands))
