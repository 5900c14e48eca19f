"""What the rules share."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.promotion import is_weak
from fedtypes.learning.frameworks.source import Unconvertible

Rule = Callable[..., Any]


@attrs.frozen(eq=False)
class Updates:
    """The result of an operator that also writes to arguments, and their new values by position."""

    result: Any
    written: Mapping[int, Array]


def cast(x: Array, dtype: Any) -> Array:
    """An array or a number as an array of `dtype`. One that has it already stays the same object."""
    return x if not is_weak(x) and getattr(x, "dtype", "") == dtype else ft.ops.asarray(x, dtype)


def is_one(size: Any) -> bool:
    """Whether a size is known to be 1."""
    return isinstance(size, int) and size == 1


def scale_and_shift(x: Array, weight: Array | None, bias: Array | None) -> Array:
    """`x * weight + bias`, where either may be None."""
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def require_defaults(**settings: tuple[Any, Any]) -> None:
    """Raises unless each `name=(value, supported)` has its supported value, or is a list of that."""
    for name, (value, supported) in settings.items():
        if any(item != supported for item in (value if isinstance(value, list) else [value])):
            raise Unconvertible(f"fedtypes lacks {name}={value!r}")
