"""Rewrites `table - rate * gradient` to touch only the rows that the gradient has, as for an embedding.

The gradient of each row is still summed before it meets the row, so the rounding is that of the dense form.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import apply
from fedtypes.core.tensor.primitives.gathers import GATHER, SCATTER
from fedtypes.core.tensor.primitives.layout import broadcast, iota, reshape, zeros_as
from fedtypes.runtime.passes.estimates import estimate_size
from fedtypes.runtime.passes.rewriting import Producers, rewrite

_ROWS_PER_INDEX = 4  # With fewer rows in the table for each index, the dense update is as fast.


def sparsify_updates(graph: Graph) -> Graph:
    has_scatter = any(node.op is SCATTER for node in graph.walk())
    return rewrite(graph, _sparse, lambda node: has_scatter and node.op.name in ("add", "subtract"))


def _sparse(node: Node, producer: Producers) -> Sequence[Var] | None:
    if node.inputs[0].type != node.inputs[1].type or node.inputs[0].type.dtype.kind != "f":
        return None
    for table, step in (node.inputs, node.inputs[::-1])[: 2 if node.op.name == "add" else 1]:
        if found := _scaled_scatter(step, producer):
            scatter, scale = found
            _, index, updates = map(TracedArray, scatter.inputs)
            if estimate_size(table.type.shape[0]) >= _ROWS_PER_INDEX * estimate_size(
                dims.product(index.dims)
            ):
                sums = apply(GATHER, *merged_updates(table.type.shape[0], index, updates))
                rows = apply(
                    node.op, apply(GATHER, TracedArray(table), index), TracedArray(scale(sums.variable))
                )
                return emit(SCATTER, [table, index.variable, rows.variable], add=False)
    return None


def _scaled_scatter(var: Var, producer: Producers) -> tuple[Node, Callable[[Var], Var]] | None:
    """If `var` is a scatter into zeros that scalars then scale: the scatter, and what scales a part alike."""
    if scatter := producer(var, "scatter"):
        return (
            (scatter, lambda rows: rows)
            if scatter.params["add"] and is_zeros(scatter.inputs[0], producer)
            else None
        )
    node = producer(var, "multiply", "divide", "negative")
    arrays = [x for x in node.inputs if x.type.shape] if node else []
    if node is None or len(arrays) != 1 or (node.op.name == "divide" and arrays[0] is not node.inputs[0]):
        return None
    if (found := _scaled_scatter(arrays[0], producer)) is None:
        return None
    return found[0], lambda rows: emit(node.op, [found[1](rows) if x.type.shape else x for x in node.inputs])[
        0
    ]


def is_zeros(var: Var, producer: Producers) -> bool:
    while node := producer(var, "broadcast", "reshape"):
        var = node.inputs[0]
    constant = producer(var, "constant")
    return constant is not None and not var.type.shape and constant.params["value"] == 0


def merged_updates(rows: dims.Dim, index: Array, updates: Array) -> tuple[Array, Array]:
    """The updates in one list, where the last that goes to a row has the sum of all that do, and others 0.

    Also gives, for each update, the place of its sum.
    """
    count = dims.product(index.dims)
    last = apply(SCATTER, broadcast(np.int64(0), (rows,)), index, reshape(iota(count), index.dims), add=False)
    places, flat = apply(GATHER, last, index), reshape(updates, (count, *updates.dims[index.ndim :]))
    return apply(SCATTER, zeros_as(flat), places, updates, add=True), places
