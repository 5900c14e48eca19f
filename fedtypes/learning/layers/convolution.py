"""Convolutions of images, `[batch, rows, columns, channels]`, and of sequences, `[batch, steps, channels]`.

With `data_format="channels_first"` the channels follow the batch axis. The kernels stay as they are.
"""

from typing import Any

import attrs

from fedtypes.core.checks import integer_in
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.convolution import convolve
from fedtypes.learning import activations
from fedtypes.learning.layers import base, spatial
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class


@layer_class
class _Convolution(Layer):
    """Its subclasses add `kernel_size`, `strides`, `padding` and `dilation_rate`."""

    activation: Any = attrs.field(default=None, validator=base.is_activation, kw_only=True)
    use_bias: bool = attrs.field(default=True, kw_only=True)
    bias_initializer: Any = attrs.field(default="zeros", validator=base.is_initializer, kw_only=True)
    data_format: str = attrs.field(default=None, converter=spatial.to_data_format, kw_only=True)

    def _channels(self, input_type: Any, rank: int) -> int:
        return base.input_size(self, input_type, spatial.channel_axis(self.data_format), rank + 2)

    def _bias(self, filters: int) -> tuple[Any, tuple[int]] | None:
        return (self.bias_initializer, (filters,)) if self.use_bias else None

    def _convolve(self: Any, weights: Weights, x: Array, kernel: Array, groups: int) -> Array:
        x, rank = spatial.to_channels_last(x.astype(kernel.dtype), self.data_format), len(self.kernel_size)
        y = convolve(rank, x, kernel, self.strides, self.padding, self.dilation_rate, groups)
        y = spatial.from_channels_last(y + weights["bias"] if self.use_bias else y, self.data_format)
        return activations.get(self.activation)(y)


@layer_class
class _GroupedConvolution(_Convolution):
    filters: int = attrs.field(validator=integer_in(1))
    kernel_size: tuple[int, ...]
    kernel_initializer: Any = attrs.field(
        default="glorot_uniform", validator=base.is_initializer, kw_only=True
    )
    groups: int = attrs.field(default=1, validator=integer_in(1), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.filters % self.groups:
            raise FedtypesValueError(f"{self.filters} filters do not split into {self.groups} groups")

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        channels = self._channels(input_type, len(self.kernel_size))
        if channels % self.groups:
            raise FedtypesTypeError(f"{channels} channels do not split into {self.groups} groups", Code.SHAPE)
        kernel = (self.kernel_initializer, (*self.kernel_size, channels // self.groups, self.filters))
        return base.make_weights(key, input_type, kernel=kernel, bias=self._bias(self.filters))

    def call(self, weights: Weights, x: Array) -> Array:
        return self._convolve(weights, x, weights["kernel"], self.groups)


@layer_class
class Conv1D(_GroupedConvolution):
    """Correlates sequences with a kernel of `[steps, channels / groups, filters]`, adds a bias and activates.

    With `padding="causal"` no output depends on a later step. A mask lasts if the steps stay as they are.
    """

    kernel_size: tuple[int, ...] = attrs.field(converter=spatial.to_single)
    strides: tuple[int, ...] = attrs.field(default=1, converter=spatial.to_single)
    padding: str = attrs.field(default="valid", converter=spatial.to_sequence_padding)
    dilation_rate: tuple[int, ...] = attrs.field(default=1, converter=spatial.to_single, kw_only=True)

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        keeps_steps = self.strides == (1,) and (self.padding != "valid" or self.kernel_size == (1,))
        return super().apply(
            weights, x, mask=mask if keeps_steps and self.data_format == "channels_last" else None
        )


@layer_class
class Conv2D(_GroupedConvolution):
    """Correlates images with a kernel of `[rows, columns, channels / groups, filters]`, as `Conv1D` does."""

    kernel_size: tuple[int, ...] = attrs.field(converter=spatial.to_pair)
    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=spatial.to_pair)
    padding: str = attrs.field(default="valid", converter=spatial.to_padding)
    dilation_rate: tuple[int, ...] = attrs.field(default=(1, 1), converter=spatial.to_pair, kw_only=True)


@layer_class
class DepthwiseConv2D(_Convolution):
    """Correlates each channel alone, with a kernel of `[rows, columns, channels, depth_multiplier]`."""

    kernel_size: tuple[int, ...] = attrs.field(converter=spatial.to_pair)
    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=spatial.to_pair)
    padding: str = attrs.field(default="valid", converter=spatial.to_padding)
    depth_multiplier: int = attrs.field(default=1, validator=integer_in(1))
    dilation_rate: tuple[int, ...] = attrs.field(default=(1, 1), converter=spatial.to_pair, kw_only=True)
    depthwise_initializer: Any = attrs.field(
        default="glorot_uniform", validator=base.is_initializer, kw_only=True
    )

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        channels = self._channels(input_type, 2)
        kernel = (self.depthwise_initializer, (*self.kernel_size, channels, self.depth_multiplier))
        return base.make_weights(
            key, input_type, kernel=kernel, bias=self._bias(channels * self.depth_multiplier)
        )

    def call(self, weights: Weights, x: Array) -> Array:
        rows, columns, channels, multiplier = weights["kernel"].shape
        return self._convolve(
            weights, x, weights["kernel"].reshape(rows, columns, 1, channels * multiplier), channels
        )
