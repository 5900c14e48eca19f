"""`[client.settings]`: what the clients differ in, such as their number of epochs."""

from typing import Any

from fedtypes.simulation.data.settings import ById, ByShare
from fedtypes.simulation.experiments.config.imports import IMPORT_PATH, import_callable
from fedtypes.simulation.experiments.config.parts import blaming, resolve_arguments
from fedtypes.simulation.experiments.config.toml import Table, config_error, inline

_PATH = "client.settings"
_EXAMPLE = "write `{values = [1, 5], shares = [0.3, 0.7]}`, or by id `{values = {alice = 1}, default = 5}`"


def build_settings(section: Any) -> Table:
    """The `settings` of a `ClientSelection`."""
    if not isinstance(section, dict):
        hint = f"write `[{_PATH}]` above its keys"
        raise config_error(f"`{_PATH}` must be a section, found {inline(section)}", hint)
    return {name: _setting(value, f"{_PATH}.{name}") for name, value in section.items()}


def _setting(value: Any, path: str) -> Any:
    if isinstance(value, str) and IMPORT_PATH.fullmatch(value):
        return import_callable(value, path)
    if not isinstance(value, dict | list):
        return value
    values = value.get("values") if isinstance(value, dict) else None
    if not isinstance(values, dict | list):
        raise config_error(f"`{path}` needs `values`, as a list or by id, found {inline(value)}", _EXAMPLE)
    kind = ById if isinstance(values, dict) else ByShare
    arguments = resolve_arguments(kind, dict(value), path)
    with blaming(path):
        return kind(**arguments)
