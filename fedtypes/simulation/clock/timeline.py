"""The clients in flight, in the order in which their visits end. It knows nothing of what they compute."""

import enum
import functools
import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.program.state.checkpoints import LazySequence
from fedtypes.simulation.clock.delays import Visit, seconds_of
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.data.common import generator
from fedtypes.simulation.data.selection import ClientSelection

VIRTUAL_TIME = "virtual_time_in_seconds"
_FORMAT_VERSION = 1


class Fate(enum.IntEnum):
    """How a visit ends. Checkpoints store these numbers."""

    ARRIVES = 0
    DROPPED = 1
    TIMED_OUT = 2


class Ticket(NamedTuple):
    """A client's turn to start: the sampler's draw that chose it, its seat there, and its position."""

    draw: int
    seat: int
    position: int


class Flight(NamedTuple):
    """A visit under way. Flights sort by their end, and then by the order in which they started."""

    end: float
    number: int
    fate: int
    version: int
    ticket: Ticket


_FLIGHT_TYPE = ft.type_from_tensors(
    Flight._make([np.float64(0), *np.zeros(3, np.int64), Ticket._make(np.zeros(3, np.int64))])
)


def share_of(count: int, share: float) -> int:
    """The fewest of `count` clients that make up the share. Unrounded, 0.28 of 25 would be 8."""
    return max(math.ceil(round(count * share, 9)), min(count, 1))


class Timeline:
    """The moving part of a `VirtualClock`.

    Attributes:
        now: The virtual time.
        lost: How many visits have come to nothing, by the reason.
    """

    def __init__(self, clock: VirtualClock, selection: ClientSelection) -> None:
        self._clock, self._selection, self._ids = clock, selection, selection.client_data.client_ids
        self._ranks = (generator(clock.seed, "ranks").permutation(len(self._ids)) + 0.5) / len(self._ids)
        self._visits = np.zeros(len(self._ids), np.int32)
        self._flights: list[Flight] = []
        self._busy: set[int] = set()
        self._started = 0
        self.now = 0.0
        self.lost = dict.fromkeys(("dropped", "timed_out", "discarded"), 0)

    def __len__(self) -> int:
        return len(self._flights)

    def __iter__(self) -> Iterator[Flight]:
        return iter(self._flights)

    def tickets(self, draw: int) -> list[Ticket]:
        """The cohort of one draw of the sampler. It is shuffled, so that no client wins every tie."""
        positions = np.asarray(self._selection.sampler.sample(draw)).tolist()
        seats = generator(self._clock.seed, "seats", draw).permutation(len(positions)).tolist()
        return [Ticket(draw, seat, positions[seat]) for seat in seats]

    def tickets_of_idle(self) -> list[Ticket]:
        """For a sampler that draws everyone in order: each idle client's seat in its own next draw."""
        idle = sorted(set(range(len(self._ids))) - self._busy, key=self._ranks.item)
        return [Ticket(self._visits.item(position) + 1, position, position) for position in idle]

    def is_idle(self, ticket: Ticket) -> bool:
        """Whether the client is not in flight."""
        return ticket.position not in self._busy

    def start(self, ticket: Ticket, version: int, transfer_seconds: float) -> None:
        """Puts a client to work now. How and when its visit ends is settled at once."""
        position, count = ticket.position, int(self._visits[ticket.position])
        # The same client's same visit takes equally long under every algorithm.
        random = generator(self._clock.seed, "visit", position, count)
        luck, moment = random.random(2).tolist()
        rank = self._ranks.item(position)
        visit = Visit(self._ids[position], count, rank, random, lambda: self._sizes[position])
        seconds, fate = seconds_of(self._clock.delay, visit) + transfer_seconds, Fate.ARRIVES
        if luck < self._clock.dropout_rate:
            seconds, fate = seconds * moment, Fate.DROPPED
        if self._clock.timeout is not None and seconds > self._clock.timeout:
            seconds, fate = self._clock.timeout, Fate.TIMED_OUT
        heapq.heappush(self._flights, Flight(self.now + seconds, self._started, fate.value, version, ticket))
        self._busy.add(position)
        self._visits[position] += 1
        self._started += 1

    def is_due(self) -> bool:
        """Whether another visit ends at this very moment."""
        return bool(self._flights) and self._flights[0].end <= self.now

    def advance(self) -> Flight:
        """Moves to the end of the next visit."""
        flight = heapq.heappop(self._flights)
        self._busy.discard(flight.ticket.position)
        self.now = flight.end
        if flight.fate != Fate.ARRIVES:
            self.lost[Fate(flight.fate).name.lower()] += 1
        return flight

    def recall(self) -> None:
        """Discards the work of all who are still in flight."""
        self.lost["discarded"] += len(self._flights)
        self._flights, self._busy = [], set()

    def totals(self) -> dict[str, Any]:
        """The clock's metrics that add up over the rounds."""
        return {VIRTUAL_TIME: self.now, "lost": dict(self.lost)}

    def snapshot(self) -> dict[str, Any]:
        """What `restore` takes."""
        flights = sorted(self._flights)  # A sorted list is also a heap.
        return {
            "format_version": _FORMAT_VERSION,
            "now": self.now,
            "lost": dict(self.lost),
            "visits": self._visits.copy(),
            "flights": LazySequence(_FLIGHT_TYPE, lambda: flights),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Returns to the moment of a snapshot."""
        if (found := snapshot["format_version"]) != _FORMAT_VERSION:
            message = f"the checkpoint's clock has format version {found}, not {_FORMAT_VERSION}"
            raise FedtypesValueError(message, Code.FORMAT, hint="upgrade fedtypes")
        self.now, self.lost, self._visits = snapshot["now"], snapshot["lost"], np.array(snapshot["visits"])
        self._flights = [ft.tree_map(lambda x: np.asarray(x).item(), each) for each in snapshot["flights"]]
        self._busy = {flight.ticket.position for flight in self._flights}
        self._started = int(self._visits.sum())
        self._check_tickets()

    def _check_tickets(self) -> None:
        """A flight finds its data by its draw and seat, which another sampler gives to another client."""
        tickets = {flight.ticket for flight in self._flights}
        for draw in {ticket.draw for ticket in tickets}:
            tickets.difference_update(self.tickets(draw))
        if tickets:
            message = f"the checkpoint has clients in flight that {self._selection.sampler!r} did not draw"
            raise FedtypesValueError(message, Code.COHORT, hint="resume with the sampler that began the run")

    @functools.cached_property
    def _sizes(self) -> list[int]:
        """Only some delays need these, and data that is made on demand is costly to count."""
        sizes = map(int, self._selection.client_data.client_sizes)
        return [self._selection._workload(position, size) for position, size in enumerate(sizes)]
