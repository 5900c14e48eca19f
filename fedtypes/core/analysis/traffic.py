"""How many bytes each client sends and gets in one call, and in how many round trips."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from fedtypes.core.analysis.messages import Direction, Message, graph_of, is_at_clients, messages
from fedtypes.core.federated.selection import SELECT
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.spans import Span
from fedtypes.core.types import TensorType, Type
from fedtypes.core.types.classes import STRING
from fedtypes.core.types.leaves import leaf_types


@attrs.frozen
class Transfer:
    """One message to or from each client.

    Attributes:
        direction: "down" from the server, "up" to it, or to "peers".
        bytes: Its size for one client, and with peers for one neighbour. None if types do not tell.
        trip: The round trip that it belongs to, counted from 1.
        once: Whether a client gets it in its first call only, as it does frozen weights.
    """

    intrinsic: str
    direction: Direction
    bytes: int | None
    trip: int
    span: Span | None
    once: bool = False

    def __str__(self) -> str:
        return f"{self.intrinsic}: {format_bytes(self.bytes)} {_WORDS[self.direction]}" + " once" * self.once


_WORDS = {Direction.DOWN: "down", Direction.UP: "up", Direction.PEERS: "to each neighbour"}


@attrs.frozen
class Traffic:
    """What one call costs each client. A count of bytes is None if the types do not tell it."""

    transfers: tuple[Transfer, ...]

    @property
    def download(self) -> int | None:
        """The bytes that a client gets from the server in each call."""
        return self._total(Direction.DOWN)

    @property
    def download_once(self) -> int | None:
        """The bytes that it gets besides in its first call: the frozen weights."""
        return _sum(each.bytes for each in self.transfers if each.once)

    @property
    def upload(self) -> int | None:
        """The bytes that a client sends to the server."""
        return self._total(Direction.UP)

    @property
    def per_neighbor(self) -> int | None:
        """The bytes that a client sends to each of its neighbours."""
        return self._total(Direction.PEERS)

    @property
    def round_trips(self) -> int:
        """How many exchanges with the server must follow one another."""
        return max((each.trip for each in self.transfers if each.direction is not Direction.PEERS), default=0)

    def _total(self, direction: Direction) -> int | None:
        return _sum(each.bytes for each in self.transfers if each.direction is direction and not each.once)

    def __str__(self) -> str:
        shown = [way for way in Direction if way is not Direction.PEERS or self._total(way) != 0]
        sizes = ", ".join(f"{format_bytes(self._total(way))} {_WORDS[way]}" for way in shown)
        once = "" if self.download_once == 0 else f", and {format_bytes(self.download_once)} down once"
        return f"{sizes}, {self.round_trips} round trip{'s' * (self.round_trips != 1)}{once}"


def format_bytes(count: int | None) -> str:
    """A size as people read it, in powers of 1000."""
    if count is None:
        return "unknown size"
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _sum(sizes: Iterable[int | None]) -> int | None:
    listed = list(sizes)
    return None if None in listed else sum(filter(None, listed))


def _bytes(leaf: Type, copies: int = 1) -> int | None:
    if not isinstance(leaf, TensorType) or leaf.dtype == STRING or leaf.shape is None or None in leaf.shape:
        return None
    return copies * leaf.dtype.itemsize * math.prod(size or 0 for size in leaf.shape)


def message_bytes(node: Node, message: Message) -> int | None:
    """The size of a message that `node` sends, or None if types do not tell it."""
    return _sum(_size(node, value) for value in message.values)


def _size(node: Node, value: Var) -> int | None:
    if node.op is SELECT and value in node.outputs:  # The one sequence whose length a type tells.
        (keys,) = node.inputs[0].type.member.shape
        return _sum(_bytes(leaf, keys) for leaf in leaf_types(value.type.member.element))
    return _bytes(value.type.member)


def timeline(graph: Graph) -> Iterator[tuple[Node, int, list[Transfer]]]:
    """Each node of `graph`, the first round trip that can use its results, and what it sends."""
    # At the server, how many trips must end before a value exists. At the clients, the trip in which it does.
    trips: dict[Var, int] = {}
    for node in graph.nodes:
        at_clients = max((trips.get(var, 1) for var in node.inputs if is_at_clients(var)), default=1)
        trip = max((trips.get(var, 0) for var in node.inputs if not is_at_clients(var)), default=0)
        transfers = []
        for message in messages(node):
            if message.direction is Direction.DOWN:
                at_clients = trip + 1
            elif message.direction is Direction.UP:
                trip = max(trip, at_clients)
            size = message_bytes(node, message)
            transfers.append(
                Transfer(message.intrinsic, message.direction, size, at_clients, node.span, message.once)
            )
        trips.update((var, at_clients if is_at_clients(var) else trip) for var in node.outputs)
        yield node, at_clients if any(map(is_at_clients, node.outputs)) else trip + 1, transfers


def analyze_traffic(computation: Any) -> Traffic:
    """The bytes down to and up from each client in one call of `computation`, and its round trips.

    It counts the elements of each intrinsic's operands at the size of their dtype, and no framing.
    """
    return Traffic(tuple(each for *_, transfers in timeline(graph_of(computation)) for each in transfers))
