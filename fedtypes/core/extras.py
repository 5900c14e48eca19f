"""Imports the dependencies that the base install leaves out."""

import importlib
from typing import Any

from fedtypes.core.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """The imported `module`, which comes with the extra named `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs `{error.name or module}`, which is not installed",
            hint=f'install it with `pip install "fedtypes[{extra}]"`',
        ) from error
