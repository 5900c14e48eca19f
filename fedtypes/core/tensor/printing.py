"""Shows values while a computation runs."""

import re
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_map
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, operand
from fedtypes.core.tensor.primitives.effects import DEBUG_PRINT


class _Placeholder:
    """Stands for an array while Python formats the text, and leaves a field for its value there."""

    def __init__(self, position: int, array: Array) -> None:
        self._position, self._array = position, operand(array)

    def __format__(self, spec: str) -> str:
        if spec:  # A spec that does not suit the array fails now, and not when the data arrives.
            format(np.zeros((1,) * self._array.ndim, self._array.dtype), spec)
        return f"\0{self._position}:{spec}\0"

    def __repr__(self) -> str:
        return format(self)


def debug_print(*values: Any, **named: Any) -> None:
    """Prints arrays and structs when the computation runs, after the position of their client.

    The first value may be a text with fields for the others, as in `debug_print("loss {:.3f}", loss)`.
    """
    arrays: list[Array] = []

    def placeholder(leaf: Any) -> Any:
        if isinstance(leaf, str):
            return leaf
        arrays.append(leaf)
        return _Placeholder(len(arrays) - 1, leaf)

    shown, fields = tree_map(placeholder, (values, named))
    try:
        if shown and isinstance(shown[0], str) and "{" in shown[0] and (shown[1:] or fields):
            text = shown[0].format(*shown[1:], **fields)
        else:
            text = " ".join([*map(str, shown), *(f"{name}={value}" for name, value in fields.items())])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FedtypesValueError(f"{values[0]!r} cannot format these values: {error}") from None
    escaped = text.replace("{", "{{").replace("}", "}}")
    apply(DEBUG_PRINT, *arrays, template=re.sub("\0(.*?)\0", r"{\1}", escaped))
