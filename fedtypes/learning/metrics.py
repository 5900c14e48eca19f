"""Metrics, with the names and arguments that Keras gives them.

A metric is a struct of sums, which batches and clients add up, and a last step that finalizes them.
"""

import abc
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import integer_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of
from fedtypes.core.tensor.primitives.gathers import check_index
from fedtypes.learning import confusion, labels, losses, validation
from fedtypes.learning.outputs import Misfit, Outputs

__all__ = [
    "AUC",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "F1Score",
    "MeanAbsoluteError",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "RootMeanSquaredError",
    "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy",
]


class Metric(abc.ABC):
    """A metric. A subclass has a `name`, and defines `sums` and `finalize`."""

    name: str

    @abc.abstractmethod
    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> Any:
        """The unfinalized metric of one batch: a struct of arrays that may be added to another batch's.

        `sample_weight` is passed only for batches that have such a field, so a subclass may leave it out.
        """

    @abc.abstractmethod
    def finalize(self, sums: Any) -> Any:
        """The metric's value, from the total of the sums."""

    def __call__(self, y_true: Array, y_pred: Array, mask: Array | None = None) -> Any:
        """The metric's value on one batch."""
        return self.finalize(self.sums(labels.as_array(y_true), labels.as_array(y_pred), mask))

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        """How it would misread such outputs, if so."""
        return None


class _Mean(Metric):
    """The mean of a value over all examples or steps that no mask hides. It is 0 if there are none."""

    @abc.abstractmethod
    def _values(self, y_true: Array, y_pred: Array) -> Array: ...

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> Any:
        return labels.batch_sums(self._values(y_true, y_pred), y_true, mask, sample_weight)

    def finalize(self, sums: Any) -> Array:
        return labels.ratio(*sums)


@attrs.frozen
class MeanMetricWrapper(_Mean):
    """The mean of `fn(y_true, y_pred)`, which gives a value for each example or step."""

    fn: Callable[[Array, Array], Array]
    name: str = attrs.Factory(lambda self: getattr(self.fn, "__name__", "mean"), takes_self=True)

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        return self.fn(y_true, y_pred)


class _SparseMean(_Mean):
    """A mean over integer labels. Those that the mask hides may be out of range, as ignored ones are."""

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> Any:
        return super().sums(
            labels.class_labels(y_true, y_pred, mask), y_pred, mask, sample_weight=sample_weight
        )

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as_classes()


@attrs.frozen
class SparseCategoricalAccuracy(_SparseMean):
    """How often the highest score is that of the integer label."""

    name: str = "accuracy"

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        label = check_index(labels.class_labels(y_true, y_pred), dims_of(y_pred)[-1])
        return np.argmax(y_pred, axis=-1) == label


@attrs.frozen
class SparseTopKCategoricalAccuracy(_SparseMean):
    """How often fewer than `k` classes score above the integer label."""

    k: int = validation.count(5)
    name: str = "top_k_accuracy"

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        score = labels.picker(y_true, y_pred)(y_pred)
        return (np.sum(y_pred > score[..., None], axis=-1) < self.k) & ~np.isnan(score)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as_classes(self.k)


@attrs.frozen
class CategoricalAccuracy(_Mean):
    """How often the highest score is that of the one-hot label."""

    name: str = "accuracy"

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        return np.argmax(y_pred, axis=-1) == np.argmax(labels.targets(y_true, y_pred), axis=-1)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as_classes()


def _decisions(y_true: Array, y_pred: Array, threshold: float) -> tuple[Array, Array]:
    return labels.binary_targets(y_true, y_pred) > 0.5, y_pred > threshold


@attrs.frozen
class BinaryAccuracy(_Mean):
    """How often a prediction is above `threshold` just when its label is 1. For logits, use 0."""

    name: str = "accuracy"
    threshold: float = attrs.field(default=0.5, converter=float, kw_only=True)

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        actual, predicted = _decisions(y_true, y_pred, self.threshold)
        return actual == predicted

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.cut_at(self.threshold)


@attrs.frozen
class _TruePositiveShare(Metric):
    thresholds: float = attrs.field(default=0.5, converter=float)

    @abc.abstractmethod
    def _among(self, actual: Array, predicted: Array) -> Array: ...

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> Any:
        actual, predicted = _decisions(y_true, y_pred, self.thresholds)
        among = self._among(actual, predicted)
        return labels.MeanSums.of(actual & predicted, labels.both(mask, among), sample_weight)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.cut_at(self.thresholds)

    def finalize(self, sums: Any) -> Array:
        return labels.ratio(*sums)


