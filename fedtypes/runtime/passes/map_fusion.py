"""Joins a dataset's `map` with the loop that reads it, so that the map runs inside the native loop."""

from collections.abc import Sequence

from fedtypes.core.data.loops import Loop
from fedtypes.core.data.primitives import REDUCE
from fedtypes.core.data.scan import POSITIONS, SCAN
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.graph.replay import inline
from fedtypes.runtime.passes.rewriting import Producers, rewrite


def fuse_maps(graph: Graph) -> Graph:
    has_maps = any(node.op.name == "sequence_map" for node in graph.walk())
    return rewrite(graph, _fused, lambda node: has_maps and node.op in (REDUCE, SCAN, POSITIONS))


def _fused(node: Node, producer: Producers) -> Sequence[Var] | None:
    source, maps = node.inputs[0], []
    while mapping := producer(source, "sequence_map"):
        source = mapping.inputs[0]
        maps.append(mapping)
    if not maps:
        return None

    def mapped(element: list[Var]) -> list[Var]:
        for each in reversed(maps):
            element = inline(each.params["body"], [*element, *each.inputs[1:]])
        return element

    if node.op is POSITIONS:
        return emit(POSITIONS, [source])
    return Loop.of(node.op, node.inputs, node.params).reading(source, mapped).emit()
