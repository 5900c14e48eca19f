"""Losses, with the names and arguments that Keras gives them."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_choice, integer_in
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.functions import logits_of
from fedtypes.core.tensor.operands import dims_of
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.learning import class_weights, labels, validation
from fedtypes.learning.activations import softplus
from fedtypes.learning.outputs import Misfit, Outputs

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "SparseCategoricalCrossentropy",
]

_ROUNDING = 1e-6
REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


class Loss(abc.ABC):
    """A loss. A subclass defines `call`; a plain function with its signature serves a model as well."""

    @abc.abstractmethod
    def call(self, y_true: Array, y_pred: Array) -> Array:
        """The loss of each example, step or element, with the batch as the first axis."""

    def _kept_labels(self, y_true: Array, y_pred: Array) -> Array | None:
        """False for each label that is ignored, by the model's metrics too. None keeps them all."""
        return None

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> labels.MeanSums:
        """The total loss over what `mask` keeps, and the number that divides it."""
        values = self.call(y_true, y_pred)
        sums = labels.batch_sums(values, y_true, mask, sample_weight)
        if sample_weight is None or getattr(self, "reduction", None) == "mean_with_sample_weight":
            return sums
        return sums._replace(size=labels.MeanSums.of(values, mask).size)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        """How it would misread such outputs, if so."""
        return None

    def __call__(self, y_true: Array, y_pred: Array, mask: Array | None = None) -> Array:
        """The mean loss over what `mask` keeps, or 0 if that is nothing."""
        y_true, y_pred = labels.as_array(y_true), labels.as_array(y_pred)
        return labels.ratio(*self.sums(y_true, y_pred, labels.both(mask, self._kept_labels(y_true, y_pred))))


def _log_probability(p: Array) -> Array:
    # Unlike clipping, the offset leaves a gradient however small `p` is, short of 0 itself.
    p = p.astype(np.result_type(p.dtype, np.float32))
    return np.log(p + 1e-30)


def _logits(y_pred: Array, from_logits: bool, function: Callable[[Array], Array]) -> Array | None:
    """The logits, if they can be had. A loss of them keeps its gradient where probabilities round to 0."""
    logits = y_pred if from_logits else logits_of(y_pred, function)
    if logits is None:
        # Scores for several classes are divided by their sum, so they may pass 1. NaN is a divergence.
        is_outside = (y_pred < -_ROUNDING) | (
            y_pred > (1 + _ROUNDING if function is ft.ops.sigmoid else np.inf)
        )
        check(
            ~is_outside, "a prediction is no probability: if the model gives logits, pass `from_logits=True`"
        )
    return logits


def _total(scores: Array) -> Array:
    """What divides scores, such as sigmoids, into probabilities."""
    total = np.sum(scores, axis=-1)
    return np.where(total == 0, 1, total)


def _log_probabilities(y_pred: Array, from_logits: bool) -> Array:
    logits = _logits(y_pred, from_logits, ft.ops.softmax)
    return (
        _log_probability(y_pred / _total(y_pred)[..., None]) if logits is None else ft.ops.log_softmax(logits)
    )


def _check_reduction(loss: Any, field: Any, value: Any) -> None:
    check_choice(value, REDUCTIONS, "reduction")


def _reduction() -> Any:
    return attrs.field(default=None, validator=attrs.validators.optional(_check_reduction), kw_only=True)


@attrs.frozen(kw_only=True)
class _Crossentropy(Loss):
    """A loss whose examples may weigh by their class.

    Attributes:
        class_weight: A weight for each class, or a dict of those that are not 1.
        reduction: By default ("sum_over_batch_size") the mean divides by the number of examples, as in Keras.
            "mean_with_sample_weight" divides by the sum of their weights, as PyTorch does.
    """

    class_weight: Sequence[float] | Mapping[int, float] | None = attrs.field(
        default=None, converter=class_weights.to_class_weight, hash=False
    )
    reduction: str | None = _reduction()

    @abc.abstractmethod
    def _classes(self, y_true: Array, y_pred: Array) -> tuple[Array, Any]:
        """The class of each value of `call`, and how many classes there are."""

    def _weights(self, y_true: Array, y_pred: Array) -> Array:
        assert self.class_weight is not None
        classes, count = self._classes(y_true, y_pred)
        table = class_weights.as_table(self.class_weight, count, np.result_type(y_pred.dtype, np.float32))
        return np.sum(np.where(ft.ops.one_hot(classes, len(table), bool), table, 0), axis=-1)

    def _weighted(self, values: Array, y_true: Array, y_pred: Array) -> Array:
        return values if self.class_weight is None else values * self._weights(y_true, y_pred)

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> labels.MeanSums:
        sums = super().sums(y_true, y_pred, mask, sample_weight=sample_weight)
        if self.class_weight is None or self.reduction != "mean_with_sample_weight":
            return sums
        return sums._replace(
            size=labels.MeanSums.of(self._weights(y_true, y_pred), mask, sample_weight).total
        )


