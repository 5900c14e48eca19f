"""What a client stage's graphs tell about the order in which its clients may be added."""

import collections

from fedtypes.core.graph.nodes import Graph, Node
from fedtypes.runtime.planner.stages import ClientStage


def _makers(graph: Graph, count: int) -> list[Node | None]:
    """The node that made each of the first outputs."""
    makers = {var: node for node in graph.nodes for var in node.outputs}
    return [makers.get(var) for var in graph.outputs[:count]]


def _combines_its_own(stage: ClientStage, names: tuple[str, ...]) -> list[bool]:
    """For each leaf of the accumulator, whether `merge` applies one of these ops to its two values."""
    count, params = len(stage.totals), stage.merge.params
    return [
        node is not None and node.op.name in names and set(node.inputs) == {params[i], params[count + i]}
        for i, node in enumerate(_makers(stage.merge, count))
    ]


def commutes(stage: ClientStage) -> bool:
    return all(_combines_its_own(stage, ("add", "maximum", "minimum")))


def plain_sums(stage: ClientStage) -> list[bool]:
    """For each leaf of the accumulator, whether it is floats that are only ever added to.

    Such a leaf needs no copy for each lane: the lanes' terms are summed, and added to one total.
    """
    count, is_plain = len(stage.totals), _combines_its_own(stage, ("add",))
    for graph in (stage.accumulate, stage.merge):
        uses = collections.Counter([*graph.outputs, *(var for node in graph.nodes for var in node.inputs)])
        for i, node in enumerate(_makers(graph, count)):
            total = graph.params[i]
            own = [total, graph.outputs[i], *([graph.params[count + i]] if graph is stage.merge else [])]
            is_added_to = node is not None and node.op.name == "add" and total in node.inputs
            is_plain[i] &= is_added_to and total.type.dtype.kind == "f" and all(uses[var] == 1 for var in own)
    return is_plain
