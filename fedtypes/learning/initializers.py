"""Initializers, by the names that Keras gives them. Each is a function of a key, a shape and a dtype."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import look_up
from fedtypes.core.tensor.array import Array

Initializer = Callable[[Array, tuple[int, ...], Any], Array]

_TRUNCATION = 2.0  # In standard deviations.
_UNIT_NORMAL = statistics.NormalDist()
_TRUNCATED_STDDEV = math.sqrt(
    1 - 2 * _TRUNCATION * _UNIT_NORMAL.pdf(_TRUNCATION) / (2 * _UNIT_NORMAL.cdf(_TRUNCATION) - 1)
)


def _truncated_normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    values = np.array(ft.ops.random.normal(key, shape, dtype))
    while (outside := np.abs(values) > _TRUNCATION).any():
        key = ft.ops.random.fold_in(key, 0)
        values[outside] = ft.ops.random.normal(key, (int(outside.sum()),), dtype)
    return values


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many inputs reach one output of a kernel, and the reverse."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    window = math.prod(shape[:-2])
    return window * shape[-2], window * shape[-1]


def _scaled(variance: Callable[[int, int], float], *, normal: bool) -> Initializer:
    def initialize(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        stddev = math.sqrt(variance(*(max(fan, 1) for fan in _fans(shape))))
        if normal:
            return _truncated_normal(key, shape, dtype) * (stddev / _TRUNCATED_STDDEV)
        return ft.ops.random.uniform(key, shape, dtype, -math.sqrt(3) * stddev, math.sqrt(3) * stddev)

    return initialize


def _orthogonal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(ft.ops.random.normal(key, (max(rows, columns), min(rows, columns)), np.float64))
    q = q * np.sign(np.diagonal(r))  # This makes the draw uniform, whatever signs LAPACK chose.
    return (q if rows >= columns else q.T).reshape(shape).astype(dtype)


def _uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return ft.ops.random.uniform(key, shape, dtype, -0.05, 0.05)


_VARIANCES: dict[str, Callable[[int, int], float]] = {
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, fan_out: 2 / fan_in,
    "lecun": lambda fan_in, fan_out: 1 / fan_in,
}

BY_NAME: dict[str, Initializer] = {
    "zeros": lambda key, shape, dtype: np.zeros(shape, dtype),
    "ones": lambda key, shape, dtype: np.ones(shape, dtype),
    "orthogonal": _orthogonal,
    "uniform": _uniform,
    "random_uniform": _uniform,
    "random_normal": lambda key, shape, dtype: 0.05 * ft.ops.random.normal(key, shape, dtype),
    "truncated_normal": lambda key, shape, dtype: 0.05 * _truncated_normal(key, shape, dtype),
    **{f"{name}_normal": _scaled(variance, normal=True) for name, variance in _VARIANCES.items()},
    **{f"{name}_uniform": _scaled(variance, normal=False) for name, variance in _VARIANCES.items()},
}


def get(initializer: Any) -> Initializer:
    """The function for a name. A function stands for itself."""
    if callable(initializer):
        function: Initializer = initializer
        return function
    return look_up(BY_NAME, initializer, "initializer")
