"""Converts ordinary values to tensors of a declared type."""

from typing import Any

import numpy as np

from fedtypes.core.containers import describe, match_fields
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.operands import to_numpy
from fedtypes.core.types import StructType, TensorType, Type
from fedtypes.core.types.leaves import count_leaves, unflatten
from fedtypes.core.types.relations import shape_fits


def wrong_value(path: str, expected: Type, found: object) -> FedtypesTypeError:
    return FedtypesTypeError(f"{path + ': ' if path else ''}expected {expected}, found {found}")


def can_cast(found: np.dtype[Any], expected: np.dtype[Any]) -> bool:
    """Floats become any float, and integers any integer type that holds their values."""
    return any(found.kind in kinds and expected.kind in kinds for kinds in ("f", "iu", "b", "US"))


def cast_array(array: np.ndarray, dtype: np.dtype[Any], path: str) -> np.ndarray:
    if array.dtype == dtype or array.dtype.kind == "U":
        return array
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8")
    if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise FedtypesValueError(
                    f"{path or 'the value'}: {dtype} cannot hold {extreme}", Code.OVERFLOW
                )
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _holds_python_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return all(map(_holds_python_numbers, value))
    return type(value) in (int, float) or isinstance(value, np.floating)


def to_tensor(value: Any, expected: TensorType, path: str) -> np.ndarray:
    """`value` as an array of the declared type. It is copied only to change its dtype."""
    if type(value) is np.ndarray and value.dtype == expected.dtype:
        array = value
    else:
        try:
            is_python = _holds_python_numbers(value)
            array = to_numpy(value, np.float64 if is_python and expected.dtype.kind == "f" else None)
        except FedtypesTypeError:
            if isinstance(value, TracedArray):
                raise
            raise wrong_value(path, expected, describe(value)) from None
        if not can_cast(array.dtype, expected.dtype) and not (is_python and array.size == 0):
            raise wrong_value(path, expected, _shown(array))
        array = cast_array(array, expected.dtype, path)
    if array.shape != expected.shape and not shape_fits(expected.shape, array.shape):
        raise wrong_value(path, expected, _shown(array))
    return array


def _shown(array: np.ndarray) -> str:
    name = "str" if array.dtype.kind in "US" else array.dtype.name
    return name + (f"[{','.join(map(str, array.shape))}]" if array.shape else "")


def column_order(expected: Type, found: Type) -> list[int] | None:
    """Which leaf of `found` serves as each leaf of `expected`, or None if the structs differ."""

    def visit(type_: Type, positions: Any) -> list[int] | None:
        if not isinstance(type_, StructType):
            return [positions] if isinstance(positions, int) else None
        fields = match_fields(positions, type_._names)
        parts = [None] if fields is None else list(map(visit, type_, fields))
        return None if None in parts else [index for part in parts for index in part or ()]

    return visit(expected, unflatten(found, range(count_leaves(found))))
