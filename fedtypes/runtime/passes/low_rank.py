"""Takes the norms and the sum of a stack of matrices from its parts, so that the stack is never made.

This is what keeps the clipping of per-example gradients from taking memory for examples times weights.
"""

from collections.abc import Sequence

import numpy as np

from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.primitives.elementwise import cast
from fedtypes.core.tensor.primitives.layout import reshape
from fedtypes.core.tensor.primitives.products import CONTRACT
from fedtypes.core.tensor.primitives.reductions import REDUCE
from fedtypes.runtime.passes.rewriting import Producers, rewrite
from fedtypes.runtime.passes.stacks import find_stack, keeps_first_axis, widens_floats


def reduce_from_factors(graph: Graph) -> Graph:
    if not any(node.op.name == "scatter" or node.params.get("batch") == 1 for node in graph.walk()):
        return graph
    return rewrite(graph, _from_parts, _is_sum)


def _is_sum(node: Node) -> bool:
    adds = node.op is CONTRACT or (node.op is REDUCE and node.params["kind"] == "sum")
    return adds and node.inputs[0].type.dtype.kind == "f"


def _from_parts(node: Node, producer: Producers) -> Sequence[Var] | None:
    found = _sum(node, producer) if node.op is REDUCE else _dot(node, producer)
    if found is None:
        return None
    type_ = node.op.infer(*(var.type for var in node.inputs), **node.params)
    return [reshape(cast(found, type_.dtype), type_.shape).variable]


def _sum(node: Node, producer: Producers) -> Array | None:
    (x,), axes = node.inputs, node.params["axes"]
    if axes == (0,) and (stack := find_stack(x, producer)):
        return stack.total()
    if 0 in axes or any(size != 1 for axis, size in enumerate(x.type.shape) if axis and axis not in axes):
        return None
    square = producer(_before_moves(x, producer), "square", "multiply")
    return _squared_norms(square.inputs[0], producer) if square and len(set(square.inputs)) == 1 else None


def _dot(node: Node, producer: Producers) -> Array | None:
    """The same two, written as products: `weights @ stack` and `vdot(x, x)`."""
    (left, right), batch, summed = node.inputs, node.params["batch"], node.params["summed"]
    if (batch, summed, len(left.type.shape)) == (0, 1, 1) and (stack := find_stack(right, producer)):
        return stack.scaled(np.multiply, TracedArray(left)).total()
    if batch == 1 and left is right and summed == len(left.type.shape) - 1:
        return _squared_norms(left, producer)
    return None


def _before_moves(var: Var, producer: Producers) -> Var:
    while (node := producer(var)) and (keeps_first_axis(node) or widens_floats(node)):
        var = node.inputs[0]
    return var


def _squared_norms(var: Var, producer: Producers) -> Array | None:
    stack = find_stack(_before_moves(var, producer), producer)
    return stack and stack.parts.squared_norms()
