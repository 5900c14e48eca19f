"""Orders a graph's nodes into as few rounds as it allows, keeping as little as possible between them."""

import collections
import functools
from collections.abc import Sequence

import attrs

from fedtypes.core.analysis.dependence import opaque_nodes
from fedtypes.core.federated import primitives as federated
from fedtypes.core.gradients.recomputation import for_recomputing
from fedtypes.core.graph.builder import needed_nodes
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, symbols_of_param
from fedtypes.core.types import CLIENTS, FederatedType
from fedtypes.runtime.memo import once
from fedtypes.runtime.planner.stages import CollectiveStage, Stage, client_stage, is_per_client, server_stage

# Made of constants alone, these are made again in each stage that reads them, instead of being passed on.
_FREE_OPS = ("constant", "broadcast", "reshape", "cast")
_SERVER, _CLIENTS, _COLLECTIVE, _PHASES = range(4)  # A node's time is its round * _PHASES + its phase.


@attrs.frozen(eq=False, slots=False)
class Plan:
    """`expiring` has, for each stage, the variables that no later one reads."""

    params: tuple[Var, ...]
    stages: tuple[Stage, ...]
    expiring: tuple[tuple[Var, ...], ...]
    outputs: tuple[Var, ...]

    @functools.cached_property
    def returned(self) -> frozenset[Var]:
        return frozenset(self.outputs)


def _is_client_map(node: Node) -> bool:
    return node.op is federated.POSITIONS or (
        node.op is federated.MAP and node.params["placement"] is CLIENTS
    )


def _phase(node: Node) -> int:
    if _is_client_map(node) or node.op is federated.AGGREGATE:
        return _CLIENTS
    is_placed = any(isinstance(var.type, FederatedType) for var in (*node.inputs, *node.outputs))
    return _COLLECTIVE if is_placed and node.op is not federated.MAP else _SERVER


def _without_sending(graph: Graph) -> tuple[list[Node], tuple[Var, ...]]:
    """On one machine, a value that is sent is the value itself."""
    alias: dict[Var, Var] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(alias.get(var, var) for var in node.inputs)
        if node.op is federated.BROADCAST or node.op is federated.VALUE:
            alias.update(zip(node.outputs, inputs))
        else:
            nodes.append(attrs.evolve(node, inputs=inputs))
    return nodes, tuple(alias.get(var, var) for var in graph.outputs)


def _times(nodes: Sequence[Node]) -> dict[Node, int]:
    ready: dict[Var, int] = collections.defaultdict(int)
    times = {}
    for node in nodes:
        earliest = max((ready[var] for var in node.inputs), default=0)
        times[node] = earliest + (_phase(node) - earliest) % _PHASES
        ready.update(dict.fromkeys(node.outputs, times[node] + (node.op is federated.AGGREGATE)))
    # A map waits for the first stage that reads it, so that its results need not be kept until then.
    needed: dict[Var, int] = {}
    for node in reversed(nodes):
        if _is_client_map(node) and (reads := [needed[var] for var in node.outputs if var in needed]):
            times[node] = min(reads) - (min(reads) - _CLIENTS) % _PHASES
        for var in node.inputs:
            needed[var] = min(needed.get(var, times[node]), times[node])
    return times


def _recomputed(nodes: Sequence[Node]) -> list[Node]:
    """The maps that run again wherever they are read, from the last. Opaque code might give other results."""
    read: set[Var] = set()
    found = []
    for node in filter(_is_client_map, reversed(nodes)):
        if (node.params.get("recompute") or not read.isdisjoint(node.outputs)) and not any(
            opaque_nodes(node)
        ):
            read.update(node.inputs)
            found.append(node)
    return found


def _again(recomputed: Sequence[Node], group: Sequence[Node]) -> list[Node]:
    """Those of the `recomputed` maps that a stage reads, and that belong to an earlier one."""
    read, found = {var for node in group for var in node.inputs}, []
    for node in recomputed:
        if node not in group and not read.isdisjoint(node.outputs):
            read.update(node.inputs)
            params = {
                name: for_recomputing(x) if isinstance(x, Graph) else x for name, x in node.params.items()
            }
            found.append(attrs.evolve(node, params=params))
    return found[::-1]


def _size_binders(graph: Graph) -> set[Var]:
    """The variables whose shapes tell sizes that no argument's does."""
    known, binders = set(graph.binds), set()
    for var in (var for node in graph.nodes if node.op.effect for var in node.outputs):
        if isinstance(var.type, Shaped) and not (symbols := symbols_of_param(var.type.shape)) <= known:
            known |= symbols
            binders.add(var)
    return binders


def _constants(nodes: Sequence[Node]) -> list[Node]:
    free: dict[Var, Node] = {}
    for node in nodes:
        if node.op.name in _FREE_OPS and all(var in free for var in node.inputs):
            free[node.outputs[0]] = node
    return list(free.values())


def plan_of(graph: Graph) -> Plan:
    return once(graph, Plan, lambda: _plan(graph))


def _plan(graph: Graph) -> Plan:
    nodes, outputs = _without_sending(graph)
    times, free, recomputed = _times(nodes), _constants(nodes), _recomputed(nodes)
    groups: dict[tuple[int, int], list[Node]] = collections.defaultdict(list)
    for i, node in enumerate(nodes):
        groups[times[node], i if _phase(node) == _COLLECTIVE else 0].append(node)

    stages: list[Stage] = []
    expiring: list[tuple[Var, ...]] = []
    wanted = set(outputs) | (_size_binders(graph) if graph.placed_var else set())
    for (time, _), group in sorted(groups.items(), reverse=True):
        made = [var for node in group for var in node.outputs if var in wanted]
        if time % _PHASES == _CLIENTS:
            group = [*_again(recomputed, group), *group]
        constants = needed_nodes(free, (var for node in group for var in node.inputs)) if time else ()
        if time % _PHASES == _COLLECTIVE:
            stage: Stage = CollectiveStage(group[0])
        elif time % _PHASES == _CLIENTS:
            stage = client_stage(constants, group, list(filter(is_per_client, made)))
        elif work := needed_nodes([*constants, *group], made):
            stage = server_stage(work, made)
        else:
            continue
        stages.append(stage)
        expiring.append(tuple({*stage.inputs, *stage.outputs} - wanted))
        wanted.update(stage.inputs)
    return Plan(graph.params, tuple(stages[::-1]), tuple(expiring[::-1]), outputs)
