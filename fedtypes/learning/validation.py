"""The numeric settings of layers, losses, metrics and optimizers, as attrs fields."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedtypes.core.checks import integer_in, number_in


def to_python(value: Any) -> Any:
    """A Python number for a NumPy scalar, which would widen the arrays that it meets."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def _field_maker(validator: Any) -> Callable[..., Any]:
    def make(default: Any = attrs.NOTHING) -> Any:
        check = attrs.validators.optional(validator) if default is None else validator
        return attrs.field(default=default, converter=to_python, validator=check)

    return make


# Each makes a field from its default. A default of None makes the setting optional.
count = _field_maker(integer_in(1))
non_negative = _field_maker(number_in("[0, inf)"))
fraction = _field_maker(number_in("[0, 1)"))
unit = _field_maker(number_in("[0, 1]"))
