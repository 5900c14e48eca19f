"""The stages of a plan. Each reads and writes variables of the federated graph."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.federated import primitives as federated
from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import Scope, build_graph, emit, new_scope
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.nodes import Graph, Node, Var, VarType, var_type
from fedtypes.core.graph.replay import inline
from fedtypes.core.tensor.array import SIZE
from fedtypes.core.types import FederatedType, TensorType

POSITION = Symbol("position")  # The client's place in the cohort.


@attrs.frozen(eq=False)
class ServerStage:
    """Work on unplaced values and on the server's."""

    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    graph: Graph


@attrs.frozen(eq=False)
class ClientStage:
    """Maps, joined with the aggregations that consume them, so that a client's result is added and dropped.

    Attributes:
        shared, per_client: What all clients read alike, and what each has for itself.
        totals, kept: The aggregations' results, and the clients' values that are needed later.
        zero: From `shared` to the accumulator's zero.
        accumulate: From an accumulator, `shared` and `per_client`, to the accumulator and `kept`.
        merge: From two accumulators and `shared` to one.
        has_fixed_state: Whether an accumulator fits into a buffer of a known size, as kernels need.
    """

    shared: tuple[Var, ...]
    per_client: tuple[Var, ...]
    totals: tuple[Var, ...]
    kept: tuple[Var, ...]
    zero: Graph
    accumulate: Graph
    merge: Graph
    has_fixed_state: bool

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.shared + self.per_client

    @property
    def outputs(self) -> tuple[Var, ...]:
        return self.totals + self.kept

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"zero": self.zero, "accumulate": self.accumulate, "merge": self.merge}


@attrs.frozen(eq=False)
class CollectiveStage:
    """An intrinsic that needs all clients' values at once, and runs by its reference."""

    node: Node

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.node.inputs

    @property
    def outputs(self) -> tuple[Var, ...]:
        return self.node.outputs


Stage = ServerStage | ClientStage | CollectiveStage


def is_per_client(var: Var) -> bool:
    return isinstance(var.type, FederatedType) and not var.type.all_equal


def _is_fixed(leaf: object) -> bool:
    if not isinstance(leaf, TensorType) or leaf.shape is None or None in leaf.shape:
        return False
    return leaf.dtype.kind in "biuf" and leaf.dtype != np.float16


def _local_type(var: Var) -> VarType:
    local: VarType = var_type(var.type.member) if isinstance(var.type, FederatedType) else var.type
    return local


def _param(scope: Scope, var: Var) -> Var:
    return scope.declare(var.type.member) if isinstance(var.type, FederatedType) else scope.param(var.type)


def _locally(node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
    """What one party does for a node."""
    if node.op is federated.MAP:
        return inline(params["body"], inputs)
    if node.op is federated.POSITIONS:
        return emit(SIZE, [], size=dims.of(POSITION))
    return emit(node.op, inputs, **params)


def _reads(nodes: Sequence[Node]) -> list[Var]:
    made = {var for node in nodes for var in node.outputs}
    return list(dict.fromkeys(var for node in nodes for var in node.inputs if var not in made))


def server_stage(nodes: Sequence[Node], outputs: Sequence[Var]) -> ServerStage:
    part = Graph(tuple(_reads(nodes)), tuple(nodes), tuple(outputs))
    with new_scope() as scope:
        results = inline(part, [_param(scope, var) for var in part.params], _locally)
        return ServerStage(part.params, part.outputs, scope.finish(results).graph)


def client_stage(constants: Sequence[Node], nodes: Sequence[Node], kept: Sequence[Var]) -> ClientStage:
    """`nodes` are maps and aggregations, and `constants` the unplaced nodes without inputs that they read."""
    reads = _reads([*constants, *nodes])
    shared, own = tuple(v for v in reads if not is_per_client(v)), tuple(filter(is_per_client, reads))
    sums = [node for node in nodes if node.op is federated.AGGREGATE]
    maps = [node for node in nodes if node.op is not federated.AGGREGATE]
    totals = tuple(var for node in sums for var in node.outputs)
    shared_types = list(map(_local_type, shared))

    def unplaced(wanted: Sequence[Var], args: Sequence[Var]) -> list[Var]:
        return inline(Graph(shared, tuple(constants), tuple(wanted)), args)

    def parts(state: Sequence[Var]) -> list[list[Var]]:
        remaining = iter(state)
        return [[next(remaining) for _ in node.outputs] for node in sums]

    def zero(*args: Var) -> list[Var]:
        return unplaced([var for node in sums for var in node.inputs[: len(node.outputs)]], args)

    def merge(*args: Var) -> list[Var]:
        merged = []
        for node, left, right in zip(sums, parts(args), parts(args[len(totals) :])):
            outer = unplaced(node.inputs[len(left) + node.params["values"] :], args[2 * len(totals) :])
            merged += inline(node.params["merge"], [*left, *right, *outer])
        return merged

    with new_scope() as scope:
        state = [_param(scope, var) for var in totals]
        args = [*map(scope.param, shared_types), *(_param(scope, var) for var in own)]
        wanted = (*(var for node in sums for var in node.inputs[len(node.outputs) :]), *kept)
        found = dict(zip(wanted, inline(Graph(shared + own, (*constants, *maps), wanted), args, _locally)))
        added = []
        for node, part in zip(sums, parts(state)):
            added += inline(node.params["accumulate"], [*part, *(found[v] for v in node.inputs[len(part) :])])
        work = scope.finish([*added, *(found[var] for var in kept)]).graph
    with new_scope() as scope:
        both = scope.finish(
            merge(*(_param(scope, var) for var in totals * 2), *map(scope.param, shared_types))
        )
    first, is_fixed = build_graph(shared_types, zero), all(_is_fixed(var.type.member) for var in totals)
    return ClientStage(shared, own, totals, tuple(kept), first.graph, work, both.graph, is_fixed)
