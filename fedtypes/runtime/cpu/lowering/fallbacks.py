"""Returns to Python for an op's reference: where the op has no kernel, and to raise its errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import run_node
from fedtypes.core.graph.nodes import Node, symbols_of_param
from fedtypes.runtime.cpu.ir.statements import Lowered, Tensor
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.tensors import external, in_order


def run_in_python(e: Emitter, node: Node, inputs: Sequence[Lowered], reason: str | None) -> list[Lowered]:
    """Runs the op's reference. The graphs inside it are compiled."""
    symbols = in_order(symbols_of_param(tuple(node.params.values())))

    def action(job: Any, *given: Any) -> list[Any]:
        sizes = dict(zip(symbols, given[len(inputs) :]))
        return run_node(node, given[: len(inputs)], sizes, job.run_graph)

    outputs = [external(var) for var in node.outputs]
    name = node.params["code"].name if node.op.name == "opaque" else node.op.name
    e.host(action, [*inputs, *map(dims.of, symbols)], outputs, name, reason)
    return outputs


def fail_if(
    e: Emitter, condition: Dim, node: Node, tensors: Sequence[Tensor], culprit: Tensor | None = None
) -> None:
    """If `condition` is positive the node has met bad data, and its reference knows what to raise.

    The reference gets the values of the input `culprit`, and only the shapes of the others.
    """
    if dims.never_negative(-condition):
        return
    symbols = in_order(symbols_of_param(tuple(node.params.values())))
    values = [] if culprit is None else [culprit]
    sizes = [size for x in tensors for size in x.shape]

    def action(job: Any, *given: Any) -> list[Any]:
        arrays, numbers = dict(zip(values, given)), iter(given[len(values) :])
        placeholders = [
            np.broadcast_to(np.zeros((), x.expression.dtype), [next(numbers) for _ in x.shape])
            for x in tensors
        ]
        run_node(node, list(map(arrays.get, tensors, placeholders)), dict(zip(symbols, numbers)))
        raise FedtypesValueError(
            f"the sizes that `{node.op.name}` meets do not fit", Code.SHAPE, span=node.span
        )

    with e.when(condition):
        e.host(action, [*values, *sizes, *map(dims.of, symbols)], name="raise")
