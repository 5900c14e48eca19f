"""Finds each place where a client's data leaves that client."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from fedtypes.core.analysis.dependence import members, opaque_nodes, sources_of_outputs, union
from fedtypes.core.analysis.messages import (
    Direction,
    Route,
    graph_of,
    is_at_clients,
    messages,
    parameter_paths,
)
from fedtypes.core.analysis.traffic import message_bytes
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.spans import Span
from fedtypes.core.types.leaves import leaf_paths

_CLIENT_STATE = re.compile(r"(?:^|\.)(client_states?)(?=$|[.\[])")
_OPAQUE_CODE = "opaque code"
_REMARKS = {
    Route.COLLECTED: " (its state can hold single clients' values)",
    Route.UNVERIFIED: " (unverified: it cannot be shown to be a sum, a mean or an extreme)",
}


class Destination(enum.StrEnum):
    """Who gets a client's data. `CLIENT` is that same client, in a later call."""

    SERVER = "server"
    CALLER = "caller"
    PEERS = "peers"
    CLIENT = "client"


@attrs.frozen(eq=False)
class Step:
    """One thing that happens to client data, and the line where it does."""

    action: str
    span: Span | None
    _previous: Step | None = attrs.field(default=None, repr=False)

    def __str__(self) -> str:
        source = "" if self.span is None else self.span.source.strip()
        return f"{self.span or 'unknown line'}: {self.action}" + (f"\n    {source}" if source else "")


@attrs.frozen
class Flow:
    """One place where client data leaves the clients' own work.

    Attributes:
        destination: "server", "caller", "peers", or "client" for state that stays where it is.
        through: The name of the intrinsic, or of the result.
        route: "secure", "plain", "unverified", "collected", "selected", "gossiped" or "returned".
        sources: The arguments, or their fields, that the data comes from.
        bytes: The size of the message for one client. None for a result, or if types do not tell it.
    """

    destination: Destination
    through: str
    route: Route
    sources: tuple[str, ...]
    bytes: int | None
    _last: Step = attrs.field(repr=False)
    _node: Node | None = attrs.field(default=None, repr=False)

    @property
    def is_secure(self) -> bool:
        """Whether a secure protocol hides each client's value from the server."""
        return self.route is Route.SECURE

    @property
    def span(self) -> Span | None:
        """The line at which the data leaves."""
        return self._last.span

    @property
    def path(self) -> list[Step]:
        """One way by which client data gets here, from its source on."""
        steps = [self._last]
        while (previous := steps[-1]._previous) is not None:
            steps.append(previous)
        return steps[::-1]

    def __str__(self) -> str:
        if self.destination is Destination.CLIENT:
            return f"client data stays on its client in `{self.through}`"
        remark = _REMARKS.get(self.route, "") if self.through == "federated_aggregate" else ""
        return f"client data reaches the {self.destination} through `{self.through}`{remark}"


@attrs.frozen
class _History:
    """How a value came to hold client data: a bit for each source, and the last step of one path."""

    sources: int
    step: Step


def analyze_flow(computation: Any) -> tuple[Flow, ...]:
    """Each place where client data reaches the server, other clients or the caller of `computation`.

    Client data is an argument at CLIENTS, what opaque code gives there, and whatever is computed from any
    of these. This says where it goes, and not how much of it can be learned there.
    """
    graph = graph_of(computation)
    given = {var: path for var, path in zip(graph.params, parameter_paths(computation)) if is_at_clients(var)}
    names = [*given.values(), _OPAQUE_CODE]
    histories = {
        var: _History(1 << position, Step(f"`{path}` is client data", computation._span))
        for position, (var, path) in enumerate(given.items())
    }
    flows: list[Flow] = []
    for node in graph.nodes:
        flows += _sent(node, histories, names)
        if any(map(is_at_clients, node.outputs)):
            histories |= _at_clients(node, histories, 1 << len(given))
    return (*flows, *_returned(computation, histories, names))


def results_of(flow: Flow, computation: Computation) -> list[str]:
    """The fields of the result, two levels deep, that are computed from what `flow` has sent."""
    reached = set(() if flow._node is None else flow._node.outputs)
    for node in computation._graph.nodes:
        found = sources_of_outputs(node, [int(var in reached) for var in node.inputs])
        reached.update(var for var, bits in zip(node.outputs, found) if bits)
    paths = zip(computation._graph.outputs, leaf_paths(computation.type_signature.result))
    return list(dict.fromkeys(_field(path, 2) for var, path in paths if var in reached and path))


def _field(path: str, depth: int = 1) -> str:
    """The first `depth` steps of a path."""
    return "".join(re.split(r"(?<=.)(?=[.\[])", path)[:depth])


def _joined(variables: Iterable[Var], histories: dict[Var, _History]) -> _History | None:
    found = [histories[var] for var in variables if var in histories]
    return _History(union(each.sources for each in found), found[0].step) if found else None


def _source_names(history: _History, names: Sequence[str]) -> tuple[str, ...]:
    """An argument stands for its fields if they are all among the sources."""
    found = dict.fromkeys(names[position] for position in members(history.sources))
    partial = {_field(name) for name in names if name not in found}
    return tuple(dict.fromkeys(name if _field(name) in partial else _field(name) for name in found))


def _at_clients(node: Node, histories: dict[Var, _History], opaque: int) -> dict[Var, _History]:
    inputs = [histories.get(var) for var in node.inputs]
    found = sources_of_outputs(node, [each.sources if each else 0 for each in inputs], opaque)
    steps: dict[int, Step] = {}
    for bits in set(found) - {0}:
        if previous := next((each.step for each in inputs if each and each.sources & bits), None):
            steps[bits] = Step(f"`{node.op.name}` computes with it", node.span, previous)
        else:
            name = next(opaque_nodes(node)).params["code"].name
            steps[bits] = Step(f"`{name}` is opaque, and may read client data", node.span)
    return {
        var: _History(bits, steps[bits])
        for var, bits in zip(node.outputs, found)
        if bits and is_at_clients(var)
    }


def _sent(node: Node, histories: dict[Var, _History], names: Sequence[str]) -> Iterator[Flow]:
    for message in messages(node):
        if message.direction is not Direction.DOWN and (history := _joined(message.values, histories)):
            destination = Destination.SERVER if message.direction is Direction.UP else Destination.PEERS
            step = Step(f"`{message.intrinsic}` sends it to the {destination}", node.span, history.step)
            sources, size = _source_names(history, names), message_bytes(node, message)
            yield Flow(destination, message.intrinsic, message.route, sources, size, step, node)


def _returned(
    computation: Computation, histories: dict[Var, _History], names: Sequence[str]
) -> Iterator[Flow]:
    """One flow for each field of the result that holds client data."""
    taken = {match[1] for name in names if (match := _CLIENT_STATE.search(name))}
    fields: dict[tuple[str, Destination], list[Var]] = {}
    for var, path in zip(computation._graph.outputs, leaf_paths(computation.type_signature.result)):
        if (match := _CLIENT_STATE.search(path)) and match[1] in taken:
            fields.setdefault((path[: match.end()], Destination.CLIENT), []).append(var)
        else:
            fields.setdefault((_field(path), Destination.CALLER), []).append(var)
    for (field, destination), variables in fields.items():
        if history := _joined(variables, histories):
            name = field if field[:1] not in ("", "[") else f"result{field}"
            step = Step(f"it is returned as `{name}`", computation._span, history.step)
            yield Flow(destination, name, Route.RETURNED, _source_names(history, names), None, step)
