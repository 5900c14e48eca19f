"""Layers that take the largest value or the mean of each channel, over windows or over a whole example."""

from collections.abc import Callable

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.learning.layers import spatial
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class
from fedtypes.learning.layers.normalization import masked_mean


@layer_class
class _Pooling(Layer):
    pool_size: tuple[int, ...] = attrs.field(default=(2, 2), converter=spatial.to_pair)
    strides: tuple[int, ...] | None = attrs.field(
        default=None, converter=attrs.converters.optional(spatial.to_pair)
    )
    padding: str = attrs.field(default="valid", converter=spatial.to_padding)
    data_format: str = attrs.field(default=None, converter=spatial.to_data_format, kw_only=True)

    def _pool(self, function: Callable[..., Array], x: Array) -> Array:
        pooled = function(
            spatial.to_channels_last(x, self.data_format), self.pool_size, self.strides, self.padding
        )
        return spatial.from_channels_last(pooled, self.data_format)


@layer_class
class MaxPool2D(_Pooling):
    """The largest value in each window. `strides` defaults to `pool_size`."""

    def call(self, weights: Weights, x: Array) -> Array:
        return self._pool(ft.ops.max_pool2d, x)


@layer_class
class AveragePooling2D(_Pooling):
    """The mean of each window, over its cells inside the image. `strides` defaults to `pool_size`."""

    def call(self, weights: Weights, x: Array) -> Array:
        return self._pool(ft.ops.avg_pool2d, x)


# Keras knows each under two names.
MaxPooling2D = MaxPool2D
AvgPool2D = AveragePooling2D


@layer_class
class _GlobalPooling(Layer):
    keepdims: bool = attrs.field(default=False, kw_only=True)
    data_format: str = attrs.field(default=None, converter=spatial.to_data_format, kw_only=True)


@layer_class
class GlobalAveragePooling1D(_GlobalPooling):
    """The mean of each channel over the steps that are not masked."""

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        if x.ndim != 3:
            raise shape_error("sequences must be [batch, steps, channels]", dims_of(x))
        mean = masked_mean(spatial.to_channels_last(x, self.data_format), (1,), mask)
        return LayerOutput(
            spatial.from_channels_last(mean, self.data_format) if self.keepdims else mean[:, 0]
        )


@layer_class
class GlobalAveragePooling2D(_GlobalPooling):
    """The mean of each channel over the whole image."""

    def call(self, weights: Weights, x: Array) -> Array:
        if x.ndim != 4:
            raise shape_error("images must be [batch, rows, columns, channels]", dims_of(x))
        axes = (2, 3) if self.data_format == "channels_first" else (1, 2)
        return np.mean(x, axis=axes, keepdims=self.keepdims)
