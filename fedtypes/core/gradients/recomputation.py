"""Prepares a part of the forward pass to be recomputed in the backward pass."""

from fedtypes.core.analysis.dependence import opaque_nodes
from fedtypes.core.errors import Code, warn
from fedtypes.core.graph.nodes import Graph
from fedtypes.core.tensor.control import without
from fedtypes.core.tensor.primitives.effects import CHECK, DEBUG_PRINT, WARN


def for_recomputing(graph: Graph) -> Graph:
    """`graph` without the checks, warnings and prints that the forward pass has already run."""
    return without(graph, (CHECK, DEBUG_PRINT, WARN))


def warn_of_opaque_code(backward: Graph) -> None:
    """Warns if the results of a backward pass come from a second call of code that may not be pure."""
    needed = set(backward.outputs)
    for node in reversed(backward.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(node.inputs)
        for call in opaque_nodes(node):
            code = call.params["code"]
            if code.function is not None and code.kind != "jax":
                warn(
                    f"the gradient calls `{code.name}` again, and is wrong if that gives other results",
                    Code.GRADIENT,
                    hint="call it outside the function, or in a `federated_map` of its own",
                    span=call.span,
                )
