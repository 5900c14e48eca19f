"""Checks what users give to `Model`, and brings it into the form that a model holds."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.shared import find_shared, is_immutable, is_shared, read_only_copy, share
from fedtypes.core.signatures import signature_of
from fedtypes.core.tensor.array import Array
from fedtypes.learning.losses import Loss
from fedtypes.learning.metrics import Metric
from fedtypes.learning.scoring import LossFunction
from fedtypes.learning.weights import ModelWeights, names_from_paths


def to_weights(given: Any) -> ModelWeights:
    """Read-only arrays. Large ones are immutable, and the non-trainable among them are also shared."""

    def own(leaf: Array) -> np.ndarray:
        array = np.asarray(leaf, ft.type_from_tensors(leaf).dtype)
        return array if is_immutable(array) and find_shared(array) is None else read_only_copy(array)

    def own_or_shared(leaf: Array) -> np.ndarray:
        array = share(np.asarray(leaf, ft.type_from_tensors(leaf).dtype))
        return array if is_shared(array) else own(array)

    parts = given if isinstance(given, ModelWeights) else ModelWeights(given)
    weights = ModelWeights(ft.tree_map(own, parts.trainable), ft.tree_map(own_or_shared, parts.non_trainable))
    if any(leaf.dtype.kind != "f" for leaf in ft.tree_leaves(weights.trainable)):
        raise FedtypesTypeError(
            f"trainable weights must be floats, found {ft.type_from_tensors(weights.trainable)}"
        )
    return weights


def to_names(given: ModelWeights | None, weights: ModelWeights) -> ModelWeights:
    names: ModelWeights = (
        names_from_paths(weights) if given is None else ft.tree_map(lambda _, name: name, weights, given)
    )
    _check_distinct(ft.tree_leaves(names), "weights")
    return names


def to_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    try:
        signature_of(forward).bind(None, None, training=False, key=None)
    except TypeError:
        raise FedtypesTypeError("the forward pass must take `(weights, batch, *, training, key)`") from None
    return forward


def to_loss(loss: Any) -> Loss | LossFunction:
    if isinstance(loss, type) or not callable(loss):
        raise FedtypesTypeError(
            f"expected a loss, found {loss!r}", hint="write `losses.MeanSquaredError()` or the like"
        )
    checked: LossFunction = loss
    return checked


def to_metrics(metrics: Any) -> tuple[Metric, ...]:
    if not isinstance(metrics, list | tuple | None) or not all(isinstance(m, Metric) for m in metrics or ()):
        hint = (
            "write `[metrics.SparseCategoricalAccuracy()]`, or wrap a function in `metrics.MeanMetricWrapper`"
        )
        raise FedtypesTypeError(f"expected a list of metrics, found {metrics!r}", hint=hint)
    _check_distinct(["loss", "num_examples", *(metric.name for metric in metrics or ())], "metrics")
    return tuple(metrics or ())


def _check_distinct(names: list[str], what: str) -> None:
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise FedtypesValueError(f"two {what} are called {repeated!r}", hint="give one of them another name")
