"""Checks of arguments that several managers share."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.containers import describe
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError


def check_integer(name: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python int."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise FedtypesTypeError(f"`{name}` must be an integer, found {value!r}")
    if least is not None and value < least:
        raise FedtypesValueError(f"`{name}` must be at least {least}, found {value}")
    return int(value)


def check_path(name: str, value: Any) -> Path:
    """`value` as an absolute path, which a later change of directory does not move."""
    if not isinstance(value, str | os.PathLike):
        raise FedtypesTypeError(f"`{name}` must be a path, found {describe(value)}")
    if value == "":
        raise FedtypesValueError(f"`{name}` must not be empty")
    return Path(value).absolute()
