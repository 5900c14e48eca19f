"""Common subexpression elimination."""

from collections.abc import Hashable

import attrs
import numpy as np

from fedtypes.core.graph.builder import needed_nodes
from fedtypes.core.graph.nodes import Graph, Node, Var

_CHECKS = ("check_index", "ensure_shape")  # They can raise, but a second one never does.


def cse(graph: Graph) -> Graph:
    """Computes each repeated expression once."""
    first: dict[Hashable, tuple[Var, ...]] = {}
    alias: dict[Var, Var] = {}
    kept = []
    for old in graph.nodes:
        params = {name: cse(x) if isinstance(x, Graph) else x for name, x in old.params.items()}
        node = Node(old.op, tuple(alias.get(var, var) for var in old.inputs), old.outputs, params, old.span)
        outputs = node.inputs if node.op.name == "identity" else first.setdefault(_key(node), node.outputs)
        if outputs is node.outputs:
            kept.append(node)
        else:
            alias.update(zip(node.outputs, outputs))
    outputs = tuple(alias.get(var, var) for var in graph.outputs)
    return attrs.evolve(graph, nodes=needed_nodes(kept, outputs), outputs=outputs)


def _key(node: Node) -> Hashable:
    """Nodes with equal keys have equal results."""
    if (
        node.subgraphs
        or (node.has_effect and node.op.name not in _CHECKS)
        or node.op.name.startswith("sequence_")
    ):
        return node
    return node.op, node.inputs, tuple((name, _param_key(x)) for name, x in sorted(node.params.items()))


def _param_key(value: object) -> Hashable:
    if isinstance(value, np.ndarray | np.generic):
        return (value.dtype, value.tobytes()) if value.shape == () else id(value)
    return value if isinstance(value, Hashable) else id(value)
