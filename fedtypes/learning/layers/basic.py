"""Dense and embedding layers, and those that only reshape, activate or drop."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import integer_in
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.learning import activations, validation
from fedtypes.learning.layers import base, spatial
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class


@layer_class
class Dense(Layer):
    """`activation(x @ kernel + bias)` on the last axis. The kernel is `[inputs, units]`."""

    units: int = attrs.field(validator=integer_in(1))
    activation: Any = attrs.field(default=None, validator=base.is_activation)
    use_bias: bool = True
    kernel_initializer: Any = attrs.field(default="glorot_uniform", validator=base.is_initializer)
    bias_initializer: Any = attrs.field(default="zeros", validator=base.is_initializer)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        kernel = (self.kernel_initializer, (base.input_size(self, input_type), self.units))
        bias = (self.bias_initializer, (self.units,)) if self.use_bias else None
        return base.make_weights(key, input_type, kernel=kernel, bias=bias)

    def call(self, weights: Weights, x: Array) -> Array:
        product = x.astype(weights["kernel"].dtype) @ weights["kernel"]
        return activations.get(self.activation)(product + weights["bias"] if self.use_bias else product)


@layer_class
class Embedding(Layer):
    """The row of `embeddings` for each token. With `mask_zero`, token 0 masks its step in later layers."""

    input_dim: int = attrs.field(validator=integer_in(1))
    output_dim: int = attrs.field(validator=integer_in(1))
    embeddings_initializer: Any = attrs.field(default="uniform", validator=base.is_initializer)
    mask_zero: bool = attrs.field(default=False, kw_only=True)
    dtype: Any = attrs.field(default=np.float32, kw_only=True)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        table = (self.embeddings_initializer, (self.input_dim, self.output_dim))
        return base.make_weights(key, ft.TensorType(self.dtype), embeddings=table)

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        return LayerOutput(ft.ops.gather(weights["embeddings"], x), x != 0 if self.mask_zero else mask)


@layer_class
class Activation(Layer):
    """Applies a function, given as such or by its name."""

    activation: Any = attrs.field(validator=base.is_activation)

    def call(self, weights: Weights, x: Array) -> Array:
        return activations.get(self.activation)(x)


@layer_class
class Softmax(Layer):
    """Probabilities from logits, over `axis`, which may be several."""

    axis: int | Sequence[int] = -1

    def call(self, weights: Weights, x: Array) -> Array:
        return ft.ops.softmax(x, self.axis)


@layer_class
class Flatten(Layer):
    """Joins all axes but the batch, in row-major order. Channels that come first go to the end before."""

    data_format: str = attrs.field(default=None, converter=spatial.to_data_format, kw_only=True)

    def call(self, weights: Weights, x: Array) -> Array:
        x = spatial.to_channels_last(x, self.data_format)
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def _to_target_shape(given: Any) -> tuple[int, ...]:
    shape = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(n, int | np.integer) and (n > 0 or n == -1) for n in shape) or shape.count(-1) > 1:
        raise FedtypesValueError(
            f"target_shape must be positive integers and at most one -1, found {given!r}"
        )
    return tuple(map(int, shape))


@layer_class
class Reshape(Layer):
    """Gives each example `target_shape`, in which one size may be -1."""

    target_shape: tuple[int, ...] = attrs.field(converter=_to_target_shape)

    def call(self, weights: Weights, x: Array) -> Array:
        # The -1 is worked out from one example, so that it is known even if the batch size is not.
        size, given = math.prod(x.shape[1:]), abs(math.prod(self.target_shape))
        if isinstance(size, int) and (size % given if -1 in self.target_shape else size != given):
            raise shape_error(f"an example cannot take the shape {list(self.target_shape)}", dims_of(x)[1:])
        return x.reshape(x.shape[0], *(size // given if n == -1 else n for n in self.target_shape))


@layer_class
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales the others to keep the mean.

    A `seed` is mixed into the key that the layer is given.
    """

    rate: float = validation.fraction()
    seed: int | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(integer_in())
    )

    def _depends_on_mode(self) -> bool:
        return self.rate > 0

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        if not training:
            return LayerOutput(x, mask)
        if key is None:
            raise FedtypesTypeError("Dropout needs a key in training", hint="pass `key=`")
        key = key if self.seed is None else ft.ops.random.fold_in(key, self.seed)
        is_kept = ft.ops.random.bernoulli(key, 1 - self.rate, x.shape)
        return LayerOutput(np.where(is_kept, x * (1 / (1 - self.rate)), 0), mask)
