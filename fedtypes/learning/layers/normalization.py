"""Layers that standardize their input, and then scale it by `gamma` and shift it by `beta`."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_integer
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import to_axes, to_axis
from fedtypes.learning import labels, validation
from fedtypes.learning.layers import base
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, as_floats, layer_class


def masked_mean(x: Array, axes: tuple[int, ...], mask: Array = None) -> Array:
    """The mean over `axes`, which stay as axes of size 1, of what `mask` keeps. That of nothing is 0."""
    if mask is None:
        return np.mean(x, axes, keepdims=True)
    is_kept = labels.expand_mask(mask, x)
    count = np.sum(is_kept.astype(x.dtype), axes, keepdims=True)
    return np.sum(np.where(is_kept, x, 0), axes, keepdims=True) / np.maximum(count, 1)


def moments(x: Array, axes: tuple[int, ...], mask: Array = None) -> tuple[Array, Array]:
    """The `masked_mean` and the biased variance around it."""
    average = masked_mean(x, axes, mask)
    return average, masked_mean(np.square(x - average), axes, mask)


def standardize(x: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    """`x` with the given mean and variance taken out."""
    return (x - mean) * (1 / np.sqrt(variance + epsilon))


def _along(weight: Array, axes: Sequence[int], x: Array) -> Array:
    """A weight, shaped to broadcast against `x` along its `axes`."""
    sizes = iter(weight.shape)
    return weight.reshape([next(sizes) if axis in axes else 1 for axis in range(min(axes), x.ndim)])


@layer_class
class _Normalization(Layer):
    center: bool = attrs.field(default=True, kw_only=True)
    scale: bool = attrs.field(default=True, kw_only=True)
    beta_initializer: Any = attrs.field(default="zeros", validator=base.is_initializer, kw_only=True)
    gamma_initializer: Any = attrs.field(default="ones", validator=base.is_initializer, kw_only=True)

    def _make_weights(
        self, key: Array, input_type: Any, shape: tuple[int, ...], **more: Any
    ) -> dict[str, Array]:
        gamma = (self.gamma_initializer, shape) if self.scale else None
        beta = (self.beta_initializer, shape) if self.center else None
        return base.make_weights(key, input_type, gamma=gamma, beta=beta, **more)

    def _affine(self, weights: Weights, x: Array, axes: Sequence[int]) -> Array:
        x = x * _along(weights["gamma"], axes, x) if self.scale else x
        return x + _along(weights["beta"], axes, x) if self.center else x


def _sizes_along(layer: Layer, input_type: Any, axis: int | Sequence[int]) -> tuple[int, ...]:
    axes = sorted(to_axes(axis, len(base.tensor_type(input_type).shape or ())))
    return tuple(base.input_size(layer, input_type, axis) for axis in axes)


@layer_class
class BatchNormalization(_Normalization):
    """Standardizes each channel: in training over the batch, and otherwise by moving averages of that.

    The averages are non-trainable weights. A frozen layer uses them in training too.
    """

    statistics = ("moving_mean", "moving_variance")
    axis: int = -1
    momentum: float = validation.unit(0.99)
    epsilon: float = validation.non_negative(1e-3)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        shape = (base.input_size(self, input_type, self.axis),)
        return self._make_weights(
            key, input_type, shape, moving_mean=("zeros", shape), moving_variance=("ones", shape)
        )

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        x, axis, updates = as_floats(x), to_axis(self.axis, x.ndim), {}
        if training and self.trainable:
            mean, variance = moments(x, tuple(a for a in range(x.ndim) if a != axis), mask)
            has_data = x.shape[0] > 0 if mask is None else np.any(mask)
            for name, value in zip(self.statistics, (mean, variance)):
                moved = self.momentum * weights[name] + (1 - self.momentum) * np.ravel(value)
                updates[name] = np.where(has_data, moved, weights[name])
        else:
            mean, variance = (_along(weights[name], [axis], x) for name in self.statistics)
        output = self._affine(weights, standardize(x, mean, variance, self.epsilon), [axis])
        return LayerOutput(output, mask, updates)


@layer_class
class LayerNormalization(_Normalization):
    """Standardizes each example over `axis`, which may be several."""

    axis: int | Sequence[int] = -1
    epsilon: float = validation.non_negative(1e-3)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        return self._make_weights(key, input_type, _sizes_along(self, input_type, self.axis))

    def call(self, weights: Weights, x: Array) -> Array:
        x, axes = as_floats(x), to_axes(self.axis, x.ndim)
        return self._affine(weights, standardize(x, *moments(x, axes), self.epsilon), axes)


@layer_class
class RMSNormalization(Layer):
    """Divides each example by its root mean square over `axis`, and multiplies it by the weight `scale`."""

    axis: int | Sequence[int] = -1
    epsilon: float = validation.non_negative(1e-6)

    def _default_name(self) -> str:
        return "rms_normalization"

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        return base.make_weights(key, input_type, scale=("ones", _sizes_along(self, input_type, self.axis)))

    def call(self, weights: Weights, x: Array) -> Array:
        x, axes = as_floats(x), to_axes(self.axis, x.ndim)
        inverse = ft.ops.rsqrt(np.mean(np.square(x), axes, keepdims=True) + self.epsilon)
        return x * inverse * _along(weights["scale"], axes, x)


def _check_groups(_: Any, field: Any, groups: Any) -> None:
    if groups != -1:
        check_integer(field.name, groups, 1)


@layer_class
class GroupNormalization(_Normalization):
    """Standardizes each example over each of `groups` runs of channels. With -1, each channel is a group."""

    groups: int = attrs.field(default=32, converter=validation.to_python, validator=_check_groups)
    axis: int = -1
    epsilon: float = validation.non_negative(1e-3)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        channels = base.input_size(self, input_type, self.axis)
        if channels % self.groups:
            raise FedtypesTypeError(f"{channels} channels do not split into {self.groups} groups", Code.SHAPE)
        return self._make_weights(key, input_type, (channels,))

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        axis = to_axis(self.axis, x.ndim)
        groups = x.shape[axis] if self.groups == -1 else self.groups
        grouped = as_floats(x).reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
        others = tuple(a for a in range(1, grouped.ndim) if a != axis)
        output = standardize(grouped, *moments(grouped, others, mask), self.epsilon).reshape(x.shape)
        return LayerOutput(self._affine(weights, output, [axis]), mask)
