"""The `class_weight` and `pos_weight` of a loss: as users give them, and as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph.dims import Dim, show
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error


def _weights(name: str, given: Any, ranks: Sequence[int], expected: str) -> Any:
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.asarray(None)
    if (
        array.dtype.kind not in "iuf"
        or array.ndim not in ranks
        or not np.all((array >= 0) & (array < np.inf))
    ):
        raise FedtypesValueError(f"{name} must be {expected}, finite and not negative, found {given!r}")
    return tuple(map(float, array)) if array.ndim else float(array)


def to_class_weight(given: Any) -> tuple[float, ...] | dict[int, float] | None:
    if given is None:
        return None
    expected = "a number for each class, in a list or a dict"
    if not isinstance(given, Mapping):
        return tuple(_weights("class_weight", given, [1], expected))
    if not all(str(key).isdecimal() for key in given):  # The keys of a config's table are text.
        raise FedtypesValueError(f"the keys of class_weight must be class numbers, found {list(given)}")
    return dict(zip(map(int, given), _weights("class_weight", list(given.values()), [1], expected)))


def to_pos_weight(given: Any) -> float | tuple[float, ...] | None:
    return (
        None if given is None else _weights("pos_weight", given, [0, 1], "a number, or one for each output")
    )


def as_table(class_weight: Sequence[float] | Mapping[int, float], count: Dim, dtype: Any) -> np.ndarray:
    """The weight of each of `count` classes."""
    if not isinstance(count, int):
        raise shape_error("class_weight needs a known number of classes")
    if not isinstance(class_weight, Mapping):
        if len(class_weight) != count:
            raise shape_error(f"class_weight has {len(class_weight)} weights, for {count} classes")
        return np.array(class_weight, dtype)
    if (last := max(class_weight, default=0)) >= count:
        raise shape_error(f"class_weight names the class {last}, and the last one is {count - 1}")
    return np.array([class_weight.get(number, 1.0) for number in range(count)], dtype)


def for_outputs(pos_weight: float | Sequence[float], y: Array) -> np.ndarray:
    """Weights to multiply `y` by. They never broadcast along the batch."""
    weights, shape = np.array(pos_weight, y.dtype), dims_of(y)
    if weights.size == 1:
        return weights.reshape(())
    if len(shape) < 2 or shape[-1] != len(weights):
        raise shape_error(f"pos_weight has {len(weights)} weights, for predictions of {show(shape)}")
    return weights
