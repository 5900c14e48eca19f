"""The functions and classes that a config names as `module:name`, and the keywords that they take."""

import pkgutil
import re
import typing
from collections.abc import Callable
from typing import Any

from fedtypes.core.checks import choices
from fedtypes.core.signatures import signature_of
from fedtypes.simulation.experiments.config.toml import config_error

IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")


def import_callable(name: str, path: str) -> Callable[..., Any]:
    """What the import path `name` stands for. `path` is its key in the config."""
    module_name, _, attribute = name.partition(":")
    try:
        found = pkgutil.resolve_name(f"{module_name}:")
    except (ModuleNotFoundError, ValueError) as error:
        hint = "modules are looked for beside the config, in the current folder and on Python's path"
        raise config_error(f"`{path}`: cannot import {module_name}: {error}", hint) from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise config_error(f"`{path}`: {module_name} has no {attribute!r}", choices(part, public))
        found = getattr(found, part)
    if not callable(found):
        raise config_error(f"`{path}`: {name} must be a function or a class, found {type(found).__name__}")
    function: Callable[..., Any] = found
    return function


def keywords_of(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """The default of each keyword of `function`, and whether it takes any other keyword too."""
    defaults: dict[str, Any] = {}
    takes_any = False
    for name, parameter in signature_of(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            if str(parameter.annotation).startswith("Unpack["):
                (options,) = typing.get_args(typing.get_type_hints(function)[name])
                defaults |= dict.fromkeys(options.__annotations__)
            else:
                takes_any = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            defaults[name] = parameter.default
    return defaults, takes_any
