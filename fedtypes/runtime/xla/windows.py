"""Fetches a cohort in windows of clients. A program runs one while the host prepares the next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.data.streams import Finite, Stream, Table
from fedtypes.core.federated.primitives import as_client
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import PerClient, evaluate
from fedtypes.core.language.arguments import CohortLeaf
from fedtypes.core.shared import find_shared
from fedtypes.runtime.backend import Column
from fedtypes.runtime.planner.stages import POSITION
from fedtypes.runtime.reduction_tree import CohortShard
from fedtypes.runtime.xla.feeds import finite
from fedtypes.runtime.xla.pipeline import Split

_MOST_CLIENTS = 2**13


@attrs.frozen(eq=False)
class Window:
    """For each client from `start` on, its own values followed by the sequences made of them.

    Among the stage's values, the first of those has the number `first_own`.
    """

    start: int
    first_own: int
    clients: list[list[Any]] = attrs.field(factory=list)

    def column(self, number: int) -> list[Any]:
        return [client[number - self.first_own] for client in self.clients]


def fetch(columns: Sequence[Column], position: int) -> list[Any]:
    """One client's leaves."""
    items: dict[Any, list[Any]] = {}
    for column in columns:
        if isinstance(column, CohortLeaf) and column.cohort not in items:
            items[column.cohort] = column.cohort.fetch(position)
    return [x.values[position] if isinstance(x, PerClient) else items[x.cohort][x.index] for x in columns]


@attrs.frozen(eq=False)
class Fetcher:
    """
    Attributes:
        shared: The stage's shared values. Those that the pipelines read are on the host.
        most_bytes: What the clients of a window may hold, with the `kept_bytes` that each gives back.
    """

    parts: Split
    shared: Sequence[Any]
    columns: Sequence[Column]
    sizes: Mapping[Symbol, int]
    most_bytes: int
    kept_bytes: int

    def windows(self, shard: CohortShard) -> Iterator[Window]:
        """The clients before one that raises still get their window, since their errors come first."""
        window, size = Window(shard.start, len(self.shared)), 0
        read = [i - len(self.shared) for i in self.parts.inputs if i >= len(self.shared)]
        for position in range(shard.start, shard.stop):
            try:
                leaves = self._client(position, read)
            except Exception:
                if window.clients:
                    yield window
                raise
            window.clients.append(leaves)
            size += self.kept_bytes + sum([_bytes(leaves[i]) for i in read])
            if size >= self.most_bytes or len(window.clients) == _MOST_CLIENTS or position + 1 == shard.stop:
                yield window
                window, size = Window(position + 1, len(self.shared)), 0

    def _client(self, position: int, read: Sequence[int]) -> list[Any]:
        leaves = fetch(self.columns, position)
        if self.parts.host.nodes:
            with as_client(position):
                leaves += evaluate(
                    self.parts.host, [*self.shared, *leaves], {**self.sizes, POSITION: position}
                )
        for i in read:
            if isinstance(leaves[i], Stream) and not isinstance(leaves[i], Finite):
                leaves[i] = finite(leaves[i], position)
        return leaves


def _bytes(leaf: Any) -> int:
    if isinstance(leaf, Table):
        return len(leaf.rows) * sum([x.nbytes // (len(x) or 1) for x in leaf.columns])
    if isinstance(leaf, Finite):
        return sum(x.nbytes for element in leaf for x in element)
    return int(leaf.nbytes) if find_shared(leaf) is None else 0
