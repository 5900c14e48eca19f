"""Convolution and pooling of images, which are `[batch, rows, columns, channels]`."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import integer_in, look_up
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.learning.layers import base
from fedtypes.learning.layers.base import Layer, Weights


def _to_pair(value: Any) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in pair):
        raise FedtypesValueError(
            f"a size or stride must be a positive integer or a pair of them, found {value!r}"
        )
    return int(pair[0]), int(pair[1])


def _to_padding(padding: Any) -> str:
    return look_up({"valid": "valid", "same": "same"}, str(padding).lower(), "padding")


@attrs.frozen
class Conv2D(Layer):
    """Correlates images with a kernel of `[rows, columns, channels, filters]`, adds a bias and activates."""

    filters: int = attrs.field(validator=integer_in(1))
    kernel_size: tuple[int, int] = attrs.field(converter=_to_pair)
    strides: tuple[int, int] = attrs.field(default=(1, 1), converter=_to_pair)
    padding: str = attrs.field(default="valid", converter=_to_padding)
    activation: Any = attrs.field(default=None, validator=base.is_activation, kw_only=True)
    use_bias: bool = attrs.field(default=True, kw_only=True)
    kernel_initializer: Any = attrs.field(
        default="glorot_uniform", validator=base.is_initializer, kw_only=True
    )
    bias_initializer: Any = attrs.field(default="zeros", validator=base.is_initializer, kw_only=True)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        shape = (*self.kernel_size, base.input_size(self, input_type, rank=4), self.filters)
        bias = (self.bias_initializer, (self.filters,)) if self.use_bias else None
        return base.make_weights(key, input_type, kernel=(self.kernel_initializer, shape), bias=bias)

    def call(self, weights: Weights, x: Array) -> Array:
        kernel = weights["kernel"]
        return base.finish(
            self, weights, ft.ops.conv2d(x.astype(kernel.dtype), kernel, self.strides, self.padding)
        )


@attrs.frozen
class _Pooling(Layer):
    pool_size: tuple[int, int] = attrs.field(default=(2, 2), converter=_to_pair)
    strides: tuple[int, int] | None = attrs.field(default=None, converter=attrs.converters.optional(_to_pair))
    padding: str = attrs.field(default="valid", converter=_to_padding)


@attrs.frozen
class MaxPool2D(_Pooling):
    """The largest value in each window. `strides` defaults to `pool_size`."""

    def call(self, weights: Weights, x: Array) -> Array:
        return ft.ops.max_pool2d(x, self.pool_size, self.strides, self.padding)


@attrs.frozen
class AveragePooling2D(_Pooling):
    """The mean of each window, over its cells inside the image. `strides` defaults to `pool_size`."""

    def call(self, weights: Weights, x: Array) -> Array:
        return ft.ops.avg_pool2d(x, self.pool_size, self.strides, self.padding)


@attrs.frozen
class GlobalAveragePooling2D(Layer):
    """The mean of each channel over the whole image."""

    keepdims: bool = attrs.field(default=False, kw_only=True)

    def call(self, weights: Weights, x: Array) -> Array:
        if x.ndim != 4:
            raise shape_error("images must be [batch, rows, columns, channels]", dims_of(x))
        return np.mean(x, axis=(1, 2), keepdims=self.keepdims)
