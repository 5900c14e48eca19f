"""What graph passes share: a rule that is applied to every node, and a way to look back from one."""

from collections.abc import Callable, Sequence
from typing import Any

from fedtypes.core.graph.builder import copy_node, innermost_scope, new_scope
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.graph.replay import inline


class Producers:
    """Finds the node that made a variable of the graph that is being built."""

    def __init__(self) -> None:
        self._nodes: dict[Var, Node] = {}
        self._seen = 0

    def __call__(self, var: Var, *names: str) -> Node | None:
        """With `names`, only a node of one of those ops is found."""
        nodes = innermost_scope().nodes
        self._nodes.update((output, node) for node in nodes[self._seen :] for output in node.outputs)
        self._seen, node = len(nodes), self._nodes.get(var)
        return node if node is not None and (not names or node.op.name in names) else None


# Gets a node whose inputs and subgraphs are rewritten already. It emits the replacement, or gives None.
Rule = Callable[[Node, Producers], Sequence[Var] | None]


def rewrite(graph: Graph, rule: Rule, applies: Callable[[Node], bool]) -> Graph:
    """`graph` and those inside it, with `rule` tried on each node that it `applies` to."""
    if not any(map(applies, graph.walk())):
        return graph
    producers = Producers()

    def visit(old: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
        for name, value in params.items():
            if isinstance(value, Graph):
                params[name] = rewrite(value, rule, applies)
        found = (
            rule(Node(old.op, tuple(inputs), old.outputs, params, old.span), producers)
            if applies(old)
            else None
        )
        return copy_node(old, inputs, params) if found is None else found

    # The symbols stay, so most types do too, and need not be inferred again.
    with new_scope() as scope:
        scope.binds = set(graph.binds)
        return scope.finish(inline(graph, [scope.param(var.type) for var in graph.params], visit)).graph
