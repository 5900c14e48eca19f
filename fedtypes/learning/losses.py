"""Losses, with the names and arguments that Keras gives them."""

import abc
from collections.abc import Callable

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.functions import logits_of
from fedtypes.learning import labels, validation
from fedtypes.learning.activations import softplus

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "SparseCategoricalCrossentropy",
]


class Loss(abc.ABC):
    """A loss. A subclass defines `call`; a plain function with its signature serves a model as well."""

    @abc.abstractmethod
    def call(self, y_true: Array, y_pred: Array) -> Array:
        """The loss of each example, step or element, with the batch as the first axis."""

    def __call__(self, y_true: Array, y_pred: Array, mask: Array | None = None) -> Array:
        """The mean loss over what `mask` keeps, or 0 if that is nothing."""
        values = self.call(labels.as_array(y_true), labels.as_array(y_pred))
        return labels.ratio(*labels.MeanSums.of(values, mask))


def _log_probability(p: Array) -> Array:
    # Unlike clipping, the offset leaves a gradient however small `p` is, short of 0 itself.
    p = p.astype(np.result_type(p.dtype, np.float32))
    return np.log(p + 1e-30)


def _logits(y_pred: Array, from_logits: bool, function: Callable[[Array], Array]) -> Array | None:
    """The logits, if they can be had. A loss of them keeps its gradient where probabilities round to 0."""
    return y_pred if from_logits else logits_of(y_pred, function)


@attrs.frozen
class SparseCategoricalCrossentropy(Loss):
    """`-log p[y]` for integer labels. A label out of range raises."""

    from_logits: bool = False

    def call(self, y_true: Array, y_pred: Array) -> Array:
        at_label = labels.picker(y_true, y_pred)
        logits = _logits(y_pred, self.from_logits, ft.ops.softmax)
        if logits is None:
            return -_log_probability(at_label(y_pred))
        shifted = logits - ft.ops.stop_gradient(np.max(logits, axis=-1, keepdims=True))
        return np.log(np.sum(np.exp(shifted), axis=-1)) - at_label(shifted)


@attrs.frozen
class CategoricalCrossentropy(Loss):
    """`-sum(y * log p)` for one-hot or soft labels."""

    from_logits: bool = False
    label_smoothing: float = validation.unit(0.0)

    def call(self, y_true: Array, y_pred: Array) -> Array:
        y = (
            labels.targets(y_true, y_pred) * (1 - self.label_smoothing)
            + self.label_smoothing / y_pred.shape[-1]
        )
        logits = _logits(y_pred, self.from_logits, ft.ops.softmax)
        log_p = _log_probability(y_pred) if logits is None else ft.ops.log_softmax(logits)
        return -np.sum(y * np.where(y == 0, 0, log_p), axis=-1)


@attrs.frozen
class BinaryCrossentropy(Loss):
    """`-y * log p - (1 - y) * log(1 - p)` for each output, with labels in [0, 1]."""

    from_logits: bool = False
    label_smoothing: float = validation.unit(0.0)

    def call(self, y_true: Array, y_pred: Array) -> Array:
        y = labels.binary_targets(y_true, y_pred) * (1 - self.label_smoothing) + self.label_smoothing / 2
        logits = _logits(y_pred, self.from_logits, ft.ops.sigmoid)
        if logits is None:
            return -y * _log_probability(y_pred) - (1 - y) * _log_probability(1 - y_pred)
        return softplus(logits) - y * logits


@attrs.frozen
class MeanSquaredError(Loss):
    """`(prediction - y)**2`, averaged over examples and outputs."""

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return np.square(y_pred - labels.targets(y_true, y_pred))


@attrs.frozen
class MeanAbsoluteError(Loss):
    """`abs(prediction - y)`, averaged over examples and outputs."""

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return np.abs(y_pred - labels.targets(y_true, y_pred))
