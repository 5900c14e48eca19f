"""Each place where a client's data leaves that client."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from fedtypes.core.analysis.messages import Direction, graph_of, is_at_clients, messages, parameter_paths
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.spans import Span
from fedtypes.core.tensor.primitives.effects import OPAQUE
from fedtypes.core.types.leaves import leaf_paths

_CLIENT_STATE = re.compile(r"client_states?(?=$|[.\[])")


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
        is_secure: Whether a secure protocol hides each client's value from the server.
    """

    destination: Destination
    through: str
    is_secure: bool
    _last: Step = attrs.field(repr=False)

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
        return f"client data reaches the {self.destination} through `{self.through}`"


def analyze_flow(computation: Any) -> tuple[Flow, ...]:
    """Each place where client data reaches the server, other clients or the caller of `computation`.

    Client data is an argument at CLIENTS, what opaque code gives there, and whatever a function that reads
    any of these returns. This says where it goes, and not how much of it can be learned there.
    """
    graph = graph_of(computation)
    # The latest step in the history of each value that holds client data.
    history = {
        var: Step(f"`{path}` is client data", computation._span)
        for var, path in zip(graph.params, parameter_paths(computation))
        if is_at_clients(var)
    }
    flows: list[Flow] = []
    for node in graph.nodes:
        flows += _sent(node, history)
        if any(map(is_at_clients, node.outputs)) and (step := _step_at_clients(node, history)):
            history.update(dict.fromkeys(node.outputs, step))
    return (*flows, *_returned(computation, history))


def _latest(variables: Iterable[Var], history: dict[Var, Step]) -> Step | None:
    return next((history[var] for var in variables if var in history), None)


def _step_at_clients(node: Node, history: dict[Var, Step]) -> Step | None:
    if previous := _latest(node.inputs, history):
        return Step(f"`{node.op.name}` computes with it", node.span, previous)
    for inner in (inner for graph in node.subgraphs for inner in graph.walk() if inner.op is OPAQUE):
        return Step(f"`{inner.params['code'].name}` is opaque, and may read client data", node.span)
    return None


def _sent(node: Node, history: dict[Var, Step]) -> Iterator[Flow]:
    for message in messages(node):
        if message.direction is not Direction.DOWN and (previous := _latest(message.values, history)):
            destination = Destination.SERVER if message.direction is Direction.UP else Destination.PEERS
            step = Step(f"`{message.intrinsic}` sends it to the {destination}", node.span, previous)
            yield Flow(destination, message.intrinsic, message.is_secure, step)


def _returned(computation: Computation, history: dict[Var, Step]) -> list[Flow]:
    """One flow for each field of the result that holds client data."""
    taken = {match[0] for path in parameter_paths(computation) if (match := _CLIENT_STATE.match(path))}
    flows: dict[str, Flow] = {}
    for var, path in zip(computation._graph.outputs, leaf_paths(computation.type_signature.result)):
        field = re.split(r"(?<=.)[.\[]", path, maxsplit=1)[0]
        if var in history and field not in flows:
            name = field if field[:1] not in ("", "[") else f"result{field}"
            step = Step(f"it is returned as `{name}`", computation._span, history[var])
            flows[field] = Flow(
                Destination.CLIENT if field in taken else Destination.CALLER, name, False, step
            )
    return list(flows.values())
