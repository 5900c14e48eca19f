"""Building blocks of a federated backward pass: the local work of one party, the server or a client."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.federated.aggregation import federated_sum
from fedtypes.core.federated.primitives import AGGREGATE, BROADCAST, COHORT, MAP, VALUE
from fedtypes.core.gradients.pipelines import fuse_pipelines
from fedtypes.core.gradients.recomputation import for_recomputing, warn_of_opaque_code
from fedtypes.core.graph.builder import Scope, build_graph, emit, new_scope, open_nodes
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, public_type, symbols_of_param
from fedtypes.core.graph.replay import inline
from fedtypes.core.language.placed import AtClients
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.backward import linearize
from fedtypes.core.tensor.primitives.layout import ensure_shape, zeros_as
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, Placement, StructType

Members = Mapping[Var, Var]  # For a variable of the federated graph, the one that a party's function reads.
ByVariable = dict[Var, Var]  # For a variable of the federated graph, its cotangent or another such value.


def open_producers() -> dict[Var, Node]:
    """The node that made each variable of the scopes that are being traced."""
    return {var: node for node in open_nodes() for var in node.outputs}


def placement_of(var: Var) -> Placement | None:
    return var.type.placement if isinstance(var.type, FederatedType) else None


def member_of(var: Var) -> Any:
    return var.type.member if placement_of(var) else public_type(var.type)


def has_known_shape(leaf: Any) -> bool:
    return leaf.shape is not None and None not in leaf.shape


def shaped_as(var: Var, like: Var) -> TracedArray:
    """`var` with the symbols that `like` has for its unknown sizes."""
    found: TracedArray = ensure_shape(TracedArray(var), like.type.shape)
    return found


def plus(total: Var, term: Var) -> Var:
    found: Var = (TracedArray(total) + shaped_as(term, total)).variable
    return found


def summed(terms: Iterable[tuple[Var, Array]]) -> dict[Var, Array]:
    """The sum of the terms of each variable."""
    sums: dict[Var, Array] = {}
    for var, term in terms:
        sums[var] = TracedArray(plus(sums[var].variable, term.variable)) if var in sums else term
    return sums


def _locally(node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
    if node.op is MAP:
        return inline(params["body"], inputs)
    return inputs if node.op is VALUE else emit(node.op, inputs, **params)


def linearize_work(
    work: Graph, members: Members, active: Container[Var], wanted: Container[Var]
) -> tuple[dict[Var, Array], Callable[[Iterable[tuple[Var, Array]]], ByVariable]]:
    """Recomputes `work`, a part of the federated graph without communication, as one party's local code.

    Gives its outputs, and a function from terms of their cotangents to the cotangents of the `active` params.
    """
    args, flags = [members[var] for var in work.params], [var in active for var in work.params]
    local = build_graph([var.type for var in args], lambda *own: inline(work, own, _locally)).graph
    graph = fuse_pipelines(for_recomputing(local), flags)
    outputs, pull_back = linearize(graph, args, flags, [var in wanted for var in work.outputs])

    def pull_back_work(terms: Iterable[tuple[Var, Array]]) -> ByVariable:
        seeds = {var: total.variable for var, total in summed(terms).items()}
        found = pull_back([seeds.get(var) for var in work.outputs])
        return {
            var: cotangent for var, cotangent, flag in zip(work.params, found, flags) if cotangent and flag
        }

    return dict(zip(work.outputs, map(TracedArray, outputs))), pull_back_work


def _members(scope: Scope, variables: Sequence[Var]) -> dict[Var, Var]:
    return {
        var: scope.declare(var.type.member) if placement_of(var) else var for var in dict.fromkeys(variables)
    }


def map_at(
    placement: Placement, inputs: Sequence[Var], function: Callable[[Members], ByVariable]
) -> ByVariable:
    """Runs `function` at a placement. Clients are sent those of the server's `inputs` that they do read."""
    with new_scope() as scope:
        members = _members(scope, inputs)
        results = function(members)
        body = scope.finish(results.values())
    if not results:
        return {}
    warn_of_opaque_code(body.graph)
    read = {*body.graph.outputs, *(var for node in body.graph.nodes for var in node.inputs)}
    given = [
        var for var, own in members.items() if own is not var and (own in read or _has_unknown_size(own))
    ]
    graph = attrs.evolve(body.graph, params=(*map(members.__getitem__, given), *body.captured))
    if at_server := [var for var in given if placement_of(var) is not placement]:
        sent = dict(zip(at_server, emit(BROADCAST, at_server)))
        given = [sent.get(var, var) for var in given]
    where = {"clients": COHORT, "recompute": True} if placement is CLIENTS else {"clients": None}
    return dict(zip(results, emit(MAP, [*given, *body.captured], body=graph, placement=placement, **where)))


def _has_unknown_size(var: Var) -> bool:
    return isinstance(var.type, Shaped) and bool(symbols_of_param(var.type.shape))


def zeros_at_server(like: Sequence[Var]) -> ByVariable:
    return map_at(SERVER, like, lambda own: {var: zeros_as(TracedArray(own[var])).variable for var in like})


def add_up(
    kind: str,
    like: Sequence[Var],
    values: Sequence[Var],
    outer: Sequence[Var],
    terms: Callable[[Members], Sequence[Var]],
) -> ByVariable:
    """Sums, of the shapes of `like`, of the `terms` that the server makes of each client's `values`."""
    zeros = zeros_at_server(like)

    def step(others: Sequence[Var], added: Callable[[Members], Sequence[Var]]) -> Graph:
        with new_scope() as scope:
            state = [scope.declare(member_of(var)) for var in like]
            own = {var: scope.declare(member_of(var)) for var in (*others, *outer)}
            return scope.finish(map(plus, state, added(own))).graph

    initial = list(zeros.values())
    graphs = {
        "accumulate": step(values, terms),
        "merge": step(initial, lambda own: [own[x] for x in initial]),
    }
    warn_of_opaque_code(graphs["accumulate"])
    inputs = [*initial, *values, *outer]
    return dict(zip(like, emit(AGGREGATE, inputs, kind=kind, values=len(values), clients=COHORT, **graphs)))


def sum_over_clients(terms: ByVariable) -> ByVariable:
    """For each of the server's variables, the sum of the clients' terms of its cotangent."""
    known = {var: term for var, term in terms.items() if has_known_shape(term.type.member)}
    sums: ByVariable = {}
    if known:
        type_ = FederatedType(StructType(map(member_of, known.values())), CLIENTS)
        sums.update(zip(known, federated_sum(AtClients(type_, list(known.values())))._variables))
    if unknown := [var for var in terms if var not in known]:  # Only the server can make their zeros.
        values = [terms[var] for var in unknown]
        sums |= add_up("federated_sum", unknown, values, [], lambda own: [own[var] for var in values])
    return sums
