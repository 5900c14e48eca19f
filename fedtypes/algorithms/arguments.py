"""Checks of the arguments that builders and factories take."""

import math
import numbers
from typing import Any

from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError


def check_instance(name: str, value: Any, kind: type, hint: str | None = None) -> None:
    """Raises unless `value` is a `kind`."""
    if not isinstance(value, kind):
        raise FedtypesTypeError(f"`{name}` must be a {kind.__name__}, found {value!r}", hint=hint)


def check_optimizer(name: str, value: Any) -> None:
    """Raises unless `value` has an optimizer's two methods."""
    if isinstance(value, type) or not all(hasattr(value, method) for method in ("initialize", "next")):
        hint = "pass the optimizer itself, as in `optimizers.build_sgdm(0.1)`"
        raise FedtypesTypeError(f"`{name}` must be an optimizer, found {value!r}", hint=hint)


def check_number(name: str, value: Any, interval: str = "(-inf, inf)") -> None:
    """Raises unless `value` is a real number in an interval such as `"[0, 1)"`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FedtypesTypeError(f"`{name}` must be a number, found {value!r}")
    low, high = map(float, interval[1:-1].split(","))
    closed_ends = [end for end, bracket in ((low, interval[0]), (high, interval[-1])) if bracket in "[]"]
    if not (low < float(value) < high or value in closed_ends):
        raise FedtypesValueError(f"`{name}` must be in {interval}, found {value}")


def check_integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
    """Raises unless `value` is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise FedtypesTypeError(f"`{name}` must be an integer, found {value!r}")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if int(value) < least else f"at most {most}"
        raise FedtypesValueError(f"`{name}` must be {limit}, found {value}")


def number_in(interval: str) -> Any:
    """`check_number` as the validator of an attrs field."""
    return lambda _, field, value: check_number(field.name, value, interval)


def integer_in(least: float = -math.inf, most: float = math.inf) -> Any:
    """`check_integer` as the validator of an attrs field."""
    return lambda _, field, value: check_integer(field.name, value, least, most)
