"""Parts: tables whose `kind` names a maker, and whose other keys are its keyword arguments.

`resolve` checks the keys and fills in defaults, without running anything. `build` makes the object.
"""

import contextlib
import datetime
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedtypes.core.checks import choices
from fedtypes.core.errors import FedtypesError
from fedtypes.simulation.experiments.config.catalogue import kinds_for, takes_function
from fedtypes.simulation.experiments.config.imports import IMPORT_PATH, import_callable, keywords_of
from fedtypes.simulation.experiments.config.keys import join
from fedtypes.simulation.experiments.config.toml import Table, config_error, inline
from fedtypes.simulation.experiments.config.torch_model import torch_model

# The run gives these to each maker that takes them. A config may give the second lot itself.
_RESERVED = ("model", "input_type", "labels", "population", "client_settings", "attack", "dataset_epochs")
_SUPPLIED = ("seed", "num_clients", "num_classes", "clients_per_round", "noise_multiplier")


def resolve(value: Any, path: str) -> Any:
    """The value at the dotted key `path`, with each part in it checked and spelled out."""
    if isinstance(value, list):
        return [resolve(item, join(path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if _is_function(value, path):
        import_callable(value, path)
    elif isinstance(value, str) and kinds_for(_key(path)):
        value = {"kind": value}
    if not _is_part(value, path):
        return value
    arguments = {name: item for name, item in value.items() if name != "kind"}
    kinds = kinds_for(_key(path))
    if "kind" not in value and len(kinds) != 1:
        raise config_error(
            f"`{path}` needs a `kind`", f"choose from {', '.join(kinds)}, or write module:name"
        )
    kind = value.get("kind", next(iter(kinds), None))
    return {"kind": kind, **resolve_arguments(maker(kind, path), arguments, path, is_own_code=":" in kind)}


def resolve_arguments(
    function: Callable[..., Any], given: Table, path: str, *, is_own_code: bool = False
) -> Table:
    """`given` with the defaults of `function`, in the order of its parameters.

    The user's own code may mean anything by its keywords, so for it text is never short for a part.
    """
    parameters, takes_any = keywords_of(function)
    known = [name for name in parameters if name not in _RESERVED or is_own_code or not path]
    for name, value in given.items():
        if name not in known and not takes_any:
            hint = choices(name, known) if known else f"`{path}` takes no settings"
            raise config_error(f"there is no key `{join(path, name)}`", hint)
        _check_like(parameters.get(name), value, join(path, name))
    defaults = {
        name: default
        for name, default in parameters.items()
        if type(default) in (bool, int, float, str) and name not in (_SUPPLIED if path else ())
    }
    merged = defaults | {
        name: value if is_own_code and _is_text(value) else resolve(value, join(path, name))
        for name, value in given.items()
    }
    return {name: merged[name] for name in [*known, *given] if name in merged}


def build(value: Any, path: str, supplied: Mapping[str, Any]) -> Any:
    """The object that a resolved value describes. Makers take what they want of `supplied`."""
    if isinstance(value, list):
        return [build(item, join(path, str(index)), supplied) for index, item in enumerate(value)]
    if _is_function(value, path):
        return import_callable(value, path)
    if not _is_part(value, path):
        return value
    function = maker(value["kind"], path)
    parameters, _ = keywords_of(function)
    arguments = {name: item for name, item in supplied.items() if name in parameters}
    arguments |= {
        name: build(item, join(path, name), supplied) for name, item in value.items() if name != "kind"
    }
    for name, default in parameters.items():
        if default is inspect.Parameter.empty and name not in arguments:
            raise config_error(f"`{path}` of the kind {value['kind']!r} needs `{name}`")
    with blaming(path, is_own_code=":" in value["kind"] or function is torch_model):
        return function(**arguments)


@contextlib.contextmanager
def blaming(path: str, *, is_own_code: bool = False) -> Iterator[None]:
    """Adds the place in the config to an error. A fault in the user's code keeps its traceback."""
    try:
        yield
    except FedtypesError as error:
        error.message = f"{path}: {error.message}"
        raise
    except (TypeError, ValueError) as error:
        if is_own_code:
            raise
        raise config_error(f"{path}: {error}") from error


def maker(kind: Any, path: str) -> Callable[..., Any]:
    """The function or class that `kind` names at that key."""
    kinds = kinds_for(_key(path))
    if isinstance(kind, str) and IMPORT_PATH.fullmatch(kind):
        return import_callable(kind, path)
    if not isinstance(kind, str) or kind not in kinds:
        hint = choices(str(kind), kinds) if kinds else "write module:name"
        raise config_error(f"`{path}` has no kind {inline(kind)}", hint)
    return kinds[kind]


def nested_parts(value: Any) -> Iterator[Table]:
    """A part, and all parts inside it."""
    if isinstance(value, dict) and "kind" in value:
        yield value
        for item in value.values():
            yield from nested_parts(item)


def _key(path: str) -> str:
    """The last name in a path. The items of a list go by the list's, and a warm-up's schedule by its own."""
    names = [name for name in path.split(".") if not name.isdecimal()]
    return names[-2] if names[-1] == "schedule" and path.endswith("_fn.schedule") else names[-1]


def _is_text(value: Any) -> bool:
    return all(map(_is_text, value)) if isinstance(value, list) else isinstance(value, str)


def _is_function(value: Any, path: str) -> bool:
    return isinstance(value, str) and takes_function(_key(path)) and bool(IMPORT_PATH.fullmatch(value))


def _is_part(value: Any, path: str) -> bool:
    """Any other table is plain data, such as dtypes by column, where a column may be called `kind`."""
    if not isinstance(value, dict):
        return False
    return bool(kinds_for(_key(path))) or bool(IMPORT_PATH.fullmatch(str(value.get("kind"))))


def _check_like(default: Any, value: Any, path: str) -> None:
    """Python would take the text "false" for true, and fail far from the cause on the text "0.1"."""
    if isinstance(default, bool) and not isinstance(value, bool):
        raise config_error(f"`{path}` must be true or false, found {inline(value)}")
    if type(default) in (int, float) and isinstance(value, str | bool):
        raise config_error(f"`{path}` must be a number, found {inline(value)}")
