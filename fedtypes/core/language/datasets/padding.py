"""Reads the arguments of `Dataset.padded_batch`, which are structs like the dataset's elements."""

from typing import Any

import numpy as np

from fedtypes.core.checks import check_integer
from fedtypes.core.containers import describe, fields_of
from fedtypes.core.data.regrouping_ops import check_padding
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.graph.nodes import Var
from fedtypes.core.language.tensors import parts_of, to_tensor
from fedtypes.core.language.values import to_vars
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.types import TensorType, Type
from fedtypes.core.types.leaves import tensor_types


def padded_types(element: Type, shapes: Any) -> list[TensorType]:
    """The type of each leaf once it is padded."""
    rows = tensor_types(element)
    if shapes is not None:
        rows = [_padded_type(*part) for part in parts_of(shapes, element, "padded_shapes")]
    for column, row in zip(tensor_types(element), rows):
        check_padding(column, row)
    return rows


def _padded_type(shape: Any, column: TensorType, path: str) -> TensorType:
    if shape is None:
        return column
    sizes = [shape] if isinstance(shape, int | np.integer) else shape
    if not isinstance(sizes, list | tuple | np.ndarray):
        raise FedtypesTypeError(f"{path}: expected a list of sizes, found {describe(shape)}")
    given = [-1 if size is None else check_integer(path, size, -1) for size in sizes]
    own = (
        column.shape if column.shape is not None and len(column.shape) == len(given) else [None] * len(given)
    )
    return TensorType(column.dtype, [known if size == -1 else size for size, known in zip(given, own)])


def padding_scalars(element: Type, values: Any) -> list[np.ndarray | Var]:
    """What each leaf is padded with. One value serves for all, and None is zero or the empty string."""
    if values is not None and fields_of(values) is not None:
        return [_scalar(*part) for part in parts_of(values, element, "padding_values")]
    return [_scalar(values, column, "padding_values") for column in tensor_types(element)]


def _scalar(value: Any, column: TensorType, path: str) -> np.ndarray | Var:
    if value is None:
        return np.zeros((), column.dtype)
    if isinstance(value, TracedArray):
        return to_vars(value, TensorType(column.dtype), "the padding has the wrong type", path)[0]
    return to_tensor(value, TensorType(column.dtype), path)
