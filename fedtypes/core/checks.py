"""Checks of the plain arguments that users give: a wrong kind is a TypeError, a wrong value a ValueError."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fedtypes.core.containers import describe, suggestion
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.signatures import signature_of

T = TypeVar("T")
_MOST_CHOICES = 20


def check_instance(name: str, value: Any, kind: type, hint: str | None = None) -> None:
    """Raises unless `value` is a `kind`."""
    if not isinstance(value, kind):
        raise FedtypesTypeError(f"`{name}` must be a {kind.__name__}, found {value!r}", hint=hint)


def check_function(name: str, value: Any, argument: str, hint: str | None = None) -> None:
    """Raises unless `value` is a function, and no class, that can be called with the one `argument`."""
    fits = callable(value) and not isinstance(value, type)
    try:
        signature_of(value).bind(argument)
    except TypeError:
        fits = False
    except ValueError:  # Some built-in functions do not tell their parameters.
        pass
    if not fits:
        raise FedtypesTypeError(f"`{name}` must be a function of {argument}, found {value!r}", hint=hint)


def check_integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """`value` as a Python int, which must lie from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise FedtypesTypeError(f"`{name}` must be an integer, found {value!r}")
    if not least <= int(value) <= most:
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise FedtypesValueError(f"`{name}` must be {wanted}, found {value}")
    return int(value)


def check_number(name: str, value: Any, interval: str = "(-inf, inf)") -> float:
    """`value` as a Python float, which must lie in an interval such as `"[0, 1)"`."""
    message = f"`{name}` must be a number in {interval}, found {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FedtypesTypeError(message)
    number, (low, high) = float(value), map(float, interval[1:-1].split(","))
    is_closed_end = (interval[0], number) == ("[", low) or (interval[-1], number) == ("]", high)
    if not (low < number < high or is_closed_end):
        raise FedtypesValueError(message)
    return number


def check_path(name: str, value: Any) -> Path:
    """`value` as an absolute path, which a later change of directory does not move."""
    if not isinstance(value, str | os.PathLike):
        raise FedtypesTypeError(f"`{name}` must be a path, found {describe(value)}")
    if value == "":
        raise FedtypesValueError(f"`{name}` must not be empty")
    return Path(value).absolute()


def integer_in(least: float = -math.inf, most: float = math.inf) -> Any:
    """`check_integer` as the validator of an attrs field."""
    return lambda _, field, value: check_integer(field.name, value, least, most)


def number_in(interval: str) -> Any:
    """`check_number` as the validator of an attrs field."""
    return lambda _, field, value: check_number(field.name, value, interval)


def check_choice(name: Any, known: Iterable[str], what: str) -> str:
    """`name`, which must be one of the `known`."""
    return look_up({each: each for each in known}, name, what)


def look_up(table: Mapping[str, T], name: Any, what: str) -> T:
    """The entry of `table` called `name`, or an error that suggests one."""
    if isinstance(name, str) and name in table:
        return table[name]
    raise FedtypesValueError(f"there is no {what} {name!r}", hint=choices(str(name), table))


def choices(name: str, known: Iterable[str]) -> str:
    """The hint for a name that is not among the `known`: the nearest one, or else a list."""
    names = list(known)
    listed = ", ".join(map(repr, names[:_MOST_CHOICES])) + ", ..." * (len(names) > _MOST_CHOICES)
    return suggestion(name, names) or f"choose from {listed}"
