"""Turns loop state that no step changes, such as frozen weights, into outer values, which are not copied."""

from collections.abc import Sequence
from typing import Any

import attrs

from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.runtime.passes.rewriting import Producers, rewrite

# The position of each loop's state among its inputs. The state leads the params and outputs of its body.
_FIRST_STATE = {"scan": 0, "while_loop": 0, "sequence_reduce": 1}


def drop_invariant_state(graph: Graph) -> Graph:
    return rewrite(
        graph, _without_invariants, lambda node: node.op.name in _FIRST_STATE and bool(_invariants(node))
    )


def _invariants(loop: Node) -> set[int]:
    body = loop.params["body"]
    return {
        i for i in range(loop.params.get("carries", len(body.outputs))) if body.outputs[i] is body.params[i]
    }


def _without_invariants(loop: Node, producers: Producers) -> Sequence[Var]:
    fixed, start = _invariants(loop), _FIRST_STATE[loop.op.name]

    def moved_last(items: Sequence[Var]) -> tuple[Var, ...]:
        return (*(x for i, x in enumerate(items) if i not in fixed), *(items[i] for i in sorted(fixed)))

    params: dict[str, Any] = {
        name: attrs.evolve(x, params=moved_last(x.params)) if isinstance(x, Graph) else x
        for name, x in loop.params.items()
    }
    outputs = params["body"].outputs
    params["body"] = attrs.evolve(params["body"], outputs=moved_last(outputs)[: len(outputs) - len(fixed)])
    if "carries" in params:
        params["carries"] -= len(fixed)
    results = iter(emit(loop.op, [*loop.inputs[:start], *moved_last(loop.inputs[start:])], **params))
    return [loop.inputs[start + i] if i in fixed else next(results) for i in range(len(loop.outputs))]
