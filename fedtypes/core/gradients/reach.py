"""Finds the values of a federated graph that depend on given ones, leaf by leaf through its subgraphs."""

import itertools
from collections.abc import Iterable

from fedtypes.core.data.loops import LOOPS, Loop
from fedtypes.core.data.primitives import FILTER
from fedtypes.core.federated.primitives import AGGREGATE, BROADCAST, MAP, VALUE
from fedtypes.core.graph.nodes import Graph, Node, Var, public_type
from fedtypes.core.tensor.backward import Flags
from fedtypes.core.tensor.control import COND, spread_over_steps
from fedtypes.core.tensor.primitives.elementwise import STOP_GRADIENT
from fedtypes.core.types.leaves import tensor_types


def reached(graph: Graph, sources: Iterable[Var], kinds: str = "f") -> set[Var]:
    """The `sources`, and what is computed from them by way of values whose dtypes are of NumPy's `kinds`."""
    found = set(sources)
    for node in graph.nodes:
        if any(flags := [var in found for var in node.inputs]):
            results = itertools.compress(node.outputs, _results(node, flags, kinds))
            found.update(var for var in results if _holds(var, kinds))
    return found


def _holds(var: Var, kinds: str) -> bool:
    member = getattr(var.type, "member", public_type(var.type))
    return any(leaf.dtype.kind in kinds for leaf in tensor_types(getattr(member, "element", member)))


def _through(graph: Graph, params: Flags, kinds: str) -> Flags:
    found = reached(graph, itertools.compress(graph.params, params), kinds)
    return [var in found for var in graph.outputs]


def _results(node: Node, inputs: Flags, kinds: str) -> Flags:
    op, params = node.op, node.params
    if op in (BROADCAST, VALUE):
        return inputs
    if op is MAP:
        return _through(params["body"], inputs, kinds)
    if op is AGGREGATE and params["kind"] != "federated_aggregate":  # These keep their leaves apart.
        return _through(params["accumulate"], inputs, kinds)
    if op is COND:
        return list(map(any, zip(*(_through(branch, inputs[1:], kinds) for branch in node.subgraphs))))
    if op in LOOPS:
        loop = Loop.of(op, node.inputs, params)
        carries = len(loop.state)
        flags = spread_over_steps(loop.for_params(inputs), carries, lambda x: _through(loop.body, x, kinds))
        return [*flags[:carries], *_through(loop.body, flags, kinds)[carries:]]
    return [inputs[0] if op is FILTER else op is not STOP_GRADIENT] * len(node.outputs)
