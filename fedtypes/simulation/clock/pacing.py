"""When the clients of an asynchronous process start, and which uploads make up each round.

Nothing here depends on what is computed, so a round is known in full before any of its clients train.
"""

import abc
from typing import Any

import fedtypes as ft
from fedtypes.algorithms import AsynchronousProcess
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.clock.settings import VirtualClock, transfer_seconds
from fedtypes.simulation.clock.timeline import Fate, Flight, Ticket, Timeline, share_of
from fedtypes.simulation.data.samplers import UniformSampler
from fedtypes.simulation.data.selection import ClientSelection

_MOST_LOSSES = 10_000  # In a row, beyond those in flight, before a round is taken to be endless.


class Pacing(abc.ABC):
    """Moves a timeline from the end of one round to the end of the next."""

    def __init__(self, process: AsynchronousProcess, selection: ClientSelection, clock: VirtualClock) -> None:
        traffic = ft.analyze_traffic(process.exchange)
        self.timeline = Timeline(clock, selection)
        self._process, self._transfer = process, transfer_seconds(clock, traffic.download, traffic.upload)

    @abc.abstractmethod
    def run_round(self, version: int) -> list[Flight]:
        """The uploads that the server receives while it is at `version`, in order."""

    def can_count(self, flight: Flight, version: int) -> bool:
        """Whether the flight brings an upload that a server at `version` would take."""
        limit = self._process.max_staleness
        return flight.fate == Fate.ARRIVES and (limit is None or version - flight.version <= limit)

    def snapshot(self) -> dict[str, Any]:
        """What `restore` takes."""
        return {"timeline": self.timeline.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Returns to the moment of a snapshot."""
        self.timeline.restore(snapshot["timeline"])

    def _advance(self, version: int, received: list[Flight]) -> Flight:
        flight = self.timeline.advance()
        if self.can_count(flight, version):
            received.append(flight)
        elif flight.fate == Fate.ARRIVES:
            self.timeline.lost["discarded"] += 1
        return flight


class Continuous(Pacing):
    """Keeps the sampler's `size` in flight. Its draws form a queue, in which a busy client loses its turn."""

    def __init__(self, process: AsynchronousProcess, selection: ClientSelection, clock: VirtualClock) -> None:
        super().__init__(process, selection, clock)
        self._size = getattr(selection.sampler, "size", 0)
        if not self._size:
            message = f"{selection.sampler!r} has no `size`, which is the number of clients in flight"
            raise FedtypesValueError(message, hint="use a uniform or an epoch sampler")
        sampler = selection.sampler
        self._takes_everyone = type(sampler) is UniformSampler and sampler.size == sampler.population
        self._served = 0
        self._queue: list[Ticket] = []

    def run_round(self, version: int) -> list[Flight]:
        received: list[Flight] = []
        losses = 0
        while len(received) != self._process.buffer_size:
            # Newcomers wait for all uploads of this moment, so that they start from the newest version.
            if not self.timeline.is_due():
                self._fill(version)
            losses = 0 if self.can_count(self._advance(version, received), version) else losses + 1
            if losses > _MOST_LOSSES + self._size:
                message = f"{losses} clients in a row were lost, so this round may never end"
                raise FedtypesValueError(message, hint="is the clock's `timeout` shorter than every visit?")
        return received

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"served": self._served}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._served, self._queue = snapshot["served"], []

    def _fill(self, version: int) -> None:
        if self._takes_everyone:  # The queue would spend a whole draw to find each idle client.
            for ticket in self.timeline.tickets_of_idle():
                self.timeline.start(ticket, version, self._transfer)
        while len(self.timeline) < self._size:
            if self.timeline.is_idle(ticket := self._next_ticket()):
                self.timeline.start(ticket, version, self._transfer)

    def _next_ticket(self) -> Ticket:
        draws, turn = divmod(self._served, self._size)
        if turn == 0 or not self._queue:
            self._queue = self.timeline.tickets(draws + 1)
            if (found := len({ticket.position for ticket in self._queue})) != self._size:
                raise FedtypesValueError(f"a sampler of size {self._size} drew {found} different clients")
        self._served += 1
        return self._queue[turn]


class Quorum(Pacing):
    """Starts the idle clients of one cohort in each round, and waits for a share of them."""

    def run_round(self, version: int) -> list[Flight]:
        assert self._process.quorum is not None
        cohort = list(filter(self.timeline.is_idle, self.timeline.tickets(version + 1)))
        for ticket in cohort:
            self.timeline.start(ticket, version, self._transfer)
        received: list[Flight] = []
        pending, wanted = len(cohort), share_of(len(cohort), self._process.quorum)
        if not cohort and self.timeline:  # Otherwise time would stand still while all are busy.
            self._advance(version, received)
        while (pending and wanted > 0) or self.timeline.is_due():
            if (flight := self._advance(version, received)).version == version:
                pending, wanted = pending - 1, wanted - (flight.fate == Fate.ARRIVES)
        return received
