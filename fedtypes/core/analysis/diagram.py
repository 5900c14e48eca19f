"""A computation as a sequence diagram between the server and the clients, and that diagram in Mermaid."""

import enum
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fedtypes.core.analysis.listing import count_operations, short_span
from fedtypes.core.analysis.messages import Direction, graph_of, parameter_paths
from fedtypes.core.analysis.traffic import Transfer, analyze_traffic, timeline
from fedtypes.core.federated.primitives import MAP
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.types import CLIENTS, SERVER, Placement
from fedtypes.core.types.leaves import leaf_paths

_LABEL_LENGTH = 48
# The order of events within one round trip.
_PHASES = {SERVER: 0, Direction.DOWN: 1, CLIENTS: 2, Direction.PEERS: 2, Direction.UP: 3}


class Kind(enum.Enum):
    """What an event is, if it is no message."""

    WORK = enum.auto()
    BOUNDARY = enum.auto()  # The arguments or the results.


@attrs.frozen
class Note:
    """Something that happens at one place, or at both if `place` is None."""

    kind: Kind
    place: Placement | None
    label: str
    detail: str = ""


@attrs.frozen
class Arrow:
    """A message."""

    direction: Direction
    label: str
    detail: str


@attrs.frozen
class Diagram:
    """The events of one call, from the top down."""

    title: str
    events: tuple[Note | Arrow, ...]


def to_diagram(computation: Computation) -> Diagram:
    """The arguments, local work, messages and results of `computation`."""
    graph = graph_of(computation)
    if graph.placed_var is None:
        signature = shortened(str(computation.type_signature), 2 * _LABEL_LENGTH)
        note = Note(Kind.WORK, None, count_operations(graph), signature)
        return Diagram(f"{computation.__name__}: runs in one place", (note,))
    events = (
        *_boundary("takes", graph.params, parameter_paths(computation)),
        *_steps(graph),
        *_boundary("returns", graph.outputs, leaf_paths(computation.type_signature.result)),
    )
    return Diagram(f"{computation.__name__}: {analyze_traffic(computation)}", events)


def shortened(text: str, length: int = _LABEL_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _boundary(verb: str, variables: Sequence[Var], paths: Sequence[str]) -> Iterator[Note]:
    for place in (SERVER, CLIENTS, None):
        here = [(v, path) for v, path in zip(variables, paths) if getattr(v.type, "placement", None) is place]
        # A field goes by its name, and one without a name by its type.
        names = [re.split(r"[.\[]", path)[0] or str(getattr(v.type, "member", v.type)) for v, path in here]
        if names:
            yield Note(Kind.BOUNDARY, place, shortened(f"{verb} {', '.join(dict.fromkeys(names))}"))


def _steps(graph: Graph) -> Iterator[Note | Arrow]:
    """The work and the messages, in the order in which a deployment would batch them into round trips."""
    steps: list[tuple[tuple[int, int], Any]] = []
    for node, trip, transfers in timeline(graph):
        steps += [((each.trip, _PHASES[each.direction]), each) for each in transfers]
        if node.op is MAP and node.params["body"].nodes:
            steps.append(((trip, _PHASES[node.params["placement"]]), node))
    ordered = [step for _, step in sorted(steps, key=operator.itemgetter(0))]
    for place, group in itertools.groupby(ordered, _place_of_work):
        if place is None:
            yield from map(_arrow, group)
        else:
            yield _work(place, list(group))


def _place_of_work(step: Node | Transfer) -> Placement | None:
    return step.params["placement"] if isinstance(step, Node) else None


def _work(place: Placement, nodes: list[Node]) -> Note:
    lines = ", ".join(filter(None, dict.fromkeys(short_span(node.span) for node in nodes)))
    return Note(
        Kind.WORK, place, count_operations(*(node.params["body"] for node in nodes)), shortened(lines)
    )


def _arrow(transfer: Transfer) -> Arrow:
    return Arrow(transfer.direction, str(transfer), shortened(short_span(transfer.span)))


_ARROWS = {Direction.DOWN: "S->>C", Direction.UP: "C->>S", Direction.PEERS: "C->>C"}
_PLACES = {SERVER: "S", CLIENTS: "C", None: "S,C"}


def to_mermaid(computation: Computation) -> str:
    """The diagram in Mermaid's language, which GitHub and many documentation tools draw."""
    diagram = to_diagram(computation)
    lines = [f"title {_escaped(diagram.title)}", "participant S as Server", "participant C as Clients"]
    for event in diagram.events:
        head = _ARROWS[event.direction] if isinstance(event, Arrow) else f"Note over {_PLACES[event.place]}"
        lines.append(f"{head}: {'<br/>'.join(map(_escaped, filter(None, (event.label, event.detail))))}")
    return "\n    ".join(["sequenceDiagram", *lines])


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,:()\[\]?*=@…-]", lambda match: f"#{ord(match[0])};", text)
