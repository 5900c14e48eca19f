"""Checks of the arguments that builders and factories take."""

import math
import numbers
from typing import Any

from fedtypes.core.errors import FedtypesTypeError
from fedtypes.learning import validation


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
    low, high = map(float, interval[1:-1].split(","))
    closed_ends = [end for end, bracket in ((low, interval[0]), (high, interval[-1])) if bracket in "[]"]
    wanted = f"a number in {interval}"
    validation.check_number(f"`{name}`", value, wanted, lambda x: low < x < high or x in closed_ends)


def check_integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
    """Raises unless `value` is an integer from `least` to `most`."""
    wanted = "an integer" + f" from {least}" * math.isfinite(least) + f" up to {most}" * math.isfinite(most)
    validation.check_number(f"`{name}`", value, wanted, lambda n: least <= n <= most, numbers.Integral)


def number_in(interval: str) -> Any:
    """`check_number` as the validator of an attrs field."""
    return lambda _, field, value: check_number(field.name, value, interval)


def integer_in(least: float = -math.inf, most: float = math.inf) -> Any:
    """`check_integer` as the validator of an attrs field."""
    return lambda _, field, value: check_integer(field.name, value, least, most)