@attrs.frozen
class Precision(_TruePositiveShare):
    """Of the predictions above `thresholds`, the share whose label is 1."""

    name: str = attrs.field(default="precision", kw_only=True)

    def _among(self, actual: Array, predicted: Array) -> Array:
        return predicted


@attrs.frozen
class Recall(_TruePositiveShare):
    """Of the labels that are 1, the share whose prediction is above `thresholds`."""

    name: str = attrs.field(default="recall", kw_only=True)

    def _among(self, actual: Array, predicted: Array) -> Array:
        return actual


def _one_of(*options: str | None) -> Any:
    def check(_: Any, field: Any, value: Any) -> None:
        if value not in options:
            raise FedtypesValueError(f"`{field.name}` must be one of {options}, found {value!r}")

    return check


@attrs.frozen
class AUC(Metric):
    """The area under the "ROC" or the "PR" curve of all examples together, or NaN if it has none.

    Probabilities are counted in bins between `num_thresholds` evenly spaced thresholds. With a label for each
    output, the outputs are pooled, or with `multi_label` their areas are averaged. With class labels
    it is the mean area of each class against the rest.
    """

    num_thresholds: int = attrs.field(default=200, converter=validation.to_python, validator=integer_in(2))
    curve: str = attrs.field(default="ROC", validator=_one_of("ROC", "PR"))
    name: str = attrs.field(default="auc", kw_only=True)
    multi_label: bool = attrs.field(default=False, kw_only=True)
    from_logits: bool = attrs.field(default=False, kw_only=True)

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> Any:
        p, actual, counts = confusion.by_class(y_true, y_pred, mask, sample_weight)
        has_classes = confusion.has_class_labels(y_true, y_pred)
        if self.from_logits:
            p = ft.ops.softmax(p) if has_classes else ft.ops.sigmoid(p)
        pooled = not (has_classes or self.multi_label)
        return confusion.histograms(p, actual, counts, self.num_thresholds - 1, pooled=pooled)

    def finalize(self, sums: Any) -> Array:
        return confusion.mean_area(sums, self.curve)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        return outputs.read_as(self.from_logits)


@attrs.frozen
class F1Score(Metric):
    """The harmonic mean of precision and recall over all examples together. Labels are as for `AUC`.

    Attributes:
        average: None gives a score for each class. "micro" pools the classes, "macro" takes their mean, and
            "weighted" weighs each by its examples.
        threshold: Above it, an output is positive. By default the highest one is, or a single one above 0.5.
    """

    average: str | None = attrs.field(default=None, validator=_one_of(None, "micro", "macro", "weighted"))
    threshold: float | None = attrs.field(default=None, converter=attrs.converters.optional(float))
    name: str = "f1_score"

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> Any:
        p, actual, counts = confusion.by_class(y_true, y_pred, mask, sample_weight)
        if (threshold := self._threshold(p.shape[1])) is None:
            predicted = ft.ops.one_hot(np.argmax(p, axis=-1), p.shape[1], bool)
        else:
            predicted = p > threshold
        return np.stack([np.sum(np.where(x, counts, 0), 0) for x in (actual & predicted, predicted, actual)])

    def finalize(self, sums: Any) -> Array:
        return confusion.f1(sums, self.average)

    def _threshold(self, width: int | None) -> float | None:
        return 0.5 if self.threshold is None and width == 1 else self.threshold

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        threshold = self._threshold(outputs.width)
        return None if threshold is None else outputs.cut_at(threshold)


@attrs.frozen
class MeanSquaredError(_Mean):
    """The mean of `(prediction - y)**2`."""

    name: str = "mean_squared_error"

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        return losses.MeanSquaredError().call(y_true, y_pred)


@attrs.frozen
class RootMeanSquaredError(MeanSquaredError):
    """The root of the mean of `(prediction - y)**2`."""

    name: str = "root_mean_squared_error"

    def finalize(self, sums: Any) -> Array:
        return np.sqrt(labels.ratio(*sums))


@attrs.frozen
class MeanAbsoluteError(_Mean):
    """The mean of `abs(prediction - y)`."""

    name: str = "mean_absolute_error"

    def _values(self, y_true: Array, y_pred: Array) -> Array:
        return losses.MeanAbsoluteError().call(y_true, y_pred)
