"""Keras's layers that are not converted to a class of fedtypes, as plain functions."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.convolution import convolve, convolve_transposed
from fedtypes.learning import activations
from fedtypes.learning.layers.base import as_floats

Function = Callable[..., Array]


def _relu(x: Array, max_value: float | None, negative_slope: float) -> Array:
    x = activations.leaky_relu(x, negative_slope) if negative_slope else ft.ops.relu(x)
    return x if max_value is None else np.minimum(x, max_value)


def _hard_sigmoid(x: Array) -> Array:
    return _relu(x + 3, 6, 0) / 6


def _rescale(x: Array, scale: Any, offset: Any) -> Array:
    x = as_floats(x)
    return x * ft.ops.asarray(scale, x.dtype) + ft.ops.asarray(offset, x.dtype)


def _normalize(x: Array, mean: np.ndarray, variance: np.ndarray) -> Array:
    return (as_floats(x) - mean) / np.maximum(np.sqrt(variance), 1e-7)


def _finish(y: Array, bias: Array, activation: Function) -> Array:
    return activation(y if bias is None else y + bias)


def _transposed(
    x: Array,
    kernel: Array,
    strides: Any,
    padding: str,
    dilation_rate: Any,
    activation: Function,
    bias: Array = None,
    **_: Any,
) -> Array:
    y = convolve_transposed(
        kernel.ndim - 2, x.astype(kernel.dtype), kernel, strides, padding, None, dilation_rate, 1
    )
    return _finish(y, bias, activation)


def _depthwise(
    x: Array,
    kernel: Array,
    strides: Any,
    padding: str,
    dilation_rate: Any,
    activation: Function,
    bias: Array = None,
    **_: Any,
) -> Array:
    *window, channels, multiplier = kernel.shape
    grouped = kernel.reshape(*window, 1, channels * multiplier)
    y = convolve(len(window), x.astype(kernel.dtype), grouped, strides, padding, dilation_rate, channels)
    return _finish(y, bias, activation)


def _separable(
    x: Array,
    depthwise_kernel: Array,
    pointwise_kernel: Array,
    activation: Function,
    bias: Array = None,
    **settings: Any,
) -> Array:
    spread = _depthwise(x, depthwise_kernel, activation=lambda y: y, **settings)
    return _finish(spread @ pointwise_kernel.reshape(pointwise_kernel.shape[-2:]), bias, activation)


def _pool_steps(
    pool: Function, x: Array, pool_size: Sequence[int], strides: Sequence[int], padding: str
) -> Array:
    return pool(x[:, None], (1, *pool_size), (1, *strides), padding)[:, 0]


def _global_max(x: Array, keepdims: bool) -> Array:
    return np.max(x, tuple(range(1, x.ndim - 1)), keepdims=keepdims)


def _pad(x: Array, padding: Any) -> Array:
    return np.pad(x, [(0, 0), *np.reshape(padding, (-1, 2)).tolist(), (0, 0)])


def _upsample(x: Array, size: Any) -> Array:
    for axis, count in enumerate(np.ravel(size).tolist(), 1):
        x = np.repeat(x, count, axis)
    return x


def _both_ranks(name: str, known: tuple[str, ...], function: Function) -> dict[str, Any]:
    return {name.format(rank): (known, function) for rank in ("1D", "2D")}


# The first three follow from the weights.
_CONVOLUTION = ("filters", "kernel_size", "use_bias", "strides", "padding", "dilation_rate", "activation")
_POOLING = ("pool_size", "strides", "padding")

# The settings that each takes, and its function.
LAYERS: dict[str, tuple[tuple[str, ...], Function]] = {
    "AveragePooling1D": (_POOLING, functools.partial(_pool_steps, ft.ops.avg_pool2d)),
    "DepthwiseConv1D": ((*_CONVOLUTION, "depth_multiplier"), _depthwise),
    "ELU": (("alpha",), activations.elu),
    "Identity": ((), lambda x: x),
    "LeakyReLU": (("negative_slope",), activations.leaky_relu),
    "MaxPooling1D": (_POOLING, functools.partial(_pool_steps, ft.ops.max_pool2d)),
    "Normalization": (("axis", "mean", "variance"), _normalize),
    "Permute": (("dims",), lambda x, dims: np.transpose(x, (0, *dims))),
    "ReLU": (("max_value", "negative_slope"), _relu),
    "Rescaling": (("scale", "offset"), _rescale),
    **_both_ranks("Conv{}Transpose", _CONVOLUTION, _transposed),
    **_both_ranks("GlobalMaxPooling{}", ("keepdims",), _global_max),
    **_both_ranks("SeparableConv{}", (*_CONVOLUTION, "depth_multiplier"), _separable),
    **_both_ranks("UpSampling{}", ("size",), _upsample),
    **_both_ranks("ZeroPadding{}", ("padding",), _pad),
}

# Likewise for those that take a list of inputs.
MERGES: dict[str, tuple[tuple[str, ...], Function]] = {
    "Add": ((), functools.partial(functools.reduce, operator.add)),
    "Average": ((), lambda arrays: functools.reduce(operator.add, arrays) / len(arrays)),
    "Concatenate": (("axis",), np.concatenate),
    "Multiply": ((), functools.partial(functools.reduce, operator.mul)),
    "Subtract": ((), functools.partial(functools.reduce, operator.sub)),
}

# What `+`, `-`, `*` and `/` make of Keras's tensors.
OPERATORS: dict[str, Function] = {
    "Add": operator.add,
    "Multiply": operator.mul,
    "Subtract": operator.sub,
    "TrueDivide": operator.truediv,
}

ACTIVATIONS: dict[str, Function] = {
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda x: x * _hard_sigmoid(x),
}
