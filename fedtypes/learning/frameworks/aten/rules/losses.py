"""The cross-entropies, which have their classes on axis 1."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning import activations, labels
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast, scale_and_shift

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for the reductions.


def class_losses(
    log_p: Array, y: Array, weight: Array | None, ignore_index: int, smoothing: float = 0
) -> tuple[Array, Array]:
    """The weighted loss of each label, and its weight in the mean. The classes are on the last axis."""
    is_kept = y.astype(np.int64) != ignore_index
    at_label = labels.picker(np.where(is_kept, y, 0), log_p)
    label_weights = (
        np.ones((), log_p.dtype) if weight is None else ft.ops.gather(weight, np.where(is_kept, y, 0))
    )
    values = -at_label(log_p) * label_weights
    if smoothing:
        values = (1 - smoothing) * values - smoothing * np.mean(scale_and_shift(log_p, weight, None), -1)
    return np.where(is_kept, values, 0), np.where(is_kept, label_weights, 0)


def soft_losses(log_p: Array, y: Array, weight: Array | None, smoothing: float) -> Array:
    """The loss of each row of probabilities, which are on the last axis."""
    y = scale_and_shift(y * (1 - smoothing) + smoothing / log_p.shape[-1], weight, None)
    return -np.sum(y * np.where(y == 0, 0, log_p), -1)


def binary_losses(logits: Array, y: Array, weight: Array | None, pos_weight: Array | None) -> Array:
    """The loss of each logit."""
    positive = scale_and_shift(y, pos_weight, None) * activations.softplus(-logits)
    return scale_and_shift(positive + (1 - y) * activations.softplus(logits), weight, None)


def _reduced(values: Array, reduction: int, weights: Array | None = None) -> Array:
    if reduction != _MEAN:
        return np.sum(values) if reduction == _SUM else values
    # PyTorch's mean of no labels is NaN, which would cost a client its whole update.
    return ft.ops.divide_no_nan(
        np.sum(values), cast(values.size, values.dtype) if weights is None else np.sum(weights)
    )


def _classes_last(x: Array) -> Array:
    return np.moveaxis(x, 1, -1) if x.ndim > 1 else x


def _nll(log_p: Array, y: Array, weight: Array, reduction: int, ignore_index: int) -> Array:
    values, weights = class_losses(_classes_last(log_p), y, weight, ignore_index)
    return _reduced(values, reduction, weights)


def _cross_entropy(
    x: Array, y: Array, weight: Array, reduction: int, ignore_index: int, smoothing: float
) -> Array:
    log_p = ft.ops.log_softmax(_classes_last(x))
    if y.dtype.kind == "f":
        return _reduced(soft_losses(log_p, _classes_last(y), weight, smoothing), reduction)
    values, weights = class_losses(log_p, y, weight, ignore_index, smoothing)
    return _reduced(values, reduction, weights)


def _binary(p: Array, y: Array, weight: Any, reduction: int) -> Array:
    def log(p: Array) -> Array:
        return np.where(p > 0, np.log(np.where(p > 0, p, 1)), -100)  # PyTorch's floor.

    return _reduced(scale_and_shift(-y * log(p) - (1 - y) * log(1 - p), weight, None), reduction)


def _binary_with_logits(x: Array, y: Array, weight: Array, pos_weight: Array, reduction: int) -> Array:
    return _reduced(binary_losses(x, y, weight, pos_weight), reduction)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _nll),
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": _binary_with_logits,
    "cross_entropy_loss": _cross_entropy,
    "l1_loss": lambda x, y, reduction: _reduced(np.abs(x - y), reduction),
    "mse_loss": lambda x, y, reduction: _reduced(np.square(x - y), reduction),
}
