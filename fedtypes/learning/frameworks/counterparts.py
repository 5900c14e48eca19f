"""fedtypes' own losses and metrics for those of Keras."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import attrs

from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import losses, metrics

# The values at which settings that fedtypes lacks change nothing. Any other such setting must be unset.
_NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "axis": (-1,),
    "summation_method": ("interpolation",),
}


def of_loss(loss: Any) -> Any:
    """The counterpart of a framework's loss. Anything else stands for itself."""
    return _of_keras(loss, losses) if _framework(loss) else loss


def of_metrics(given: Any) -> Any:
    """Likewise for a list of metrics."""
    if not isinstance(given, list | tuple):
        return given
    return [_of_keras(metric, metrics) if _framework(metric) else metric for metric in given]


def _framework(thing: Any) -> str | None:
    modules = [getattr(thing, "__module__", None) or "", *(base.__module__ for base in type(thing).__mro__)]
    return next((name for name in ("keras", "torch") if any(m.split(".")[0] == name for m in modules)), None)


def _own_name(thing: Any) -> str | None:
    """The name of one of Keras's own classes or functions, and None for a user's subclass."""
    is_own = thing.__module__.split(".")[0] == "keras" and not isinstance(thing, type)
    return getattr(thing, "__name__", type(thing).__name__) if is_own else None


def _of_keras(thing: Any, namespace: ModuleType) -> Any:
    name = _own_name(thing)
    if name not in namespace.__all__ or not attrs.has(own_class := getattr(namespace, name or "")):
        raise _no_counterpart(thing)
    fields, config = attrs.fields_dict(own_class).keys(), thing.get_config()
    if config.get("reduction") not in (None, *losses.REDUCTIONS):
        raise _no_counterpart(thing, f" with reduction={config['reduction']!r}")
    settings = {key: value for key, value in config.items() if key in fields and value is not None}
    _check_neutral(
        thing, {key: config[key] for key in config.keys() - {"name", "dtype", "num_labels", *fields}}
    )
    return own_class(**settings)


def _check_neutral(thing: Any, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None and value not in _NEUTRAL_SETTINGS.get(name, ()):
            raise _no_counterpart(thing, f" with {name}={value!r}")


def _no_counterpart(thing: Any, detail: str = "") -> FedtypesValueError:
    name = getattr(thing, "__name__", type(thing).__name__)
    hint = "use one from `ft.learning`, or write it in NumPy as a function of labels and predictions"
    return FedtypesValueError(f"fedtypes has no counterpart of {name}{detail}", hint=hint)
