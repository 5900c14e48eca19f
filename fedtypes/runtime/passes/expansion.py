"""Replaces composite ops, such as convolution and attention, by their definitions in simpler ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtypes.core.graph.builder import build_graph
from fedtypes.core.graph.nodes import Graph, Node, Op, Var
from fedtypes.core.graph.replay import inline
from fedtypes.core.tensor.array import TracedArray
from fedtypes.runtime.passes.rewriting import Producers, rewrite


def expand(graph: Graph, overrides: Mapping[Op, Callable[..., Any] | None] | None = None) -> Graph:
    """`overrides` has a back end's own expansions, and None for the ops that it takes whole."""

    def expansion_of(node: Node) -> Any:
        return (overrides or {}).get(node.op, node.op.expand)

    def rule(node: Node, producers: Producers) -> Sequence[Var]:
        def definition(*inputs: Var) -> list[Var]:
            results = expansion_of(node)(*map(TracedArray, inputs), **node.params)
            return [result.variable for result in (results if node.op.multiple else [results])]

        made = build_graph([var.type for var in node.inputs], definition).graph
        return inline(expand(made, overrides), node.inputs)

    return rewrite(graph, rule, lambda node: expansion_of(node) is not None)
