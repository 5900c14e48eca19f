"""Checks of the settings of layers, losses, metrics and optimizers, as attrs fields."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from fedtypes.core.containers import suggestion
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError

T = TypeVar("T")


def check_number(
    name: str, value: Any, wanted: str, holds: Callable[[Any], bool], kind: type = numbers.Real
) -> None:
    """Raises unless `value` is a number of `kind` for which `holds` is true. `wanted` says so in words."""
    if isinstance(value, bool) or not isinstance(value, kind):
        raise FedtypesTypeError(f"{name} must be {wanted}, found {value!r}")
    if not holds(value):
        raise FedtypesValueError(f"{name} must be {wanted}, found {value!r}")


def to_python(value: Any) -> Any:
    """A Python number for a NumPy scalar, which would widen the arrays that it meets."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def _number_field(wanted: str, holds: Callable[[Any], bool], kind: type) -> Callable[..., Any]:
    def make(default: Any = attrs.NOTHING) -> Any:
        def validate(_: Any, field: Any, value: Any) -> None:
            if value is not None or default is not None:
                check_number(field.name, value, wanted, holds, kind)

        return attrs.field(default=default, converter=to_python, validator=validate)

    return make


# Each makes a field from its default. A default of None makes the setting optional.
count = _number_field("a positive integer", lambda n: n > 0, numbers.Integral)
non_negative = _number_field(
    "a finite number that is not negative", lambda x: 0 <= x < math.inf, numbers.Real
)
fraction = _number_field("a number in [0, 1)", lambda x: 0 <= x < 1, numbers.Real)
unit = _number_field("a number in [0, 1]", lambda x: 0 <= x <= 1, numbers.Real)


def look_up(table: Mapping[str, T], name: Any, what: str) -> T:
    """The entry of `table` called `name`, or an error that suggests one."""
    if isinstance(name, str) and name in table:
        return table[name]
    hint = suggestion(str(name), table) or f"choose from {', '.join(table)}"
    raise FedtypesValueError(f"there is no {what} {name!r}", hint=hint)
