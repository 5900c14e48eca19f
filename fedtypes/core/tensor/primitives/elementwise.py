"""Elementwise primitives. Each operand is a scalar, or has the shape of the result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dtype_error, same_dtype, shape_error
from fedtypes.core.tensor.primitives.layout import Mapped, batch_size, broadcast, reshape
from fedtypes.core.types.classes import STRING, to_dtype

Rule = Callable[..., Sequence[Array]]


def _shaped_like(operands: Sequence[Shaped], dtype: np.dtype[Any]) -> Shaped:
    arrays = [x for x in operands if x.shape or not x.ranked] or operands
    if any((x.shape, x.ranked) != (arrays[0].shape, arrays[0].ranked) for x in arrays):
        raise shape_error(f"the operands must have one shape: found {' and '.join(map(str, arrays))}")
    return arrays[0] if arrays[0].dtype == dtype else attrs.evolve(arrays[0], dtype=dtype)


def _batched_operands(mapped: Mapped, operands: Sequence[Array]) -> list[Array]:
    """The operands in the shape of the mapped result. Only a scalar that all rows share stays as it is."""
    size = batch_size(mapped, operands)
    row = max((x.dims[1:] if flag else x.dims for x, flag in zip(operands, mapped)), key=len)
    columns = (
        reshape(x, (size, *[1] * len(row))) if f and x.ndim == 1 else x for x, f in zip(operands, mapped)
    )
    return [broadcast(x, (size, *row)) if x.ndim else x for x in columns]


def _define(name: str, dtype_rule: Callable[..., Any], reference: Any, derivative: Rule | None) -> Op:
    def infer(*operands: Shaped, **params: Any) -> Shaped:
        return _shaped_like(operands, dtype_rule(*operands, **params))

    def gradient(g: Array, out: Array, *operands: Array, **params: Any) -> list[Array]:
        assert derivative is not None
        cotangents = zip(derivative(g, out, *operands), operands)
        return [c if c is None or x.dims == out.dims else np.sum(c) for c, x in cotangents]

    def batch(mapped: Mapped, *operands: Array, **params: Any) -> Array:
        return apply(op, *_batched_operands(mapped, operands), **params)

    op = Op(name, infer, reference, derivative and gradient, elementwise=True, batch=batch)
    return op


def loop_dtypes(ufunc: np.ufunc, dtypes: Sequence[np.dtype[Any]]) -> list[np.dtype[Any]]:
    """The dtypes in which NumPy computes `ufunc` for such operands, and last that of the result."""
    try:
        sized = [np.dtype("U1") if dtype == STRING else dtype for dtype in dtypes]
        return [to_dtype(dtype) for dtype in ufunc.resolve_dtypes((*sized, None))]
    except TypeError:
        names = ["str" if dtype == STRING else dtype for dtype in dtypes]
        raise dtype_error(f"np.{ufunc.__name__} does not take these dtypes", *names) from None


def _ufunc_op(ufunc: np.ufunc, derivative: Rule | None) -> Op:
    def dtype_rule(*operands: Shaped) -> np.dtype[Any]:
        *wanted, result = loop_dtypes(ufunc, [x.dtype for x in operands])
        if wanted != [x.dtype for x in operands]:
            raise dtype_error(f"the operands of {ufunc.__name__} must be promoted first", *operands)
        return result

    return _define(ufunc.__name__, dtype_rule, ufunc, derivative)


def _zero_gradient(g: Array, out: Array, *operands: Array) -> list[None]:
    return [None] * len(operands)


def _extreme_gradient(g: Array, out: Array, x: Array, y: Array) -> list[Array]:
    # A tie goes to the second operand, so that `np.maximum(x, 0)` is flat at 0, as a ReLU is.
    return [np.where(out == y, 0, g), np.where(out == y, g, 0)]


def _power_gradient(g: Array, out: Array, x: Array, y: Array) -> list[Array]:
    return [g * y * x ** np.where(y == 0, 1, y - 1), g * out * np.log(np.where(x == 0, 1, x))]


_DERIVATIVES: dict[np.ufunc, Rule] = {
    np.add: lambda g, out, x, y: [g, g],
    np.subtract: lambda g, out, x, y: [g, -g],
    np.multiply: lambda g, out, x, y: [g * y, g * x],
    np.divide: lambda g, out, x, y: [g / y, -g * out / y],
    np.remainder: lambda g, out, x, y: [g, -g * (x // y)],
    np.fmod: lambda g, out, x, y: [g, -g * np.trunc(x / y)],
    np.power: _power_gradient,
    np.maximum: _extreme_gradient,
    np.minimum: _extreme_gradient,
    np.fmax: _extreme_gradient,
    np.fmin: _extreme_gradient,
    np.arctan2: lambda g, out, x, y: [g * y / (x * x + y * y), -g * x / (x * x + y * y)],
    np.hypot: lambda g, out, x, y: [g * x / out, g * y / out],
    np.logaddexp: lambda g, out, x, y: [g * np.exp(x - out), g * np.exp(y - out)],
    np.copysign: lambda g, out, x, y: [g * np.sign(x) * np.sign(out), None],
    np.negative: lambda g, out, x: [-g],
    np.positive: lambda g, out, x: [g],
    np.absolute: lambda g, out, x: [g * np.sign(x)],
    np.fabs: lambda g, out, x: [g * np.sign(x)],
    np.square: lambda g, out, x: [g * (x + x)],
    np.sqrt: lambda g, out, x: [g / (out + out)],
    np.cbrt: lambda g, out, x: [g / (3 * out * out)],
    np.reciprocal: lambda g, out, x: [-g * out * out],
    np.exp: lambda g, out, x: [g * out],
    np.exp2: lambda g, out, x: [g * out * math.log(2)],
    np.expm1: lambda g, out, x: [g * (out + 1)],
    np.log: lambda g, out, x: [g / x],
    np.log2: lambda g, out, x: [g / (x * math.log(2))],
    np.log10: lambda g, out, x: [g / (x * math.log(10))],
    np.log1p: lambda g, out, x: [g / (1 + x)],
    np.sin: lambda g, out, x: [g * np.cos(x)],
    np.cos: lambda g, out, x: [-g * np.sin(x)],
    np.tan: lambda g, out, x: [g * (1 + out * out)],
    np.arcsin: lambda g, out, x: [g / np.sqrt(1 - x * x)],
    np.arccos: lambda g, out, x: [-g / np.sqrt(1 - x * x)],
    np.arctan: lambda g, out, x: [g / (1 + x * x)],
    np.sinh: lambda g, out, x: [g * np.cosh(x)],
    np.cosh: lambda g, out, x: [g * np.sinh(x)],
    np.tanh: lambda g, out, x: [g * (1 - out * out)],
    np.arcsinh: lambda g, out, x: [g / np.sqrt(x * x + 1)],
    np.arccosh: lambda g, out, x: [g / np.sqrt(x * x - 1)],
    np.arctanh: lambda g, out, x: [g / (1 - x * x)],
    **dict.fromkeys([np.sign, np.floor, np.ceil, np.trunc, np.rint, np.floor_divide], _zero_gradient),
}
_DISCRETE: list[np.ufunc] = [
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift),
    *(np.isnan, np.isinf, np.isfinite, np.signbit),
]
UFUNC_OPS = {ufunc: _ufunc_op(ufunc, _DERIVATIVES.get(ufunc)) for ufunc in [*_DERIVATIVES, *_DISCRETE]}


def _cast(x: np.ndarray, *, dtype: np.dtype[Any]) -> np.ndarray:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    # NumPy leaves this to the processor. Here NaN becomes 0, and what is out of range the nearest integer.
    info, wide = np.iinfo(dtype), x.astype(np.float64)
    inside = np.where((wide > info.min) & (wide < info.max), wide, 0).astype(dtype)
    return np.where(wide >= info.max, dtype.type(info.max), np.where(wide <= info.min, info.min, inside))


CAST = _define("cast", lambda x, *, dtype: to_dtype(dtype), _cast, lambda g, out, x: [g.astype(x.dtype)])


def cast(x: Array, dtype: Any) -> Array:
    dtype = to_dtype(dtype)
    return x if to_dtype(x.dtype) == dtype else apply(CAST, x, dtype=dtype)


def _where_dtype(condition: Shaped, x: Shaped, y: Shaped) -> np.dtype[Any]:
    if condition.dtype != bool:
        raise dtype_error("a condition must be boolean", condition)
    return same_dtype("where", [x, y])


WHERE = _define(
    "where", _where_dtype, np.where, lambda g, out, c, x, y: [None, np.where(c, g, 0), np.where(c, 0, g)]
)


def _float_dtype(x: Shaped) -> np.dtype[Any]:
    if x.dtype.kind != "f":
        raise dtype_error("expected floats", x)
    return x.dtype


def _sigmoid(x: np.ndarray) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _erf(x: np.ndarray) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


ERF = _define("erf", _float_dtype, _erf, lambda g, out, x: [g * (2 / math.sqrt(math.pi) * np.exp(-(x * x)))])
RSQRT = _define("rsqrt", _float_dtype, lambda x: 1 / np.sqrt(x), lambda g, out, x: [g * (-0.5 * out / x)])
SIGMOID = _define("sigmoid", _float_dtype, _sigmoid, lambda g, out, x: [g * out * (1 - out)])
STOP_GRADIENT = _define("stop_gradient", lambda x: x.dtype, lambda x: x, _zero_gradient)

THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
THREEFRY_PARITY = 0x1BD11BDA


def _threefry_dtype(key: Shaped, counter: Shaped) -> np.dtype[Any]:
    if key.dtype != np.uint64 or counter.dtype != np.uint64:
        raise dtype_error("a key and a counter must be uint64", key, counter)
    return key.dtype


def _threefry(key: np.ndarray, counter: np.ndarray) -> Array:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011). The first word is the low half."""
    keys = [key.astype(np.uint32), (key >> 32).astype(np.uint32)]
    keys.append(keys[0] ^ keys[1] ^ THREEFRY_PARITY)
    a, b = counter.astype(np.uint32) + keys[0], (counter >> 32).astype(np.uint32) + keys[1]
    for group in range(1, 6):
        for bits in THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a.astype(np.uint64) | (b.astype(np.uint64) << 32)


THREEFRY = _define("threefry", _threefry_dtype, _threefry, None)
