"""Models of tokens. The labels tell whether they predict at each step, or once for a sequence."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_integer, integer_in
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.learning import layers
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.layers import base
from fedtypes.learning.layers.base import Layer, Weights, layer_class
from fedtypes.learning.model import Model
from fedtypes.learning.models.classifier import OptionalLoss, OptionalMetrics, classifier


def _steps_of(input_type: Any) -> tuple[int | None, bool]:
    """The number of steps, if it is known, and whether each has a label."""
    layout = BatchLayout.of(input_type)
    tokens, labels = base.tensor_type(layout.x_type), base.tensor_type(layout.type[layout.y])
    if len(tokens.shape or ()) != 2 or tokens.dtype.kind not in "iu":
        raise FedtypesTypeError(f"tokens must be integers of [batch, steps]: found {tokens}", Code.SHAPE)
    steps, sizes = (tokens.shape or ())[1], (labels.shape or ())[1:]
    # Labels of floats are one-hot, and so have an axis more.
    sizes = sizes[:-1] if labels.dtype.kind == "f" else sizes
    return steps, bool(sizes) and (sizes[0] != 1 or steps == 1)


def shakespeare_lstm(
    input_type: Any,
    vocabulary_size: int = 128,
    *,
    embedding_dim: int = 8,
    units: int = 256,
    num_layers: int = 2,
    mask_zero: bool = True,
    loss: OptionalLoss = None,
    metrics: OptionalMetrics = None,
    seed: int = 0,
) -> Model:
    """The character model of McMahan et al. (2017): an embedding, stacked LSTMs and a logit for each token.

    It predicts the token after each step, or after the last one if a sequence has one label. The default
    vocabulary is ASCII. With `mask_zero`, token 0 is padding.
    """
    _, per_step = _steps_of(input_type)
    count = check_integer("num_layers", num_layers, 1)
    stack = [
        layers.Embedding(vocabulary_size, embedding_dim, mask_zero=mask_zero),
        *(layers.LSTM(units, return_sequences=per_step or index < count - 1) for index in range(count)),
        layers.Dense(vocabulary_size),
    ]
    return classifier(stack, input_type, loss, metrics, seed)


@layer_class
class PositionEmbedding(Layer):
    """Adds a learnt vector for each step."""

    max_length: int = attrs.field(validator=integer_in(1))

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        shape = (self.max_length, base.input_size(self, input_type, rank=3))
        return base.make_weights(key, input_type, embeddings=("uniform", shape))

    def call(self, weights: Weights, x: Array) -> Array:
        steps, message = x.shape[1], f"a sequence is longer than `max_length`, which is {self.max_length}"
        if isinstance(steps, int) and steps > self.max_length:
            raise FedtypesValueError(message)
        ft.ops.check(np.less_equal(steps, self.max_length), message)
        return x + weights["embeddings"][:steps]


def transformer(
    input_type: Any,
    vocabulary_size: int = 128,
    num_classes: int | None = None,
    *,
    width: int = 128,
    num_layers: int = 2,
    num_heads: int = 4,
    dropout: float = 0.0,
    max_length: int | None = None,
    mask_zero: bool = True,
    loss: OptionalLoss = None,
    metrics: OptionalMetrics = None,
    seed: int = 0,
) -> Model:
    """A small transformer, with learnt positions, layer norms before each branch, and GELU.

    With a label for each step it is a causal language model. With one for each sequence it attends both ways,
    and classifies the mean of the steps.

    Args:
        input_type: The type of a batch, whose tokens are `[batch, steps]`.
        vocabulary_size: The number of tokens. The default is that of ASCII.
        num_classes: The number of logits. By default `vocabulary_size`.
        width: The features of each step. The hidden layers have four times as many.
        num_layers: The number of blocks, each of attention and a hidden layer.
        num_heads: It must divide `width`.
        dropout: The rate at which the output of each branch is dropped.
        max_length: The most steps. It is needed if the type leaves them unknown.
        mask_zero: Token 0 is padding.
        loss: By default the cross-entropy with integer labels.
        metrics: With that loss, by default the accuracy.
        seed: Decides the initial weights.
    """
    steps, per_step = _steps_of(input_type)
    length = steps if max_length is None else max_length
    if length is None:
        raise FedtypesValueError("the number of steps is unknown", hint="give `max_length`")
    if check_integer("width", width, 1) % check_integer("num_heads", num_heads, 1):
        raise FedtypesValueError(f"a width of {width} does not split into {num_heads} heads")
    norm, drop = layers.LayerNormalization(epsilon=1e-5), [layers.Dropout(dropout)] if dropout else []
    attention = layers.MultiHeadAttention(num_heads, width // num_heads, use_causal_mask=per_step)
    stack = [layers.Embedding(vocabulary_size, width, mask_zero=mask_zero), PositionEmbedding(length)]
    for index in range(check_integer("num_layers", num_layers, 1)):
        hidden = [layers.Dense(4 * width, "gelu"), layers.Dense(width)]
        stack.append(layers.Residual([norm, attention, *drop], name=f"attention_{index}"))
        stack.append(layers.Residual([norm, *hidden, *drop], name=f"feed_forward_{index}"))
    stack += [norm] if per_step else [norm, layers.GlobalAveragePooling1D()]
    stack.append(layers.Dense(vocabulary_size if num_classes is None else num_classes))
    return classifier(stack, input_type, loss, metrics, seed)
