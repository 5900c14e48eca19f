"""Arithmetic, comparisons, casts and activations."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.promotion import is_weak
from fedtypes.learning import activations
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast


def _promote(x: Any, dtype: Any) -> Any:
    """Casts a tensor. Numbers take the dtype of what they meet, as in PyTorch."""
    return x if is_weak(x) or not hasattr(x, "dtype") else cast(x, dtype)


def _arithmetic(function: Rule) -> Rule:
    """PyTorch computes in the dtype of the result, where NumPy would widen `float32 * int64`."""

    def rule(*args: Any, dtype: Any, **kwargs: Any) -> Array:
        return function(*(_promote(x, dtype) for x in args), **kwargs)

    return rule


def _comparison(function: Rule) -> Rule:
    def rule(x: Array, other: Array) -> Array:
        floats = [
            a for a in (x, other) if not is_weak(a) and np.result_type(getattr(a, "dtype", a)).kind == "f"
        ]
        if not floats:
            return function(x, other)
        # A tensor without axes does not widen one that has some.
        dtype = max(floats, key=lambda a: (a.ndim > 0, a.dtype.itemsize)).dtype
        return function(_promote(x, dtype), _promote(other, dtype))

    return rule


def _scaled(x: Array, factor: Any) -> Array:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _divide(x: Array, other: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return x // other
    if rounding_mode == "trunc":
        return np.trunc(x / other) if x.dtype.kind == "f" else (x - np.fmod(x, other)) // other
    return x / other


def _power(x: Array, exponent: Array) -> Array:
    if isinstance(exponent, int | float) and exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return x**exponent


def _clamp(x: Array, low: Array = None, high: Array = None) -> Array:
    """At a bound the gradient goes to `x`, unlike that of `np.clip`."""
    x = x if low is None else np.where(x < low, low, x)
    return x if high is None else np.where(x > high, high, x)


def _extremum(function: Rule) -> Rule:
    """At a tie each operand gets half of the gradient."""
    return lambda x, y: (
        np.where(x == y, 0.5 * x + 0.5 * y, function(x, y)) if x.dtype.kind == "f" else function(x, y)
    )


def _hardtanh(x: Array, low: float, high: float) -> Array:
    return np.minimum(np.maximum(x, low), high)


def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x + 3, 0, 6) / 6


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return np.where(beta * x > threshold, x, activations.softplus(beta * x) / beta)


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    elu = activations.elu(_scaled(x, input_scale), alpha * input_scale)
    return _scaled(elu, scale / input_scale)


def _prelu(x: Array, weight: Array) -> Array:
    return np.where(x > 0, x, weight.reshape([-1, *[1] * (x.ndim - 2)]) * x)


def _glu(x: Array, dim: int) -> Array:
    value, gate = np.split(x, 2, dim)
    return value * ft.ops.sigmoid(gate)


def _where(condition: Array, x: Array, other: Array, *, dtype: Any) -> Array:
    return np.where(condition, cast(x, dtype), cast(other, dtype))


def _same(x: Array, *_: Any, **__: Any) -> Array:
    return x


_NUMPY_NAMES = (
    "abs ceil cos cosh exp exp2 expm1 floor fmod log log10 log1p log2 logaddexp reciprocal remainder sign "
    "sin sinh sqrt square tan tanh trunc bitwise_and bitwise_or bitwise_xor floor_divide "
    "acos acosh asin asinh atan atan2 atanh"
)
_ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{name: activations.get(name) for name in ("relu", "relu6", "selu", "sigmoid", "silu")},
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("div", "true_divide"), _divide),
    **dict.fromkeys(("maximum", "max.other"), _extremum(np.maximum)),
    **dict.fromkeys(("minimum", "min.other"), _extremum(np.minimum)),
    **dict.fromkeys(("__and__", "__iand__"), np.bitwise_and),
    **dict.fromkeys(("__or__", "__ior__"), np.bitwise_or),
    "__xor__": np.bitwise_xor,
    "add": lambda x, other, alpha=1: x + _scaled(other, alpha),
    "bitwise_not": np.invert,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "elu": _elu,
    "erf": ft.ops.erf,
    "gelu": lambda x, approximate="none": activations.gelu(x, approximate == "tanh"),
    "glu": _glu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardtanh": _hardtanh,
    "leaky_relu": activations.leaky_relu,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "log_sigmoid": lambda x: -activations.softplus(-x),
    "mish": lambda x: x * np.tanh(activations.softplus(x)),
    "mul": np.multiply,
    "neg": np.negative,
    "pow": _power,
    "prelu": _prelu,
    "round.default": np.rint,
    "rsqrt": ft.ops.rsqrt,
    "rsub": lambda x, other, alpha=1: other - _scaled(x, alpha),
    "softplus": _softplus,
    "sub": lambda x, other, alpha=1: x - _scaled(other, alpha),
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_PREDICATES = "isfinite isinf isnan isneginf isposinf logical_and logical_not logical_or logical_xor"
# The cast of the result is all that these do.
_COPIES = (
    "_to_copy alias clone contiguous detach lift_fresh lift_fresh_copy to type_as prims.convert_element_type"
)

RULES: dict[str, Rule] = {
    **{name: _arithmetic(function) for name, function in _ARITHMETIC.items()},
    **{name: _comparison(function) for name, function in _COMPARISONS.items()},
    **{name: getattr(np, name) for name in _PREDICATES.split()},
    **dict.fromkeys(_COPIES.split(), _same),
    **{f"where.{overload}": _where for overload in ("self", "Scalar", "ScalarOther", "ScalarSelf")},
    "_assert_async": lambda x, message="an assertion of the module failed": ft.ops.check(x != 0, message),
    "masked_fill": lambda x, mask, value, *, dtype: _where(mask, value, x, dtype=dtype),
}
