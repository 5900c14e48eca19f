"""PyTorch's losses, and losses written in PyTorch, as those of fedtypes."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

import fedtypes as ft
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.opaque.probing import with_size
from fedtypes.core.signatures import signature_of
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of
from fedtypes.learning import labels, losses
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.frameworks import samples, trials
from fedtypes.learning.frameworks.aten.rules.losses import class_losses, soft_losses
from fedtypes.learning.frameworks.source import NativeForward, Unconvertible
from fedtypes.learning.frameworks.torch import effects
from fedtypes.learning.frameworks.torch.source import TorchSource
from fedtypes.learning.outputs import Kind, Misfit, Outputs
from fedtypes.learning.weights import ModelWeights

nn, functional = torch.nn, torch.nn.functional

_CLASSES_OF_FUNCTIONS = {
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.l1_loss: nn.L1Loss,
    functional.mse_loss: nn.MSELoss,
    functional.nll_loss: nn.NLLLoss,
}
# A function whose first parameter has such a name takes the labels first, as one written in NumPy does.
_NAMES_OF_LABELS = {"label", "labels", "target", "targets", "y", "y_true"}
# These show PyTorch's order even in a function that would run in NumPy too, where `(x, y)` shows none.
_NAMES_OF_PREDICTIONS = {"input", "inputs", "logits", "out", "output", "outputs", "scores"}
_NAMES_OF_PREDICTIONS |= {"pred", "preds", "prediction", "predictions", "y_hat", "y_pred"}
_WRITE_IT_IN_NUMPY = (
    "use a loss from `ft.learning`, or write it in NumPy as a function of labels and predictions"
)


def is_built_in(loss: Any) -> bool:
    """Whether a loss is one of fedtypes' or PyTorch's own, which all take one array of predictions."""
    return getattr(loss, "__module__", None) in (losses.__name__, nn.MSELoss.__module__, functional.__name__)


def of_loss(loss: Any, source: TorchSource, input_type: Any) -> Any:
    """The native form of a loss for the predictions of `source`. Others than PyTorch's stay as they are."""
    if (
        not callable(loss)
        or isinstance(loss, type | losses.Loss)
        or type(loss).__module__.startswith("keras")
    ):
        return loss
    loss = next((kind() for function, kind in _CLASSES_OF_FUNCTIONS.items() if function is loss), loss)
    if type(loss).__module__ == nn.MSELoss.__module__ and getattr(loss, "reduction", "") == "sum":
        raise FedtypesValueError(
            f"fedtypes has no counterpart of {type(loss).__name__} with reduction='sum'",
            hint="a loss is reported as a mean: take the default, and scale the learning rate",
        )
    if (counterpart := _counterpart(loss)) is not None:
        return counterpart
    layout = BatchLayout.of(input_type)
    output_type, x = trials.try_out(source, layout.x_type)
    if not isinstance(loss, nn.Module):
        in_numpy = _with_labels_first(loss)
        if _traces(in_numpy, layout.y_type, output_type.predictions):
            return in_numpy
    # With gradients, so that a tensor that a hook hands to the loss shows where it came from.
    predictions = source.run(source.weights, x, False, 0, lambda p, _: p)[0].predictions
    return _exported(loss, predictions, output_type.predictions, x, layout)


def _counterpart(loss: Any) -> losses.Loss | None:
    """A native loss, which lines labels of `[?]` up with `[?,1]`, and tells metrics which are ignored."""
    kind = type(loss)
    if not isinstance(loss, nn.Module) or getattr(loss, "reduction", "") != "mean" or loss._forward_hooks:
        return None
    weight, pos_weight = (_to_array(getattr(loss, name, None)) for name in ("weight", "pos_weight"))
    if kind in (nn.CrossEntropyLoss, nn.NLLLoss):
        smoothing = getattr(loss, "label_smoothing", 0.0)
        return _ClassLoss(kind is nn.CrossEntropyLoss, weight, loss.ignore_index, smoothing)
    if kind in (nn.BCELoss, nn.BCEWithLogitsLoss) and weight is None and np.ndim(pos_weight) < 2:
        positive = None if pos_weight is None else pos_weight.squeeze().tolist()
        return losses.BinaryCrossentropy(from_logits=kind is nn.BCEWithLogitsLoss, pos_weight=positive)
    return {nn.L1Loss: losses.MeanAbsoluteError(), nn.MSELoss: losses.MeanSquaredError()}.get(kind)


