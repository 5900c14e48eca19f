"""A config that is given as a dict."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtypes.core.containers import describe
from fedtypes.simulation.experiments.config.keys import join
from fedtypes.simulation.experiments.config.toml import config_error


def as_toml_value(value: Any, path: str) -> Any:
    """What a TOML file would hold for it, since a run's folder must be able to repeat the run.

    A key that is None is left out, and a function or a class becomes its import path.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(k): as_toml_value(x, join(path, str(k))) for k, x in value.items() if x is not None}
    if isinstance(value, list | tuple | range):
        return [as_toml_value(item, join(path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool | int | float | str):
        return value
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if callable(value) and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    hint = 'describe an object as `{"kind": ..., ...}`, and define a function at the top level of a module'
    raise config_error(f"`{path}` must be a number, text, a list or a dict, found {describe(value)}", hint)
