"""Activation functions, by the names that Keras gives them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import look_up
from fedtypes.core.tensor.array import Array

ActivationFunction = Callable[[Array], Array]


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow, and with the right slope at 0."""
    is_positive = x > 0
    return np.where(is_positive, x, 0) + np.log1p(np.exp(np.where(is_positive, -x, x)))


def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""
    is_positive = x > 0
    return np.where(is_positive, x, alpha * np.expm1(np.where(is_positive, 0, x)))


def leaky_relu(x: Array, negative_slope: float = 0.2) -> Array:
    """`x` above 0, and `negative_slope * x` elsewhere."""
    return np.where(x > 0, x, negative_slope * x)


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * ft.ops.sigmoid(x)


def gelu(x: Array, approximate: bool = False) -> Array:
    """`x` times the normal distribution function of `x`, or with `approximate` its usual tanh form."""
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + ft.ops.erf(x * math.sqrt(0.5)))


BY_NAME: dict[str, ActivationFunction] = {
    "elu": elu,
    "exponential": np.exp,
    "gelu": gelu,
    "leaky_relu": leaky_relu,
    "linear": lambda x: x,
    "log_softmax": ft.ops.log_softmax,
    "relu": ft.ops.relu,
    "relu6": lambda x: np.minimum(ft.ops.relu(x), 6),
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "sigmoid": ft.ops.sigmoid,
    "silu": silu,
    "softmax": ft.ops.softmax,
    "softplus": softplus,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "swish": silu,
    "tanh": np.tanh,
}


def get(activation: Any) -> ActivationFunction:
    """The function for a name. A function stands for itself, and None for the identity."""
    if callable(activation):
        function: ActivationFunction = activation
        return function
    return look_up(BY_NAME, "linear" if activation is None else activation, "activation")
