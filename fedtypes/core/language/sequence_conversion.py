"""Converts the elements of a sequence to their declared type."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import describe, join_paths
from fedtypes.core.data import pipeline
from fedtypes.core.data.primitives import batched, reordered
from fedtypes.core.data.streams import Finite, Listed, Stream, Table
from fedtypes.core.language.tensors import (
    can_cast,
    cast_array,
    column_order,
    parts_of,
    to_tensor,
    wrong_value,
)
from fedtypes.core.memo import memoize_by_identity
from fedtypes.core.types import SequenceType, StructType, TensorType, Type
from fedtypes.core.types.leaves import leaf_paths, tensor_types
from fedtypes.core.types.relations import cast_hint, field_hint, shape_fits


def from_iterable(value: Any, expected: SequenceType, path: str) -> Finite:
    """The items of any ordered iterable as elements. The rows of an array are not copied."""
    element = expected.element
    has_rows = isinstance(value, np.ndarray) and value.ndim and value.dtype != object
    if has_rows and isinstance(element, TensorType):
        rows = to_tensor(value, batched(element, None), path)
        return Table([rows], range(len(rows)))
    is_ordered = isinstance(value, Iterable) and not isinstance(value, Mapping | Set | str | bytes)
    if not is_ordered or getattr(value, "ndim", None) == 0:
        raise wrong_value(path, expected, describe(value), "give an `ft.Dataset` or a list of elements")
    elements = (parts_of(item, element, f"{path}[{index}]") for index, item in enumerate(value))
    return Listed([[to_tensor(*part) for part in parts] for parts in elements])


@memoize_by_identity
def is_ready(found: Type, expected: Type) -> bool:
    """Whether a dataset with elements of type `found` needs no conversion."""
    return expected.is_assignable_from(found)


@attrs.frozen
class _Column:
    """An expected leaf of an element, and the position and type of the leaf that serves as it."""

    expected: TensorType
    path: str
    source: int
    found: TensorType


def converted(stream: Stream, found: Type, expected: Type, path: str) -> Stream:
    """A stream of elements of type `found` as one of `expected`. What the types rule out raises at once."""
    columns = _columns(found, expected)
    if columns is None:
        hint = None
        if isinstance(expected, StructType) and isinstance(found, StructType):
            hint = field_hint(expected._names, found._names)
        raise wrong_value(path, SequenceType(expected), SequenceType(found), hint)
    types = [column.expected for column in columns]
    paths = [join_paths(path, column.path) for column in columns]
    for column, where in zip(columns, paths):
        _check_convertible(column.found, column.expected, where)
    shapes_fit = all(shape_fits(column.expected.shape, column.found.shape) for column in columns)

    def cast(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [cast_array(array, type_.dtype, where) for array, type_, where in zip(arrays, types, paths)]

    def convert(piece: Finite) -> Finite:
        piece = reordered(piece, [column.source for column in columns])
        if isinstance(piece, Table) and shapes_fit:
            return piece.converted(cast)
        return Listed([list(map(to_tensor, element, types, paths)) for element in piece])

    return pipeline.transformed(stream, convert)


@memoize_by_identity
def _columns(found: Type, expected: Type) -> list[_Column] | None:
    """None if the structs differ."""
    order, given = column_order(expected, found), tensor_types(found)
    if order is None:
        return None
    leaves = zip(tensor_types(expected), leaf_paths(expected), order)
    return [_Column(type_, path, source, given[source]) for type_, path, source in leaves]


def _check_convertible(found: TensorType, expected: TensorType, path: str) -> None:
    if not can_cast(found.dtype, expected.dtype):
        raise wrong_value(path, expected, found, cast_hint(found.dtype, expected.dtype))
    if not _may_fit(expected, found):
        hint = "batch it with `dataset.batch(n)`" if _may_fit(expected, batched(found, None)) else None
        raise wrong_value(path, expected, found, hint)


def _may_fit(first: TensorType, second: TensorType) -> bool:
    """Whether some array has both shapes."""
    if first.shape is None or second.shape is None:
        return True
    sizes_agree = all(a is None or b is None or a == b for a, b in zip(first.shape, second.shape))
    return len(first.shape) == len(second.shape) and sizes_agree
