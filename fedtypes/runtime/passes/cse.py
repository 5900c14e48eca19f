"""Common subexpression elimination."""

from collections.abc import Hashable, Mapping

import attrs
import numpy as np

from fedtypes.core.graph.builder import needed_nodes
from fedtypes.core.graph.nodes import Graph, Node, Var

# Padding is quicker to do again for the backward pass than to keep.
_KEPT_APART = ("constant", "embed", "sequence_")
_CHECKS = ("check_index", "ensure_shape")  # They can raise, but a second one never does.


def cse(graph: Graph) -> Graph:
    """Computes each repeated expression once."""
    first: dict[Hashable, tuple[Var, ...]] = {}
    alias: dict[Var, Var] = {}
    constants: dict[Var, Hashable] = {}
    kept = []
    for old in graph.nodes:
        params = {name: cse(x) if isinstance(x, Graph) else x for name, x in old.params.items()}
        node = Node(old.op, tuple(alias.get(var, var) for var in old.inputs), old.outputs, params, old.span)
        if node.op.name == "constant":
            constants[node.outputs[0]] = _param_key(node.params["value"]), node.outputs[0].type
        outputs = (
            node.inputs
            if node.op.name == "identity"
            else first.setdefault(_key(node, constants), node.outputs)
        )
        if outputs is node.outputs:
            kept.append(node)
        else:
            alias.update(zip(node.outputs, outputs))
    outputs = tuple(alias.get(var, var) for var in graph.outputs)
    return attrs.evolve(graph, nodes=needed_nodes(kept, outputs), outputs=outputs)


def _key(node: Node, constants: Mapping[Var, Hashable]) -> Hashable:
    """Nodes with equal keys have equal results.

    Equal constants count as one input, but stay apart. A rate that happens to equal a bound would otherwise
    change the kernels that read both.
    """
    if (
        node.subgraphs
        or (node.has_effect and node.op.name not in _CHECKS)
        or node.op.name.startswith(_KEPT_APART)
    ):
        return node
    return (
        node.op,
        tuple(constants.get(var, var) for var in node.inputs),
        tuple((name, _param_key(x)) for name, x in sorted(node.params.items())),
    )


def _param_key(value: object) -> Hashable:
    if isinstance(value, np.ndarray | np.generic):
        return (value.dtype, value.tobytes()) if value.shape == () else id(value)
    return value if isinstance(value, Hashable) else id(value)
