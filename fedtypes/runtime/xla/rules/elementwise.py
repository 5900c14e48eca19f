"""Elementwise ops. Most are JAX's functions of the same name, and the rest are mended to match NumPy's."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedtypes.core.graph.nodes import Node
from fedtypes.core.tensor.primitives.elementwise import THREEFRY_PARITY, THREEFRY_ROTATIONS, UFUNC_OPS
from fedtypes.runtime.xla.frame import Frame, Rule
from fedtypes.runtime.xla.sizes import masked

Function = Callable[..., Any]


def _is_float(x: Any) -> bool:
    return bool(x.dtype.kind == "f")


def _division(function: Function) -> Function:
    """An integer that is divided by zero gives zero."""
    return lambda x, y: function(x, y) if _is_float(x) else jnp.where(y == 0, 0, function(x, y))


def _floor_divide(x: Any, y: Any) -> Any:
    if not _is_float(x):
        return jnp.floor_divide(x, y)
    rest = lax.rem(*jnp.broadcast_arrays(x, y))
    quotient = (x - rest) / y - ((rest != 0) & ((y < 0) != (rest < 0))).astype(x.dtype)
    whole = jnp.floor(quotient)
    whole = jnp.where(quotient == 0, jnp.copysign(0, x / y), whole + (quotient - whole > 0.5))
    return jnp.where(y == 0, x / y, whole)


def _reciprocal(x: Any) -> Any:
    if _is_float(x):
        return 1 / x
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros((), x.dtype))
    return jnp.where(x == 0, of_zero, lax.div(jnp.ones_like(x), x))


def _comparison(function: Function) -> Function:
    """NumPy compares int64 with uint64 by value, where JAX would round both to floats."""

    def compare(x: Any, y: Any) -> Any:
        if x.dtype == y.dtype:
            return function(x, y)
        by_sign = function(-(x < 0).astype(np.int8), -(y < 0).astype(np.int8))
        return jnp.where((x < 0) | (y < 0), by_sign, function(x.astype(np.uint64), y.astype(np.uint64)))

    return compare


def _cbrt(x: Any) -> Any:
    """XLA's is a power, which loses digits on large numbers. One step of Newton's method restores them."""
    root = lax.cbrt(x)
    return jnp.where(jnp.isfinite(root) & (root != 0), root - (root - x / (root * root)) / 3, root)


def _sigmoid(x: Any) -> Any:
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


def _threefry(key: Any, counter: Any) -> Any:
    """JAX's own is a loop on CPUs. Written out, it fuses with the ops around it."""
    keys = [key.astype(np.uint32), (key >> 32).astype(np.uint32)]
    keys.append(keys[0] ^ keys[1] ^ np.uint32(THREEFRY_PARITY))
    a, b = counter.astype(np.uint32) + keys[0], (counter >> 32).astype(np.uint32) + keys[1]
    for group in range(1, 6):
        for bits in map(np.uint32, THREEFRY_ROTATIONS[(group - 1) % 2]):
            a = lax.add(a, b)
            rotated = lax.bitwise_or(lax.shift_left(b, bits), lax.shift_right_logical(b, 32 - bits))
            b = lax.bitwise_xor(rotated, a)
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a.astype(np.uint64) | (b.astype(np.uint64) << 32)


def _power(frame: Frame, node: Node, x: Any, y: Any) -> Any:
    if _is_float(x):
        return lax.pow(*jnp.broadcast_arrays(x, y))
    x, y = jnp.broadcast_arrays(x, y)
    frame.require(jnp.all(masked(y >= 0, frame.extent(node.outputs[0]), None, True)))

    def square(bit: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        result, base, exponent = state
        return jnp.where(exponent & 1 == 1, result * base, result), base * base, exponent >> 1

    return lax.fori_loop(0, 8 * x.dtype.itemsize, square, (jnp.ones_like(x), x, y))[0]


def _cast(x: Any, *, dtype: Any) -> Any:
    """XLA too takes NaN to 0, and a float that is out of range to the nearest integer."""
    return lax.convert_element_type(x, dtype)


def _rule(function: Function) -> Rule:
    return lambda frame, node, *operands, **params: function(*operands, **params)


_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_FUNCTIONS: dict[str, Function] = {
    **{op.name: getattr(jnp, op.name) for op in UFUNC_OPS.values()},
    **{name: _comparison(getattr(jnp, name)) for name in _COMPARISONS},
    "cast": _cast,
    "cbrt": _cbrt,
    "erf": lax.erf,
    "floor_divide": _division(_floor_divide),
    "fmod": _division(jnp.fmod),
    "identity": lambda x: x,
    "reciprocal": _reciprocal,
    "remainder": _division(jnp.remainder),
    "rint": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "rsqrt": lax.rsqrt,
    "sigmoid": _sigmoid,
    "stop_gradient": lambda x: x,
    "threefry": _threefry,
    "where": jnp.where,
}
RULES: dict[str, Rule] = {name: _rule(function) for name, function in _FUNCTIONS.items()} | {"power": _power}
