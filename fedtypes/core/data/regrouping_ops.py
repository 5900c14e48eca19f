"""The ops that join sequences, or that take their elements apart or pad them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.data import regrouping
from fedtypes.core.data.primitives import (
    SHUFFLE,
    as_count,
    batched,
    check_function,
    columns_of,
    same_type,
)
from fedtypes.core.data.streams import Stream
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.graph.evaluator import Subgraph
from fedtypes.core.graph.nodes import Graph, Op, Shaped, VarType
from fedtypes.core.tensor.control import check_types
from fedtypes.core.tensor.operands import dtype_error, shape_error
from fedtypes.core.types import SequenceType, TensorType
from fedtypes.core.types.leaves import flat_sequence


def _numbered_type(source: SequenceType) -> SequenceType:
    return flat_sequence([TensorType(np.int64), *columns_of(source)])


ENUMERATE = Op(
    "sequence_enumerate",
    lambda source, start: _numbered_type(same_type(source, start)),
    lambda source, start: regrouping.enumerated(source, int(start)),
)
EPOCHS = Op("sequence_epochs", _numbered_type, regrouping.with_epochs)
ZIP = Op(
    "sequence_zip",
    lambda first, *others: flat_sequence(column for each in (first, *others) for column in columns_of(each)),
    lambda *sources: regrouping.zipped(sources),
)


def common_type(first: TensorType, second: TensorType) -> TensorType:
    """The most specific type that holds the values of both."""
    if first.dtype != second.dtype:
        hint = "convert one of them with `map`"
        raise dtype_error(
            "datasets that are concatenated must have the same dtypes", first, second, hint=hint
        )
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(first.dtype, None)
    return TensorType(first.dtype, [a if a == b else None for a, b in zip(first.shape, second.shape)])


def _concatenate_type(first: SequenceType, second: SequenceType) -> SequenceType:
    if len(columns_of(first)) != len(columns_of(second)):
        raise FedtypesTypeError(f"{first} and {second} cannot be concatenated")
    return flat_sequence(map(common_type, columns_of(first), columns_of(second)))


CONCATENATE = Op("sequence_concatenate", _concatenate_type, regrouping.chained)


def _flat_map_type(source: SequenceType, *outer: VarType, body: Graph, cycles: bool) -> SequenceType:
    check_function(body, source, outer)
    if len(body.outputs) != 1:
        raise FedtypesTypeError("the function of `flat_map` must give one dataset")
    return same_type(body.outputs[0].type)


def _flat_map(source: Stream, *outer: Any, body: Subgraph, cycles: bool) -> Stream:
    nodes = list(body.graph.walk())
    given = [*outer, *(node.params.get("stream") for node in nodes)]
    varies = any(node.op in (SHUFFLE, EPOCHS) for node in nodes)
    varies = varies or any(isinstance(value, Stream) and value.varies for value in given)
    return regrouping.flat_mapped(source, lambda element: body(*element, *outer)[0], cycles, varies)


# With `cycles`, the datasets that the body gives repeat for ever.
FLAT_MAP = Op("sequence_flat_map", _flat_map_type, _flat_map)


def row_of(column: TensorType) -> TensorType:
    return TensorType(column.dtype, None if column.shape is None else column.shape[1:])


def _unbatch_type(source: SequenceType) -> SequenceType:
    columns = columns_of(source)
    shapes = [column.shape for column in columns if column.shape is not None]
    if not columns or not all(shapes) or len({shape[0] for shape in shapes} - {None}) > 1:
        found = " and ".join(map(str, columns)) or "none"
        raise shape_error(f"`unbatch` needs arrays that have a first axis, of one length: found {found}")
    return flat_sequence(map(row_of, columns))


UNBATCH = Op("sequence_unbatch", _unbatch_type, regrouping.unbatched)


def check_padding(column: TensorType, row: TensorType) -> None:
    """Refuses a type that no array of type `column` can be padded to."""
    if row.shape is None:
        raise shape_error(f"the rank of a {column} is unknown", hint="give `padded_shapes`")
    own = [None] * len(row.shape) if column.shape is None else column.shape
    is_larger = any(a is not None and b is not None and a > b for a, b in zip(own, row.shape))
    if column.dtype != row.dtype or len(own) != len(row.shape) or is_larger:
        raise shape_error(f"a {column} cannot be padded to {row}")


def _padded_batch_type(
    source: SequenceType, size: Shaped, *fills: Shaped, drop_remainder: bool, rows: int | None, type: Any
) -> SequenceType:
    columns: Sequence[TensorType] = columns_of(same_type(source, size))
    check_types("the padding", [Shaped(row.dtype, ()) for row in columns_of(type)], fills)
    check_types("the padding", [Shaped(column.dtype, ()) for column in columns], fills)
    for column, row in zip(columns, columns_of(type)):
        check_padding(column, row)
    return flat_sequence(batched(row, rows) for row in columns_of(type))


def _padded_batch(
    source: Stream, size: Any, *fills: np.ndarray, drop_remainder: bool, rows: int | None, type: Any
) -> Stream:
    size = as_count(rows or size, "a batch size", 1)
    return regrouping.padded_batches(
        source, size, drop_remainder or rows is not None, columns_of(type), fills
    )


# As `sequence_batch`, with a value to pad each leaf with. `type` is that of the padded elements.
PADDED_BATCH = Op("sequence_padded_batch", _padded_batch_type, _padded_batch)
