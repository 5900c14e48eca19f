"""Reads the argument of `Dataset.from_tensor_slices` as columns, and the type of a row."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.core.containers import build, container_of, fields_of
from fedtypes.core.errors import Code, warn
from fedtypes.core.graph.dims import Dim
from fedtypes.core.language.tensors import cast_array
from fedtypes.core.language.values import type_of
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.creation import asarray
from fedtypes.core.tensor.operands import dims_of, shape_error, to_numpy
from fedtypes.core.types import StructType, TensorType, Type
from fedtypes.core.types.classes import DTYPES, to_dtype

_PLAIN_DTYPES = frozenset(DTYPES.values())


def columns_and_row_type(tensors: Any) -> tuple[list[Array], Type]:
    """A list of same-shaped arrays is a struct of columns, unless only their stack fits the others."""
    columns: list[Array] = []
    lists: list[Any] = []
    outline = _outline(tensors, columns, lists)
    if not columns:
        raise shape_error("a dataset needs at least one array")
    if lists and any(map(_stacked_type, lists)) and _may_be_equal(list(_lengths_if_stacked(tensors))):
        if not _may_be_equal([dims_of(column)[0] for column in columns]):
            return columns_and_row_type(_replace_lists(tensors, _stacked_type, _stack))
        warn(
            "a list of like arrays is read as a struct: each element gets one row of every array",
            Code.DOUBTFUL_DATA,
            hint="if each array is one element, join them with `np.stack`; if each is a field, use a tuple",
        )
    return columns, _row_type(outline)


def lists_as_tensors(element: Any) -> Any:
    """In a dataset's elements, a list of numbers is a tensor and not a struct."""
    return _replace_lists(element, _is_list_of_numbers, asarray)


def _replace_lists(tree: Any, is_replaced: Any, replace: Any) -> Any:
    if isinstance(tree, list) and is_replaced(tree):
        return replace(tree)
    if (fields := fields_of(tree)) is None:
        return tree
    values = [_replace_lists(field, is_replaced, replace) for _, field in fields]
    return build(container_of(tree), [name for name, _ in fields], values)


def _is_list_of_numbers(value: Any) -> bool:
    def is_number(item: Any) -> bool:
        if type(item) in (list, tuple):
            return all(map(is_number, item))
        return isinstance(item, int | float | str | bytes | np.generic) or getattr(item, "ndim", None) == 0

    return isinstance(value, list) and is_number(value)


def _stacked_type(value: Any) -> TensorType | None:
    """The type of the stack of nested lists of same-shaped arrays, or None for anything else."""
    if not isinstance(value, list):
        return type_of(value) if fields_of(value) is None else None
    row = _stacked_type(value[0]) if value else None
    if row is None or row.shape is None or any(_stacked_type(item) != row for item in value[1:]):
        return None
    return TensorType(row.dtype, (len(value), *row.shape))


def _stack(value: Any) -> Array:
    if _is_list_of_numbers(value):
        return asarray(value)
    return np.stack(list(map(_stack, value))) if isinstance(value, list) else value


def _lengths_if_stacked(tree: Any) -> Iterator[Dim]:
    if isinstance(tree, list) and (_is_list_of_numbers(tree) or _stacked_type(tree)):
        yield len(tree)
    elif (fields := fields_of(tree)) is None:
        yield dims_of(tree)[0]
    else:
        yield from (length for _, field in fields for length in _lengths_if_stacked(field))


def _may_be_equal(lengths: Sequence[Dim]) -> bool:
    return len({length for length in lengths if isinstance(length, int)}) <= 1


def _outline(tensors: Any, columns: list[Array], lists: list[Any]) -> tuple[Any, ...]:
    """A hashable description of one row. The arrays go into `columns`, and lists of them into `lists`."""
    if type(tensors) is np.ndarray and tensors.dtype in _PLAIN_DTYPES:
        shape = tensors.shape
    elif isinstance(tensors, list) and _is_list_of_numbers(tensors):
        return _outline(asarray(tensors), columns, lists)
    elif (fields := fields_of(tensors)) is not None:
        if isinstance(tensors, list):
            lists.append(tensors)
        return container_of(tensors), *[(name, _outline(field, columns, lists)) for name, field in fields]
    elif isinstance(tensors, TracedArray):
        shape = tensors.type_signature.shape
    else:
        array = to_numpy(tensors)
        tensors = cast_array(array, to_dtype(array.dtype), "")
        shape = tensors.shape
    if not shape:
        raise shape_error("a dataset is sliced from arrays that have a first axis, and this one has none")
    columns.append(tensors)
    return tensors.dtype, shape[1:]


# A cohort may make a million datasets, which share their types through this cache.
@functools.lru_cache(maxsize=256)
def _row_type(outline: tuple[Any, ...]) -> Type:
    if isinstance(outline[0], np.dtype):
        return TensorType(*outline)
    return StructType([(name, _row_type(field)) for name, field in outline[1:]], outline[0])
