"""The gradient of `federated_select`. Each client sends its keys, and the cotangents of its own slices."""

from collections.abc import Container, Mapping, Sequence

import attrs

from fedtypes.core.data.loops import Loop
from fedtypes.core.data.primitives import SLICES, batched, columns_of
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.gradients.parties import ByVariable, Members, add_up, has_known_shape, shaped_as
from fedtypes.core.gradients.pipelines import fuse_pipelines
from fedtypes.core.gradients.recomputation import for_recomputing
from fedtypes.core.graph.builder import build_graph
from fedtypes.core.graph.nodes import Graph, Node, Var, var_type
from fedtypes.core.graph.replay import inline
from fedtypes.core.tensor.backward import linearize, or_zeros
from fedtypes.core.tensor.batching import batch_graph


def stand_ins(select: Node) -> list[Var]:
    """A new variable for each leaf of a client's slices, stacked. The federated graph has none for them."""
    columns, (count,) = columns_of(select.outputs[0].type.member), select.inputs[0].type.member.shape
    if not all(map(has_known_shape, columns)):
        raise FedtypesTypeError(
            f"the gradient of `federated_select` needs known shapes, found {select.outputs[0].type}",
            Code.GRADIENT,
            span=select.span,
        )
    return [Var(var_type(batched(column, count))) for column in columns]


def stacked(slices: Var, leaves: Sequence[Var]) -> Sequence[Var]:
    """Stacks a client's sequence of slices into the arrays that the `leaves` stand for."""
    step = build_graph(map(var_type, columns_of(slices.type)), lambda *element: element)
    return Loop(slices, [], [], [], step.graph, leaves[0].type.shape[0]).emit()


def reading_stacks(work: Graph, stacks: Mapping[Node, Sequence[Var]]) -> Graph:
    """A client's `work`, which takes the stacked slices of these selects in place of their sequences."""
    nodes = [
        Node(SLICES, tuple(leaves), select.outputs, {}, select.span) for select, leaves in stacks.items()
    ]
    others = [var for var in work.params if not any(var in node.outputs for node in nodes)]
    return Graph(
        (*others, *(var for node in nodes for var in node.inputs)), (*nodes, *work.nodes), work.outputs
    )


def pull_back_select(select: Node, cotangents: Sequence[Var | None], active: Container[Var]) -> ByVariable:
    """The cotangents of what the server selects from, given the clients' of their stacked slices."""
    keys, _, *inputs = select.inputs
    outer = list(dict.fromkeys(inputs))
    flags = [False, *(var in active for var in outer)]

    def terms(own: Members) -> list[Var]:
        def one_slice(key: Var, *values: Var) -> list[Var]:
            value_of = dict(zip(outer, values))
            return inline(for_recomputing(select.params["body"]), [key, *map(value_of.__getitem__, inputs)])

        args = [own[var] for var in (keys, *outer)]
        types = [attrs.evolve(args[0].type, shape=()), *(var.type for var in args[1:])]
        mapped = [True] + [False] * len(outer)
        one = build_graph(types, one_slice).graph
        graph = batch_graph(one, args[0].type.shape[0], mapped, [True] * len(cotangents))
        slices, pull_back = linearize(fuse_pipelines(graph, flags), args, flags, list(map(bool, cotangents)))
        seeds = [var and shaped_as(own[var], like).variable for var, like in zip(cotangents, slices)]
        return [found for found, flag in zip(or_zeros(pull_back(seeds), args), flags) if flag]

    differentiated = [var for var in outer if var in active]
    return add_up("federated_aggregate", differentiated, [keys, *filter(None, cotangents)], outer, terms)