def _to_array(tensor: Any) -> Any:
    return None if tensor is None else np.array(tensor.tolist())


@attrs.frozen(eq=False)
class _ClassLoss(losses.Loss):
    """`CrossEntropyLoss` for class labels or probabilities, or without `from_logits` `NLLLoss`."""

    from_logits: bool
    weight: np.ndarray | None
    ignore_index: int
    label_smoothing: float

    def _is_soft(self, y_true: Array) -> bool:
        return self.from_logits and y_true.dtype.kind == "f"

    def _class_weights(self, scores: Array) -> Array | None:
        if self.weight is not None and self.weight.shape != dims_of(scores)[-1:]:
            raise FedtypesValueError(
                f"the loss has {self.weight.size} weights for {scores.shape[-1]} classes"
            )
        return None if self.weight is None else self.weight.astype(scores.dtype)

    def _kept_labels(self, y_true: Array, y_pred: Array) -> Array | None:
        if self._is_soft(y_true):
            return None
        return (
            labels.class_labels(y_true, _classes_last(y_pred, y_true)).astype(np.int64) != self.ignore_index
        )

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return self._losses_and_weights(y_true, y_pred)[0]

    def _losses_and_weights(self, y_true: Array, y_pred: Array) -> tuple[Array, Array | None]:
        scores = _classes_last(y_pred, y_true)
        weight = self._class_weights(scores)
        if self.from_logits and weight is None and not self._is_soft(y_true):
            return losses.SparseCategoricalCrossentropy(True, self.ignore_index, self.label_smoothing).call(
                y_true, scores
            ), None
        log_p = ft.ops.log_softmax(scores) if self.from_logits else scores
        if self._is_soft(y_true):
            y = np.moveaxis(labels.targets(y_true, y_pred), 1, -1)
            return soft_losses(log_p, y, weight, self.label_smoothing), None
        y = labels.class_labels(y_true, scores)
        return class_losses(log_p, y, weight, self.ignore_index, self.label_smoothing)

    def sums(
        self, y_true: Array, y_pred: Array, mask: Array | None = None, *, sample_weight: Array | None = None
    ) -> labels.MeanSums:
        values, weights = self._losses_and_weights(y_true, y_pred)
        total = labels.MeanSums.of(values, mask, sample_weight).total
        if self.weight is None or weights is None:
            return labels.MeanSums(total, labels.MeanSums.of(values, mask).size)
        return labels.MeanSums(total, labels.MeanSums.of(weights, mask).total)

    def _misfit(self, outputs: Outputs) -> Misfit | None:
        if not self.from_logits and outputs.kind not in (None, Kind.LOGARITHMS):
            hint = "end the module with `log_softmax`, or give its scores to `CrossEntropyLoss`"
            return Misfit(f"takes log-probabilities, and the model gives {outputs.kind}", hint)
        return (outputs.read_as_classes() if len(outputs.shape) < 3 else None) or outputs.read_as(
            from_logits=True
        )


def _classes_last(scores: Array, y: Array) -> Array:
    """PyTorch has the classes on axis 1. Language models have them last, which counts if only that fits."""
    shape, steps = dims_of(scores), dims_of(y)[1:]

    def fits(others: Any) -> bool:
        return [n if isinstance(n, int) else None for n in others] == [
            n if isinstance(n, int) else None for n in steps
        ]

    if len(shape) < 3 or (y.dtype.kind != "f" and fits(shape[1:-1]) and not fits(shape[2:])):
        return scores
    return np.moveaxis(scores, 1, -1)


def _parameter_names(loss: Any) -> list[str]:
    try:
        return list(signature_of(getattr(loss, "forward", loss)).parameters)
    except ValueError:  # A builtin.
        return []


def _with_labels_first(loss: Callable[..., Any]) -> Callable[..., Any]:
    """`loss`, with its arguments exchanged if their names say that it takes the predictions first."""
    first, second, *_ = *_parameter_names(loss), "", ""
    takes_labels_second = second in _NAMES_OF_LABELS - {"y"} and first not in _NAMES_OF_LABELS
    if first in _NAMES_OF_PREDICTIONS or takes_labels_second:
        return lambda y_true, y_pred: loss(y_pred, y_true)
    return loss


def _untold() -> Any:
    """For trials of a loss. The model says once what is wrong with it, and lines its labels up."""
    return warnings.catch_warnings(action="ignore", category=ft.FedtypesWarning)


