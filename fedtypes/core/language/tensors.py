"""Converts ordinary values to tensors of a declared type."""

from typing import Any

import numpy as np

from fedtypes.core.containers import child_path, describe, fields_of, match_fields, tree_leaves
from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError, FedtypesValueError
from fedtypes.core.graph.builder import check_visible, is_tracing
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.masks import check_unmasked
from fedtypes.core.types import StructType, TensorType, Type
from fedtypes.core.types.classes import STRING
from fedtypes.core.types.leaves import count_leaves, unflatten
from fedtypes.core.types.relations import abridged, cast_hint, field_hint, shape_fits


def wrong_value(path: str, expected: Type, found: object, hint: str | None = None) -> FedtypesTypeError:
    where = f"{path}: " if path else ""
    return FedtypesTypeError(f"{where}expected {abridged(expected)}, found {abridged(found)}", hint=hint)


def _overflow(path: str, dtype: np.dtype[Any], number: int) -> FedtypesValueError:
    shown = number if abs(number) < 10**30 else f"a number of {number.bit_length()} bits"
    return FedtypesValueError(f"{path or 'the value'}: {dtype} cannot hold {shown}", Code.OVERFLOW)


def can_cast(found: np.dtype[Any], expected: np.dtype[Any]) -> bool:
    """Floats become any float, and integers any integer type that holds their values."""
    return any(found.kind in kinds and expected.kind in kinds for kinds in ("f", "iu", "b", "UST"))


def cast_array(array: np.ndarray, dtype: np.dtype[Any], path: str) -> np.ndarray:
    """`array` in `dtype`, which must be one that it can be cast to."""
    if array.dtype == dtype:
        return array
    if dtype == STRING:
        return _as_text(array, path)
    if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise _overflow(path, dtype, extreme)
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _as_text(array: np.ndarray, path: str) -> np.ndarray:
    if array.dtype.kind == "U":
        return array
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise FedtypesValueError(f"{path or 'the value'}: these bytes are not UTF-8 text: {error}") from None
    return np.array(items, str).reshape(array.shape)


def to_tensor(value: Any, expected: TensorType, path: str) -> np.ndarray:
    """`value` as an array of the declared type. It is copied only to change its dtype."""
    is_ready = type(value) is np.ndarray and value.dtype == expected.dtype
    array: np.ndarray = value if is_ready else _converted(value, expected, path)
    if array.shape != expected.shape and not shape_fits(expected.shape, array.shape):
        raise wrong_value(path, expected, _shown(array))
    return array


def _converted(value: Any, expected: TensorType, path: str) -> np.ndarray:
    check_unmasked(value, path)
    try:
        array = np.asarray(value)
    except FedtypesError:  # It holds a traced value.
        if not is_tracing():
            check_visible(leaf.variable for leaf in tree_leaves(value) if isinstance(leaf, TracedArray))
        raise
    except ValueError:
        raise wrong_value(path, expected, f"{describe(value)} of different shapes") from None
    dtype, is_python = expected.dtype, isinstance(value, int | list | tuple | range)
    # NumPy's guess for Python values is not to be trusted if it is another kind, or if it made them text.
    if array.dtype == object or (is_python and (dtype == STRING or not can_cast(array.dtype, dtype))):
        items = np.asarray(value, object)
        if all(_is_python_form(item, dtype) for item in items.flat):
            try:
                return cast_array(items, dtype, path)
            except OverflowError:
                raise _overflow(path, dtype, max(items.flat, key=abs)) from None
        if array.dtype == object or dtype == STRING:
            raise wrong_value(path, expected, describe(value))
    if not can_cast(array.dtype, dtype):
        raise wrong_value(path, expected, _shown(array), cast_hint(array.dtype, dtype))
    return cast_array(array, dtype, path)


def _is_python_form(item: Any, dtype: np.dtype[Any]) -> bool:
    """Whether `item` is one of the plain values that may be written for an element of `dtype`."""
    if isinstance(item, bool):
        return dtype.kind == "b"
    forms: dict[str, Any] = {"f": int | float | np.floating, "i": int, "u": int, "U": str | bytes}
    return isinstance(item[()] if isinstance(item, np.ndarray) else item, forms.get(dtype.kind, ()))


def _shown(array: np.ndarray) -> str:
    name = "str" if array.dtype.kind in "UST" else array.dtype.name
    return name + (f"[{','.join(map(str, array.shape))}]" if array.shape else "")


def parts_of(value: Any, expected: Type, path: str = "") -> list[tuple[Any, Any, str]]:
    """The value, declared type and path of each part of `value` that is no struct."""
    if not isinstance(expected, StructType):
        return [(value, expected, path)]
    fields = match_fields(value, expected._names)
    if fields is None:
        names = [name for name, _ in fields_of(value) or ()]
        hint = field_hint(expected._names, names) if names else None
        raise wrong_value(path, expected, describe(value), hint)
    parts = []
    for index, (field, name, type_) in enumerate(zip(fields, expected._names, expected._types)):
        parts += parts_of(field, type_, child_path(path, name, index))
    return parts


def column_order(expected: Type, found: Type) -> list[int] | None:
    """Which leaf of `found` serves as each leaf of `expected`, or None if the structs differ."""

    def visit(type_: Type, positions: Any) -> list[int] | None:
        if not isinstance(type_, StructType):
            return [positions] if isinstance(positions, int) else None
        fields = match_fields(positions, type_._names)
        parts = [None] if fields is None else list(map(visit, type_, fields))
        return None if None in parts else [index for part in parts for index in part or ()]

    return visit(expected, unflatten(found, range(count_leaves(found))))
