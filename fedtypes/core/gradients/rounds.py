"""The backward pass of a federated graph, one round at a time from the last.

For each round the server pulls back its own work, and broadcasts the cotangents of the round's sums. Each
client then computes its part of the round again, from its data and what it was sent, pulls that back, and
the results are summed. So no client's values or cotangents are kept from one stage for another.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedtypes.core.analysis.dependence import opaque_nodes
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.federated.primitives import AGGREGATE, BROADCAST, MAP, POSITIONS, SECURE_SUMS, VALUE
from fedtypes.core.federated.selection import SELECT
from fedtypes.core.gradients import selection, totals
from fedtypes.core.gradients.parties import (
    ByVariable,
    Members,
    linearize_work,
    map_at,
    member_of,
    open_producers,
    placement_of,
    plus,
    shaped_as,
    sum_over_clients,
    summed,
)
from fedtypes.core.gradients.reach import reached
from fedtypes.core.graph.builder import emit, innermost_scope, open_nodes
from fedtypes.core.graph.nodes import Graph, Node, Op, Var
from fedtypes.core.graph.replay import inline
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.backward import IDENTITY, Flags
from fedtypes.core.tensor.operands import lift
from fedtypes.core.types import CLIENTS, SERVER, SequenceType


def differentiate(graph: Graph, args: Sequence[Var], active: Flags) -> tuple[list[Var], list[Var | None]]:
    """Inlines `graph`. Gives its outputs, and the gradient of the first for the `active` args."""
    # One variable may be passed twice and be active once, so each active argument gets a name of its own.
    args = [_alias(var) if flag else var for var, flag in zip(args, active)]
    sources, emitted = [var for var, flag in zip(args, active) if flag], innermost_scope().nodes
    start = len(emitted)
    outputs = inline(graph, args, _copy_with_recompute)
    forward = Graph(tuple(args), tuple(emitted[start:]), tuple(outputs))
    _refuse_other_intrinsics(forward, sources)
    cotangents = _BackwardPass(forward, reached(forward, sources)).run()
    return outputs, [cotangents.get(var) if flag else None for var, flag in zip(args, active)]


def _copy_with_recompute(node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
    if node.op is MAP and params["placement"] is CLIENTS:
        params["recompute"] = True
    return emit(node.op, inputs, **params)


def _alias(var: Var) -> Var:
    if placement_of(var) is None:
        return emit(IDENTITY, [var])[0]
    return map_at(SERVER, [var], lambda own: {var: own[var]})[var]


def _refused_name(node: Node) -> str | None:
    if node.op is AGGREGATE:
        return None if node.params["kind"] in totals.TOTALS else str(node.params["kind"])
    if node.op is SELECT:
        return "federated_secure_select" if node.params["secure"] else None
    is_intrinsic = any(map(placement_of, node.outputs))
    return node.op.name if is_intrinsic and node.op not in (BROADCAST, MAP, POSITIONS, VALUE) else None


def _refuse_other_intrinsics(graph: Graph, sources: Sequence[Var]) -> None:
    for node in graph.nodes:
        if (name := _refused_name(node)) is None:
            continue
        # Floats are rounded to integers for a secure sum, which would make their gradient 0 in silence.
        kinds = "fiu" if name in SECURE_SUMS else "f"
        changing = reached(graph, sources, kinds).intersection(node.outputs)
        if changing and graph.outputs[0] in reached(graph, changing, kinds):
            raise FedtypesTypeError(
                f"`{name}` has no gradient",
                Code.GRADIENT,
                hint="a gradient passes through `federated_broadcast`, `federated_map`, `federated_sum`, "
                "`federated_mean` and `federated_select`; to hold this value constant, map "
                "`ft.ops.stop_gradient` over it",
                span=node.span,
            )


class _BackwardPass:
    """`active` has the variables of `forward` that change with the argument.

    Attributes:
        round_of: For each variable, how many aggregations in a row come before it.
        cotangents: Those of the server's and of unplaced variables so far. All are at the server.
    """

    def __init__(self, forward: Graph, active: set[Var]) -> None:
        self.forward, self.active = forward, active
        self.nodes = open_nodes()  # Clients also compute again what was mapped before the function began.
        self.producers = open_producers()
        self.round_of: dict[Var, int] = collections.defaultdict(int)
        self.cotangents: ByVariable = {}
        for node in forward.nodes:
            before = max((self.round_of[var] for var in node.inputs), default=0)
            self.round_of.update(dict.fromkeys(node.outputs, before + (node.op is AGGREGATE)))

    def run(self) -> ByVariable:
        loss = self.forward.outputs[0]
        if loss in self.active:
            self.add(map_at(SERVER, [], lambda _: {loss: lift(1, loss.type.member.dtype).variable}))
        for number in range(self.round_of[loss], -1, -1):
            nodes = [x for x in self.forward.nodes if any(self.round_of[var] == number for var in x.outputs)]
            self.at_server({node for node in nodes if self.runs_at_server(node)})
            if sums := [node for node in nodes if node.op is AGGREGATE and self.has_cotangent(node)]:
                self.at_clients(sums)
        return self.cotangents

    def add(self, terms: ByVariable) -> None:
        known = {var: self.cotangents[var] for var in terms if var in self.cotangents}
        inputs = [*known.values(), *(terms[var] for var in known)]
        sums = map_at(SERVER, inputs, lambda own: {x: plus(own[known[x]], own[terms[x]]) for x in known})
        self.cotangents |= terms | sums

    def runs_at_server(self, node: Node) -> bool:
        """Whether the server can do the work of `node` alone, and the gradient may pass through it."""
        is_local = node.params.get("placement") is SERVER or not any(map(placement_of, node.outputs))
        return is_local and not self.active.isdisjoint(node.outputs)

    def has_cotangent(self, total: Node) -> bool:
        return total.params["kind"] in totals.TOTALS and any(var in self.cotangents for var in total.outputs)

    def work(self, outputs: Iterable[Var], includes: Callable[[Node, Var], bool]) -> Graph:
        """The part of the graph that gives `outputs`, back to the nodes that `includes` rejects."""
        outputs = tuple(dict.fromkeys(outputs))
        pending, params, nodes = list(outputs), dict[Var, None](), set()
        while pending:
            var = pending.pop()
            if (node := self.producers.get(var)) is None or not includes(node, var):
                params[var] = None
            elif node not in nodes:
                nodes.add(node)
                pending += node.inputs
        own = tuple(var for var in params if self.producers.get(var) not in nodes)
        return Graph(own, tuple(node for node in self.nodes if node in nodes), outputs)

    def at_server(self, nodes: set[Node]) -> None:
        def includes(node: Node, var: Var) -> bool:
            # A sequence has no cotangent, so one from an earlier round is made again.
            return node in nodes or (isinstance(member_of(var), SequenceType) and self.runs_at_server(node))

        seeds = {var: x for var, x in self.cotangents.items() if self.producers.get(var) in nodes}
        work = self.work(seeds, includes)

        def pull_back(own: Members) -> ByVariable:
            values, back = linearize_work(work, own, self.active, seeds)
            return back((var, shaped_as(own[seed], values[var].variable)) for var, seed in seeds.items())

        self.add(map_at(SERVER, [*work.params, *seeds.values()], pull_back))

    def at_clients(self, sums: Sequence[Node]) -> None:
        work = self.work((var for node in sums for var in totals.values_of(node)), self.is_recomputed)
        selects = [
            self.producers[var] for var in work.params if var in self.active and self.made_by(var, SELECT)
        ]
        stacks = {node: selection.stand_ins(node) for node in selects}
        # Whose cotangent each param adds to. A client keeps what it was sent, so it reads that again.
        targets = {var: found for var in work.params if var in self.active and (found := self.origin(var))}
        targets |= {var: var for leaves in stacks.values() for var in leaves}
        seeds = {var: self.cotangents[var] for node in sums for var in node.outputs if var in self.cotangents}

        def pull_back(own: Members) -> ByVariable:
            args = dict(own)
            for node, leaves in stacks.items():
                args.update(zip(leaves, selection.stacked(args[node.outputs[0]], leaves)))
            wanted = self.active.intersection(totals.seeded_values(sums, seeds))
            values, back = linearize_work(selection.reading_stacks(work, stacks), args, targets, wanted)
            given = {var: TracedArray(own[seed]) for var, seed in seeds.items()}
            pairs: list[tuple[Var, Array]] = []
            for exclusion, group in totals.group_by_exclusion(sums, seeds, values).items():
                found = back(pair for node in group for pair in totals.pull_back_total(node, given, values))
                cotangents = list(map(TracedArray, found.values()))
                pairs += zip(found, exclusion.apply(cotangents) if exclusion else cotangents)
            return {var: term.variable for var, term in summed((targets[v], x) for v, x in pairs).items()}

        terms = map_at(CLIENTS, [*work.params, *seeds.values()], pull_back)
        for node, leaves in stacks.items():
            if any(cotangents := [terms.pop(var, None) for var in leaves]):
                self.add(selection.pull_back_select(node, cotangents, self.active))
        self.add(sum_over_clients(terms))

    def is_recomputed(self, node: Node, var: Var) -> bool:
        """Opaque code may give another result each time, so what it gave is kept wherever that will do."""
        if node.op not in (MAP, VALUE) or node.params["placement"] is not CLIENTS:
            return False
        return var in self.active or not any(opaque_nodes(node))

    def made_by(self, var: Var, op: Op) -> bool:
        return var in self.producers and self.producers[var].op is op

    def origin(self, var: Var) -> Var | None:
        """The server's or the unplaced variable of which the clients' `var` is a copy."""
        if self.made_by(var, BROADCAST):
            return self.producers[var].inputs[self.producers[var].outputs.index(var)]
        return None if placement_of(var) else var
