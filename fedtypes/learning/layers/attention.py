"""Multi-head attention over sequences of `[batch, steps, features]`."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import integer_in
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.primitives.attention import attention_probabilities
from fedtypes.learning import validation
from fedtypes.learning.layers import base
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class
from fedtypes.learning.layers.basic import Dropout


def _sources(x: Any) -> tuple[Any, Any, Any]:
    """What gives the queries, the values and the keys."""
    given = tuple(x) if isinstance(x, tuple | ft.StructType) else (x,)
    if not 1 <= len(given) <= 3:
        raise FedtypesTypeError("attention takes one sequence, (query, value) or (query, value, key)")
    query, value, key = (*given, given[-1], given[-1])[:3]
    return query, value, key


@layer_class
class MultiHeadAttention(Layer):
    """Lets each step attend to the steps of its sequence. Given `(query, value)`, to those of another.

    It has a `kernel` and a `bias` for each of `query`, `key` and `value`, `[features, heads, depth]` and
    `[heads, depth]`, and for `attention_output`, `[heads, value_dim, features]` and `[features]`.

    Attributes:
        key_dim: The depth of each head's queries and keys.
        value_dim: That of its values. By default `key_dim`.
        dropout: The rate at which probabilities are dropped in training.
        output_shape: The number of features of the output. By default the query's.
        use_causal_mask: No step attends to a later one. Keras takes this when the layer is called.
    """

    num_heads: int = attrs.field(validator=integer_in(1))
    key_dim: int = attrs.field(validator=integer_in(1))
    value_dim: int | None = validation.count(None)
    dropout: float = validation.fraction(0.0)
    use_bias: bool = True
    output_shape: int | None = validation.count(None)
    use_causal_mask: bool = attrs.field(default=False, kw_only=True)
    kernel_initializer: Any = attrs.field(
        default="glorot_uniform", validator=base.is_initializer, kw_only=True
    )
    bias_initializer: Any = attrs.field(default="zeros", validator=base.is_initializer, kw_only=True)
    seed: int | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(integer_in())
    )

    def _depends_on_mode(self) -> bool:
        return self.dropout > 0

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        types = _sources(ft.to_type(input_type))
        of_query, of_value, of_key = ((base.input_size(self, type_, rank=3),) for type_ in types)
        keys, values = (self.num_heads, self.key_dim), (self.num_heads, self.value_dim or self.key_dim)
        projections = {
            "query": (of_query, keys),
            "key": (of_key, keys),
            "value": (of_value, values),
            "attention_output": (values, (self.output_shape or of_query[0],)),
        }
        return {
            name: self._projection(ft.ops.random.fold_in(key, index), types[0], *axes)
            for index, (name, axes) in enumerate(projections.items())
        }

    def _projection(
        self, key: Array, input_type: Any, inputs: tuple[int, ...], outputs: tuple[int, ...]
    ) -> dict[str, Array]:
        # A named initializer tells the fans from the shape, so it draws the kernel as the matrix that it is.
        matrix = (math.prod(inputs), math.prod(outputs))
        kernel = (self.kernel_initializer, inputs + outputs if callable(self.kernel_initializer) else matrix)
        bias = (self.bias_initializer, outputs) if self.use_bias else None
        weights = base.make_weights(key, input_type, kernel=kernel, bias=bias)
        return weights | {"kernel": weights["kernel"].reshape(inputs + outputs)}

    def _project(self, weights: Mapping[str, Array], x: Array, axes: int) -> Array:
        product = np.tensordot(x.astype(weights["kernel"].dtype), weights["kernel"], axes)
        return product + weights["bias"] if self.use_bias else product

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        """With several inputs, `mask` is the query's, or a tuple that has a mask or None for each."""
        queries, values, keys = (
            np.swapaxes(self._project(weights[name], source, 1), 1, 2)
            for name, source in zip(("query", "value", "key"), _sources(x))
        )
        masks = _sources((mask, None) if isinstance(x, tuple) and not isinstance(mask, tuple) else mask)
        allowed = _allowed(*masks)
        if training and self.dropout:
            scaled = queries * self.key_dim**-0.5
            probabilities = attention_probabilities(scaled, keys, allowed, self.use_causal_mask)
            heads = Dropout(self.dropout, seed=self.seed)({}, probabilities, training=True, key=key) @ values
        else:
            heads = ft.ops.attention(queries, keys, values, allowed, is_causal=self.use_causal_mask)
        return LayerOutput(self._project(weights["attention_output"], np.swapaxes(heads, 1, 2), 2), masks[0])

    def _to_input(self, x: Any) -> Any:
        return tuple(map(ft.ops.asarray, x)) if isinstance(x, tuple) else ft.ops.asarray(x)


def _allowed(of_query: Array, of_value: Array, of_key: Array) -> Array:
    """Whether a query may attend to a key, over `[batch, heads, queries, keys]`. None allows all."""
    allowed = None if of_query is None else of_query[:, None, :, None]
    for mask in (of_value, None if of_key is of_value else of_key):
        if mask is not None:
            allowed = mask[:, None, None, :] if allowed is None else allowed & mask[:, None, None, :]
    return allowed