@attrs.frozen
class SparseCategoricalCrossentropy(_Crossentropy):
    """`-log p[y]` for integer labels. A label out of range raises, unless it is `ignore_class`."""

    from_logits: bool = False
    ignore_class: int | None = attrs.field(
        default=None, converter=validation.to_python, validator=attrs.validators.optional(integer_in())
    )
    label_smoothing: float | None = validation.unit(None)

    def _kept_labels(self, y_true: Array, y_pred: Array) -> Array | None:
        return None if self.ignore_class is None else labels.class_labels(y_true, y_pred) != self.ignore_class

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as_classes() or outputs.read_as(self.from_logits)

    def _classes(self, y_true: Array, y_pred: Array) -> tuple[Array, Any]:
        return labels.class_labels(y_true, y_pred, self._kept_labels(y_true, y_pred)), dims_of(y_pred)[-1]

    def call(self, y_true: Array, y_pred: Array) -> Array:
        kept = self._kept_labels(y_true, y_pred)
        at_label = labels.picker(y_true, y_pred, kept)
        if self.label_smoothing:
            log_p, share = _log_probabilities(y_pred, self.from_logits), self.label_smoothing
            values = (share - 1) * at_label(log_p) - share * np.mean(log_p, axis=-1)
        elif (logits := _logits(y_pred, self.from_logits, ft.ops.softmax)) is None:
            values = -_log_probability(at_label(y_pred) / _total(y_pred))
        else:
            shifted = logits - ft.ops.stop_gradient(np.max(logits, axis=-1, keepdims=True))
            values = np.log(np.sum(np.exp(shifted), axis=-1)) - at_label(shifted)
        values = self._weighted(values, y_true, y_pred)
        return values if kept is None else np.where(kept, values, 0)


@attrs.frozen
class CategoricalCrossentropy(_Crossentropy):
    """`-sum(y * log p)` for one-hot or soft labels. An example's class is its likeliest one."""

    from_logits: bool = False
    label_smoothing: float = validation.unit(0.0)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as_classes() or outputs.read_as(self.from_logits)

    def _classes(self, y_true: Array, y_pred: Array) -> tuple[Array, Any]:
        return np.argmax(labels.targets(y_true, y_pred), axis=-1), dims_of(y_pred)[-1]

    def call(self, y_true: Array, y_pred: Array) -> Array:
        y = (
            labels.targets(y_true, y_pred) * (1 - self.label_smoothing)
            + self.label_smoothing / y_pred.shape[-1]
        )
        log_p = _log_probabilities(y_pred, self.from_logits)
        return self._weighted(-np.sum(y * np.where(y == 0, 0, log_p), axis=-1), y_true, y_pred)


@attrs.frozen
class BinaryCrossentropy(_Crossentropy):
    """`-pos_weight * y * log p - (1 - y) * log(1 - p)` for each output, with labels in [0, 1].

    `pos_weight` is a number, or one for each output on the last axis.
    """

    from_logits: bool = False
    label_smoothing: float = validation.unit(0.0)
    pos_weight: float | Sequence[float] | None = attrs.field(
        default=None, converter=class_weights.to_pos_weight
    )

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as(self.from_logits)

    def _classes(self, y_true: Array, y_pred: Array) -> tuple[Array, Any]:
        return (labels.targets(y_true, y_pred) > 0.5).astype(np.int32), 2

    def call(self, y_true: Array, y_pred: Array) -> Array:
        y = labels.binary_targets(y_true, y_pred) * (1 - self.label_smoothing) + self.label_smoothing / 2
        positive = y if self.pos_weight is None else y * class_weights.for_outputs(self.pos_weight, y)
        logits = _logits(y_pred, self.from_logits, ft.ops.sigmoid)
        if logits is None:
            values = -positive * _log_probability(y_pred) - (1 - y) * _log_probability(1 - y_pred)
        elif self.pos_weight is None:
            values = softplus(logits) - y * logits
        else:
            values = positive * softplus(-logits) + (1 - y) * softplus(logits)
        return self._weighted(values, y_true, y_pred)


@attrs.frozen
class MeanSquaredError(Loss):
    """`(prediction - y)**2`, averaged over examples and outputs."""

    reduction: str | None = _reduction()

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return np.square(y_pred - labels.targets(y_true, y_pred))


@attrs.frozen
class MeanAbsoluteError(Loss):
    """`abs(prediction - y)`, averaged over examples and outputs."""

    reduction: str | None = _reduction()

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return np.abs(y_pred - labels.targets(y_true, y_pred))
