"""Refuses masked arrays, whose masks `np.asarray` drops in silence."""

from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError


def check_unmasked(value: Any, path: str = "") -> None:
    """Raises if an array, or one in nested lists, has masked cells. A mask that hides nothing may pass."""
    if isinstance(value, list | tuple):
        if any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, value))):
            for item in value:
                check_unmasked(item, path)
    elif type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise FedtypesValueError(
            f"{path or 'the value'} is a masked array, and the cells under its mask would count as data",
            hint="fill them, as in `x.filled(0)`, and pass `np.ma.getmaskarray(x)` beside it if it is needed",
        )
