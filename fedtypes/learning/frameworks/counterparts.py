"""fedtypes' own losses and metrics for those of Keras and PyTorch."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.learning import labels, losses, metrics

# The values at which settings that fedtypes lacks change nothing. Any other such setting must be unset.
_NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "axis": (-1,),
    "ignore_index": (-100,),
    "label_smoothing": (0,),
    "reduction": ("mean", "mean_with_sample_weight", "sum_over_batch_size"),
}


@attrs.frozen
class _TorchCrossEntropy(losses.Loss):
    """PyTorch keeps the classes on axis 1, and takes either class labels or probabilities."""

    def call(self, y_true: Array, y_pred: Array) -> Array:
        logits = np.moveaxis(y_pred, 1, -1)
        if y_true.dtype.kind == "f":
            return losses.CategoricalCrossentropy(from_logits=True).call(np.moveaxis(y_true, 1, -1), logits)
        return losses.SparseCategoricalCrossentropy(from_logits=True).call(y_true, logits)


@attrs.frozen
class _TorchNegativeLogLikelihood(losses.Loss):
    def call(self, y_true: Array, y_pred: Array) -> Array:
        log_p = np.moveaxis(y_pred, 1, -1)
        return -labels.picker(y_true, log_p)(log_p)


_TORCH_LOSSES: dict[tuple[str, str], losses.Loss] = {
    ("BCELoss", "binary_cross_entropy"): losses.BinaryCrossentropy(),
    ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"): losses.BinaryCrossentropy(from_logits=True),
    ("CrossEntropyLoss", "cross_entropy"): _TorchCrossEntropy(),
    ("L1Loss", "l1_loss"): losses.MeanAbsoluteError(),
    ("MSELoss", "mse_loss"): losses.MeanSquaredError(),
    ("NLLLoss", "nll_loss"): _TorchNegativeLogLikelihood(),
}


def of_loss(loss: Any) -> Any:
    """The counterpart of a framework's loss. Anything else stands for itself."""
    framework = _framework(loss)
    return loss if framework is None else _of_keras(loss, losses) if framework == "keras" else _of_torch(loss)


def of_metrics(given: Any) -> Any:
    """Likewise for a list of metrics."""
    if not isinstance(given, list | tuple):
        return given
    return [_of_keras(metric, metrics) if _framework(metric) else metric for metric in given]


def _framework(thing: Any) -> str | None:
    modules = [getattr(thing, "__module__", None) or "", *(base.__module__ for base in type(thing).__mro__)]
    return next((name for name in ("keras", "torch") if any(m.split(".")[0] == name for m in modules)), None)


def _own_name(thing: Any) -> str | None:
    """The name of one of the framework's own classes or functions, and None for a user's subclass."""
    is_own = thing.__module__.split(".")[0] in ("keras", "torch") and not isinstance(thing, type)
    return getattr(thing, "__name__", type(thing).__name__) if is_own else None


def _of_torch(loss: Any) -> losses.Loss:
    found = next((own for names, own in _TORCH_LOSSES.items() if _own_name(loss) in names), None)
    if found is None:
        raise _no_counterpart(loss)
    names = ("weight", "pos_weight", *_NEUTRAL_SETTINGS)
    _check_neutral(loss, {name: getattr(loss, name, None) for name in names})
    return found


def _of_keras(thing: Any, namespace: ModuleType) -> Any:
    name = _own_name(thing)
    if name not in namespace.__all__ or not attrs.has(own_class := getattr(namespace, name or "")):
        raise _no_counterpart(thing)
    fields, config = attrs.fields_dict(own_class).keys() - {"reduction"}, thing.get_config()
    settings = {key: value for key, value in config.items() if key in fields and value is not None}
    _check_neutral(thing, {key: config[key] for key in config.keys() - {"name", "dtype", *fields}})
    return own_class(**settings)


def _check_neutral(thing: Any, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None and value not in _NEUTRAL_SETTINGS.get(name, ()):
            raise _no_counterpart(thing, f" with {name}={value!r}")


def _no_counterpart(thing: Any, detail: str = "") -> FedtypesValueError:
    name = getattr(thing, "__name__", type(thing).__name__)
    hint = "use one from `ft.learning`, or write it in NumPy as a function of labels and predictions"
    return FedtypesValueError(f"fedtypes has no counterpart of {name}{detail}", hint=hint)
