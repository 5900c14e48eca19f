"""Counts of right and wrong decisions for each class, and the scores that follow from their totals."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.learning import labels


def has_class_labels(y_true: Array, y_pred: Array) -> bool:
    """Whether each label is one of several classes, where else each output has a label of 0 or 1."""
    shape, found = dims_of(y_pred), dims_of(y_true)
    return len(shape) > 1 and shape[-1] != 1 and (len(found) < len(shape) or found[-1] == 1)


def by_class(y_true: Array, y_pred: Array, mask: Array, sample_weight: Array) -> tuple[Array, Array, Array]:
    """The predictions, whether each is of a positive, and how much each counts, all as `[rows, classes]`."""
    y_true = ft.ops.asarray(y_true)
    if has_class_labels(y_true, y_pred):
        actual = ft.ops.one_hot(labels.class_labels(y_true, y_pred, mask), y_pred.shape[-1], bool)
    else:
        actual = labels.binary_targets(y_true, y_pred) > 0.5
    classes = dims_of(y_pred)[-1] if y_pred.ndim > 1 else 1
    if not isinstance(classes, int):
        raise shape_error("this metric needs a known number of outputs", dims_of(y_pred))
    # Without weights the counts are integers, which are exact however large.
    counts = np.ones_like(actual, np.int64)
    if sample_weight is not None:
        counts = labels.expand_weights(sample_weight, actual).astype(np.float64)
    if mask is not None:
        counts = np.where(labels.expand_mask(mask, actual), counts, 0)
    return y_pred.reshape(-1, classes), actual.reshape(-1, classes), counts.reshape(-1, classes)


def histograms(p: Array, actual: Array, counts: Array, bins: int, *, pooled: bool) -> Array:
    """`[2, classes, bins]`: negatives and positives in equal bins of [0, 1], each closed at its top."""
    classes = 1 if pooled else p.shape[1]
    bin_ = np.clip(np.ceil(np.nan_to_num(p.astype(np.float32)) * bins) - 1, 0, bins - 1).astype(np.int64)
    index = (actual.astype(np.int64) * classes + np.arange(classes)) * bins + bin_
    zeros = ft.ops.zeros([2 * classes * bins], counts.dtype)
    return ft.ops.scatter_add(zeros, np.ravel(index), np.ravel(counts)).reshape(2, classes, bins)


def mean_area(histograms: Array, curve: str) -> Array:
    """The mean area under the curves of the classes that have one, or NaN if none has."""
    negatives, positives = (histograms[i, :, ::-1].astype(np.float64) for i in range(2))  # Highest bin first.
    all_negatives, all_positives = np.sum(negatives, -1), np.sum(positives, -1)
    higher = np.cumsum(positives, -1) - positives
    if curve == "ROC":
        area, whole = np.sum(negatives * (higher + positives / 2), -1), all_negatives * all_positives
    else:
        # Within a bin the true positives grow linearly with the decisions (Davis and Goadrich 2006).
        size = negatives + positives
        before, slope = np.cumsum(size, -1) - size, ft.ops.divide_no_nan(positives, size)
        growth = np.log1p(ft.ops.divide_no_nan(size, before))
        area, whole = np.sum(slope * (positives + (higher - slope * before) * growth), -1), all_positives
    defined = np.sum(whole > 0)
    mean = ft.ops.divide_no_nan(np.sum(ft.ops.divide_no_nan(area, whole)), defined)
    return np.where(defined > 0, mean, np.nan).astype(np.float32)[()]


def f1(sums: Any, average: str | None) -> Array:
    """From `[3, classes]`: the true positives, the predicted positives and the actual ones."""
    totals = sums.astype(np.float64)
    if average == "micro":
        totals = np.sum(totals, axis=1)
    scores = ft.ops.divide_no_nan(2 * totals[0], totals[1] + totals[2])
    if average == "macro":
        scores = np.mean(scores)
    elif average == "weighted":
        scores = ft.ops.divide_no_nan(np.sum(scores * totals[2]), np.sum(totals[2]))
    return scores.astype(np.float32)[()]
