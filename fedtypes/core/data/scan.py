"""The loop over a sequence that a gradient needs: it can run backwards, and stack what each step gives."""

from typing import Any

import numpy as np

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.streams import Stream
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import Subgraph
from fedtypes.core.graph.nodes import Graph, Op, Shaped, VarType, public_type
from fedtypes.core.tensor import control
from fedtypes.core.types import SequenceType
from fedtypes.core.types.leaves import flat_sequence
from fedtypes.core.types.relations import check_assignable


def _positions_type(source: SequenceType) -> Shaped:
    columns_of(source)
    return Shaped(np.dtype(np.int64), (dims.fresh(),))


# It introduces a symbol for the sequence's length: the size of its result.
POSITIONS = Op(
    "sequence_positions",
    _positions_type,
    lambda source: np.arange(len(source.finite()), dtype=np.int64),
    effect=True,
)


def _scan_type(
    source: SequenceType, *inputs: VarType, body: Graph, carries: int, sliced: int, length: Dim, reverse: bool
) -> Any:
    stop = carries + len(columns_of(source))
    element = flat_sequence(public_type(param.type) for param in body.params[carries:stop])
    check_assignable(element, source, "the function does not take the elements of this sequence")
    rest = Graph(body.params[:carries] + body.params[stop:], body.nodes, body.outputs, body.binds)
    return control.SCAN.infer(
        *inputs, body=rest, carries=carries, sliced=sliced, length=length, reverse=reverse
    )


def wrong_length(found: int, length: int) -> FedtypesValueError:
    return FedtypesValueError(f"expected a sequence of {length} elements, found {found}", Code.SHAPE)


def _scan(
    source: Stream, *inputs: Any, body: Subgraph, carries: int, sliced: int, length: int, reverse: bool
) -> Any:
    known = source.finite()
    if len(known) != length:
        raise wrong_length(len(known), length)

    def step(*args: Any) -> list[Any]:
        return body(*args[:carries], *known.element(int(args[carries])), *args[carries + 1 :])

    return control.SCAN.reference(
        *inputs[:carries],
        np.arange(length),
        *inputs[carries:],
        body=body.with_call(step),
        carries=carries,
        sliced=1 + sliced,
        length=length,
        reverse=reverse,
    )


# As `scan`, with a sequence of `length` elements as first input. The body takes an element after the state.
SCAN = Op("sequence_scan", _scan_type, _scan, multiple=True)