def _traces(loss: Callable[..., Any], y_type: ft.Type, predictions_type: ft.Type) -> bool:
    try:
        with _untold():
            ft.numpy_computation(lambda y, predictions: loss(y, predictions), y_type, predictions_type)
    except Exception:  # The user's code, which may raise anything on arrays that it was not written for.
        return False
    return True


class _LossModule(torch.nn.Module):  # type: ignore[misc]
    """A loss as a module. The gradient for `scale`, which is 1, lets the trial compare backward passes."""

    def __init__(self, loss: Any, dtype: Any) -> None:
        super().__init__()
        self.loss, self.scale = loss, nn.Parameter(torch.from_numpy(np.ones((), dtype)))
        names = _parameter_names(loss)
        self._is_labels_first = (
            len(names) > 1 and names[0] in _NAMES_OF_LABELS and names[1] not in _NAMES_OF_LABELS
        )

    def forward(self, predictions: Any, y: Any) -> Any:
        predictions = ft.tree_map(lambda p: p * self.scale if p.is_floating_point() else p, predictions)
        y = ft.tree_map(
            lambda leaf: leaf if leaf.is_floating_point() or leaf.dtype == torch.bool else leaf.long(), y
        )
        return self.loss(y, predictions) if self._is_labels_first else self.loss(predictions, y)


@attrs.frozen(eq=False)
class _ExportedLoss(losses.Loss):
    """A loss that was written in PyTorch, in native operations."""

    forward: NativeForward
    weights: ModelWeights

    def call(self, y_true: Array, y_pred: Array) -> Array:
        weights = ft.tree_map(ft.ops.asarray, self.weights)
        return self.forward(weights, (y_pred, y_true), True, ft.ops.random.key(0)).predictions


def _exported(loss: Any, predictions: Any, predictions_type: ft.Type, x: Any, layout: BatchLayout) -> Any:
    name = getattr(loss, "__name__", type(loss).__name__)
    sample = predictions, _labels_for(x, layout)
    floats = [leaf.dtype for leaf in ft.tree_leaves(predictions) if leaf.dtype.kind == "f"]
    module = _LossModule(loss, floats[0] if floats else np.float32)
    source, types = TorchSource(module), ft.to_type((predictions_type, layout.y_type))
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            # PyTorch only warns when it broadcasts labels of `[n]` against predictions of `[n, 1]`.
            warnings.filterwarnings("error", "Using a target size")
            result = source.forward_pass(sample)
    except Exception as error:  # The user's code, which may raise anything.
        if not isinstance(loss, nn.Module) and not _mentions_torch(loss):
            return loss  # The model will say what is wrong with it as a function in NumPy.
        hint = "a loss in PyTorch takes the predictions and the labels, and one in NumPy the labels first"
        cause = f"{type(error).__name__}: {getattr(error, 'message', error)}"
        raise FedtypesTypeError(f"the loss {name} fails on {types}: {cause}", hint=hint) from error
    try:
        if sum(hasattr(node, "variable") for node in effects.autograd_nodes(result)) > 1:
            raise Unconvertible("it uses parameters or activations besides the predictions: return those too")
        native = source.convert_at(sample, types)
        with _untold():
            trials.check_conversion(source, native, types, sample)
            if trials.Trial(source, native, types).is_random():
                raise Unconvertible("it draws random numbers")
    except Unconvertible as reason:
        raise FedtypesValueError(
            f"the loss {name} cannot be converted: {reason.message}", hint=_WRITE_IT_IN_NUMPY
        ) from reason
    return _ExportedLoss(native, source.weights)


def _labels_for(x: Any, layout: BatchLayout) -> Any:
    """Labels of 0 and 1, or between those, whose unknown sizes are those of the inputs `x`."""
    size = len(ft.tree_leaves(x)[0])
    return ft.tree_map(np.abs, samples.made_up(with_size(layout.y_type, size)))


def _mentions_torch(function: Any) -> bool:
    function = getattr(function, "func", function)  # That of a `functools.partial`.
    found = inspect.getclosurevars(function) if inspect.isfunction(function) else None
    things = [
        function,
        *(found.globals.values() if found else ()),
        *(found.nonlocals.values() if found else ()),
    ]
    homes = (
        thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", "") for thing in things
    )
    return any(str(home).split(".")[0] == "torch" for home in homes)
