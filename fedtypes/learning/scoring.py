"""Fits a loss and metrics to a model's outputs and batches, and warns of what does not fit."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.errors import Code, warn
from fedtypes.core.graph.nodes import Graph, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.types.leaves import replace_leaves
from fedtypes.learning import labels
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.losses import Loss
from fedtypes.learning.metrics import MeanMetricWrapper, Metric
from fedtypes.learning.outputs import Kind, Outputs

LossFunction = Callable[[Array, Array], Array]
_ROWS = 1009  # A size that no other axis of a model is likely to have.


@attrs.frozen
class _FunctionLoss(Loss):
    function: LossFunction

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return self.function(y_true, y_pred)


@attrs.frozen
class _Part:
    """A loss or metric, whether its labels need a last axis of 1 added or removed, and whether it weighs."""

    scorer: Loss | Metric
    realigns: bool = False
    weighs: bool = False

    def sums(self, y: Any, predictions: Any, mask: Array | None, weights: Array | None = None) -> Any:
        if self.realigns:
            y = y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y[..., None]
        if self.weighs:
            return self.scorer.sums(y, predictions, mask, sample_weight=weights)
        return self.scorer.sums(y, predictions, mask)

    @property
    def title(self) -> str:
        if isinstance(self.scorer, Metric):
            return f"the metric {self.scorer.name!r}"
        named: Any = getattr(self.scorer, "function", self.scorer)
        name = getattr(named, "__name__", type(named).__name__)
        return "the loss" if name.startswith("_") else f"the loss {name}"


@attrs.frozen
class Scorer:
    """A model's loss and metrics. Their `targets` are a batch's labels, then any sample weights."""

    _loss: Loss
    _parts: dict[str, _Part]

    @staticmethod
    def fit(
        loss: Loss | LossFunction,
        metrics: Sequence[Metric],
        layout: BatchLayout,
        predictions: ft.Type,
        kind: Kind | None,
    ) -> "Scorer":
        """For `predictions` of that type and kind."""
        loss = loss if isinstance(loss, Loss) else _FunctionLoss(loss)
        parts = {"loss": _Part(loss), **{metric.name: _Part(metric) for metric in metrics}}
        if isinstance(predictions, ft.TensorType) and predictions.shape:
            _warn_of_misfits(parts, Outputs(kind, tuple(predictions.shape)))
        return Scorer(loss, {name: _fitted(part, layout, predictions) for name, part in parts.items()})

    def sums(
        self, targets: Sequence[Any], predictions: Any, mask: Array | None, *names: str
    ) -> dict[str, Any]:
        """The unfinalized loss and metrics, or only those that are named."""
        y, weights = targets[0], None
        mask = labels.both(mask, self._loss._kept_labels(y, predictions))
        if any(part.weighs for part in self._parts.values()):
            weights = targets[1][..., 0] if targets[1].ndim == 2 and targets[1].shape[1] == 1 else targets[1]
            check((weights >= 0) & (weights < np.inf), "a `sample_weight` is negative or not finite")
        return {name: self._parts[name].sums(y, predictions, mask, weights) for name in names or self._parts}


def _warn_of_misfits(parts: dict[str, _Part], outputs: Outputs) -> None:
    for name, part in parts.items():
        if misfit := part.scorer._misfit(outputs):
            warn(f"{part.title} {misfit.problem}", Code.MISFIT, hint=misfit.hint)
        if name == "loss":
            outputs = outputs._replace(are_logits=bool(getattr(part.scorer, "from_logits", False)))


def _fitted(part: _Part, layout: BatchLayout, predictions: ft.Type) -> _Part:
    y, *weights = layout.target_types
    is_built_in = type(part.scorer).__module__ in (Loss.__module__, Metric.__module__)
    if isinstance(y, ft.TensorType) and (not is_built_in or isinstance(part.scorer, MeanMetricWrapper)):
        part = _lined_up(part, y, predictions)
    if not weights:
        return part
    weighing = attrs.evolve(part, weighs=True)
    column: Any = weights[0]
    flat = ft.TensorType(column.dtype, [None]) if getattr(column, "shape", ())[1:] == (1,) else column
    if isinstance(trial := _trace(weighing, y, predictions, flat), Graph):
        return weighing
    hint = "it must give a value for each weight, and a `sums` of your own must take `sample_weight=`"
    warn(f"{part.title} ignores `sample_weight`: {getattr(trial, 'message', trial)}", Code.UNUSED, hint=hint)
    return part


def _lined_up(part: _Part, y: ft.TensorType, predictions: ft.Type) -> _Part:
    """Pairs of examples are a mistake of broadcasting if they are gone once the labels change their rank."""
    if not _pairs_examples(_trace(part, *_with_rows(y, predictions))):
        return part
    realigned = attrs.evolve(part, realigns=True)
    trial = _trace(realigned, *_with_rows(y, predictions))
    message = f"{part.title} broadcasts labels {y} against predictions {predictions}, pairing all examples"
    hint = "give both one shape, as with `y[:, None]` or `predictions[:, 0]`"
    if isinstance(trial, Graph) and not _pairs_examples(trial):
        warn(f"{message}; the labels are lined up instead", Code.MISFIT, hint=hint)
        return realigned
    if not isinstance(trial, Graph) and {y.shape, getattr(predictions, "shape", ())} == {(None,), (None, 1)}:
        warn(message, Code.MISFIT, hint=hint)
    return part


def _with_rows(*types: ft.Type) -> list[ft.Type]:
    def resize(leaf: Any) -> ft.Type:
        return ft.TensorType(leaf.dtype, [_ROWS, *leaf.shape[1:]]) if leaf.shape else leaf

    return [replace_leaves(resize, type_) for type_ in types]


def _trace(part: _Part, *types: ft.Type) -> Graph | Exception:
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = ft.numpy_computation(lambda y, p, *weights: part.sums(y, p, None, *weights), *types)
    except (
        Exception
    ) as error:  # The user's code, which may raise anything on arrays that it was not written for.
        return error
    graph: Graph = traced._graph
    return graph


def _pairs_examples(trial: Graph | Exception) -> bool:
    types = (var.type for node in trial.walk() for var in node.outputs) if isinstance(trial, Graph) else ()
    return any(isinstance(type_, Shaped) and type_.shape.count(_ROWS) > 1 for type_ in types)
