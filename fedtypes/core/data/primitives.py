"""The ops on sequences. The first input of each is its source, and counts are int64 scalars."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.data import pipeline, streams
from fedtypes.core.data.streams import Stream, Table
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.graph.evaluator import Subgraph
from fedtypes.core.graph.nodes import Graph, Op, Shaped, Var, VarType, public_type
from fedtypes.core.tensor import random
from fedtypes.core.tensor.control import check_types, types_of
from fedtypes.core.tensor.operands import ranked, shape_error
from fedtypes.core.types import SequenceType, TensorType
from fedtypes.core.types.leaves import flat_sequence, tensor_types
from fedtypes.core.types.relations import check_assignable

_COUNT = Shaped(np.dtype(np.int64), ())


def is_sequence(var: Var) -> bool:
    return isinstance(var.type, SequenceType)


def columns_of(sequence: VarType) -> list[TensorType]:
    if not isinstance(sequence, SequenceType):
        raise FedtypesTypeError(f"expected a sequence, found {sequence}")
    return tensor_types(sequence.element)


def _check_reads(params: Sequence[Var], sequence: SequenceType) -> None:
    expected = flat_sequence(public_type(param.type) for param in params)
    check_assignable(expected, sequence, "the function does not take the elements of this sequence")


def same_type(source: SequenceType, *counts: Shaped) -> SequenceType:
    columns_of(source)
    check_types("a count", [_COUNT] * len(counts), counts)
    return source


def as_count(value: Any, what: str, least: int = 0) -> int:
    if value < least:
        raise FedtypesValueError(f"{what} must be at least {least}, found {value}")
    return int(value)


CONSTANT = Op("sequence_constant", lambda *, stream, type: same_type(type), lambda *, stream, type: stream)


def _slices_type(*columns: Shaped) -> SequenceType:
    if not columns or not all(map(ranked, columns)):
        raise shape_error("a dataset is sliced from arrays that have a first axis")
    return flat_sequence(public_type(Shaped(column.dtype, column.shape[1:])) for column in columns)


def _slices(*columns: np.ndarray) -> Table:
    if len(set(map(len, columns))) != 1:
        lengths = " and ".join(str(len(column)) for column in columns)
        raise FedtypesValueError(f"the arrays of a dataset must have one length: found {lengths}", Code.SHAPE)
    return Table(columns, range(len(columns[0])))


SLICES = Op("sequence_slices", _slices_type, _slices)


def _range(start: Any, stop: Any, step: Any) -> Stream:
    if step == 0:
        raise FedtypesValueError("the step of a range cannot be 0")
    return pipeline.numbers(range(int(start), int(stop), int(step)))


RANGE = Op(
    "sequence_range", lambda *bounds: same_type(flat_sequence([TensorType(np.int64)]), *bounds), _range
)
TAKE = Op("sequence_take", same_type, lambda source, count: pipeline.take(source, as_count(count, "a count")))
SKIP = Op("sequence_skip", same_type, lambda source, count: pipeline.skip(source, as_count(count, "a count")))
REPEAT = Op(
    "sequence_repeat",
    same_type,
    lambda source, count=None: pipeline.repeat(source, None if count is None else as_count(count, "a count")),
)


def batched(column: Any, rows: int | None) -> TensorType:
    return TensorType(column.dtype, None if column.shape is None else (rows, *column.shape))


def _batch_type(
    source: SequenceType, size: Shaped, *, drop_remainder: bool, rows: int | None
) -> SequenceType:
    return flat_sequence(batched(column, rows) for column in columns_of(same_type(source, size)))


def _batch(source: Stream, size: Any, *, drop_remainder: bool, rows: int | None) -> Stream:
    # The type promises `rows`, so that is what counts.
    return pipeline.batch(
        source, as_count(rows or size, "a batch size", 1), drop_remainder or rows is not None
    )


BATCH = Op("sequence_batch", _batch_type, _batch)


def _shuffle_type(source: SequenceType, key: Shaped, *buffer_size: Shaped) -> SequenceType:
    check_types("a key", [Shaped(np.dtype(np.uint64), ())], [key])
    return same_type(source, *buffer_size)


def _shuffle(source: Stream, key: Any, buffer_size: Any = None) -> Stream:
    reach = None if buffer_size is None else as_count(buffer_size, "the size of a buffer", 1)

    def order(length: int, epoch: int) -> np.ndarray:
        shuffled = random.epoch_order(key, length, epoch)
        if reach is None or reach >= length:
            return shuffled
        # Each element gets a random delay that is shorter than the buffer.
        return np.argsort(np.arange(length) + shuffled * (reach / length), kind="stable")

    return pipeline.shuffle(source, order)


SHUFFLE = Op("sequence_shuffle", _shuffle_type, _shuffle)


def reordered(known: streams.Finite, order: Sequence[int]) -> streams.Finite:
    if isinstance(known, Table):
        return Table([known.columns[i] for i in order], known.rows, known.batches)
    return streams.Listed([[element[i] for i in order] for element in known])


REORDER = Op(
    "sequence_reorder",
    lambda source, *, order: flat_sequence(columns_of(source)[i] for i in order),
    lambda source, *, order: pipeline.transformed(source, lambda known: reordered(known, order)),
)


def check_function(body: Graph, source: SequenceType, outer: Sequence[VarType]) -> None:
    """Refuses a body that does not take an element of `source`, and then the `outer` values."""
    width = len(columns_of(source))
    _check_reads(body.params[:width], source)
    check_types("the outer values", types_of(body.params[width:]), outer)


def _map_type(source: SequenceType, *outer: VarType, body: Graph) -> SequenceType:
    check_function(body, source, outer)
    return flat_sequence(public_type(var.type) for var in body.outputs)


def _map(source: Stream, *outer: Any, body: Subgraph) -> Stream:
    return pipeline.mapped(source, lambda element: body(*element, *outer))


MAP = Op("sequence_map", _map_type, _map)


def _filter_type(source: SequenceType, *outer: VarType, body: Graph) -> SequenceType:
    results = _map_type(source, *outer, body=body)
    check_assignable(flat_sequence([TensorType(bool)]), results, "a filter must give one boolean")
    return source


FILTER = Op(
    "sequence_filter",
    _filter_type,
    lambda source, *outer, body: pipeline.keep(source, lambda element: body(*element, *outer)[0]),
)


def _reduce_type(source: SequenceType, *inputs: VarType, body: Graph) -> list[VarType]:
    carries, width = len(body.outputs), len(columns_of(source))
    _check_reads(body.params[carries : carries + width], source)
    check_types(
        "a loop's arguments", types_of(body.params[:carries] + body.params[carries + width :]), inputs
    )
    check_types("a loop's state", inputs[:carries], types_of(body.outputs))
    return list(inputs[:carries])


def _reduce(source: Stream, *inputs: Any, body: Subgraph) -> list[Any]:
    carries = len(body.graph.outputs)
    state, outer = list(inputs[:carries]), inputs[carries:]
    source.check_ends()
    for element in source if source.is_long else source.finite():
        state = body(*state, *element, *outer)
    return state


# The inputs are the sequence, the first state and the outer values. The body takes the element second.
REDUCE = Op("sequence_reduce", _reduce_type, _reduce, multiple=True)
