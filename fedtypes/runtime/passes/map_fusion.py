"""Joins a dataset's `map` with the `reduce` that reads it, so that the map runs inside the native loop."""

from collections.abc import Sequence

from fedtypes.core.data import primitives as sequences
from fedtypes.core.graph.builder import emit, new_scope
from fedtypes.core.graph.nodes import Graph, Node, Var, public_type
from fedtypes.core.graph.replay import inline
from fedtypes.runtime.passes.rewriting import Producers, rewrite


def fuse_maps(graph: Graph) -> Graph:
    has_maps = any(node.op.name == "sequence_map" for node in graph.walk())
    return rewrite(graph, _fused, lambda node: has_maps and node.op is sequences.REDUCE)


def _fused(node: Node, producer: Producers) -> Sequence[Var]:
    inputs, body = list(node.inputs), node.params["body"]
    while source := producer(inputs[0], "sequence_map"):
        inputs, body = _absorb_map(list(source.inputs), source.params["body"], inputs[1:], body)
    return emit(node.op, inputs, body=body)


def _absorb_map(
    map_inputs: list[Var], mapping: Graph, rest: list[Var], body: Graph
) -> tuple[list[Var], Graph]:
    """A reduction over a mapped sequence, as one over its source."""
    source, carries = map_inputs[0], len(body.outputs)
    with new_scope() as scope:
        state = [scope.param(var.type) for var in rest[:carries]]
        element = [
            scope.declare(public_type(p.type))
            for p in mapping.params[: len(sequences.columns_of(source.type))]
        ]
        step = scope.finish(
            inline(body, [*state, *inline(mapping, element + map_inputs[1:]), *rest[carries:]])
        )
    return [source, *rest[:carries], *step.captured], step.graph
