"""Computes the uploads of clients in flight: late, so that little is held, and many at a time."""

import contextlib
import functools
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.algorithms import AsynchronousProcess
from fedtypes.algorithms.placement import first_key
from fedtypes.core.language.context import current_executor
from fedtypes.core.shared import share_like
from fedtypes.program.state.checkpoints import LazySequence
from fedtypes.runtime.cpu.native.target import count_cores
from fedtypes.simulation.clock.timeline import Flight, Ticket
from fedtypes.simulation.data.census import sizes_of
from fedtypes.simulation.data.selection import ClientSelection

_BATCH_BYTES, _MOST_CLIENTS = 64 << 20, 256
_CLIENTS_PER_DEVICE = 4  # With fewer, the devices would mostly wait for the batch's largest client.


class Workshop:
    """Holds the versions that clients started from, and trains those clients on the devices.

    An upload is a pure function of its flight, so it does not matter when, or beside whom, it is computed.

    Attributes:
        batch_size: How many uploads may be asked for at once. It depends on the types alone.
    """

    def __init__(self, process: AsynchronousProcess, selection: ClientSelection) -> None:
        upload_bytes = ft.analyze_traffic(process.exchange).upload or 1
        self.batch_size = max(1, min(_BATCH_BYTES // upload_bytes, _MOST_CLIENTS))
        self._train, self._message_type = _training(process), process.send.type_signature.result
        self._cohort, self._sizes = functools.lru_cache(64)(selection), sizes_of(selection.client_data)
        self._messages: Mapping[int, Any] = {}
        self._ready: dict[int, Any] = {}

    def publish(self, version: int, message: Any, wanted: Sequence[Flight]) -> None:
        """Adds a version, and forgets all that the flights which can still count do not need."""
        self._messages = {f.version: self._messages[f.version] for f in wanted} | {version: message}
        self._ready = {f.number: self._ready[f.number] for f in wanted if f.number in self._ready}

    def uploads(self, flights: Sequence[Flight], later: Iterable[Flight]) -> list[Any]:
        """The uploads of `flights`. If they would leave devices idle, the next of `later` train with them."""
        if missing := self._missing(flights):
            devices = getattr(current_executor(), "devices", None) or count_cores()
            room = max(devices, min(_CLIENTS_PER_DEVICE * devices, self.batch_size)) - len(missing)
            if room > 0 and (ahead := heapq.nsmallest(room, self._missing(later))):
                # A client's error belongs to its own turn, which may never come.
                with contextlib.suppress(ft.FedtypesError):
                    self._compute(missing + ahead)
            self._compute(self._missing(missing))
        return [self._ready.pop(flight.number) for flight in flights]

    def snapshot(self) -> LazySequence:
        """The versions. Uploads are left out, and computed again."""
        entry = ft.StructType([ft.TensorType(np.int64), self._message_type], tuple)
        versions = sorted(self._messages.items())
        return LazySequence(entry, lambda: versions)

    def restore(self, snapshot: LazySequence) -> None:
        """Returns to the moment of a snapshot."""
        like = next(iter(self._messages.values()))
        self._messages, self._ready = {}, {}
        for version, message in snapshot:  # Each has the frozen weights, which one copy serves.
            like = self._messages[int(version)] = ft.tree_map(share_like, message, like)

    def _missing(self, flights: Iterable[Flight]) -> list[Flight]:
        return [flight for flight in flights if flight.number not in self._ready]

    def _compute(self, flights: Sequence[Flight]) -> None:
        if not flights:
            return
        if (sizes := self._sizes) is not None:  # With the largest first, the devices finish together.
            flights = sorted(flights, key=lambda flight: -sizes[flight.ticket.position])
        numbers, tickets = [flight.number for flight in flights], [flight.ticket for flight in flights]
        messages, datasets = [self._messages[f.version] for f in flights], list(map(self._dataset, tickets))
        try:
            self._ready.update(zip(numbers, self._train(messages, datasets, numbers)))
        except ft.FedtypesError as error:
            if error.client is not None:  # Its place in a batch would tell the user nothing.
                error.client = tickets[error.client].position
            raise

    def _dataset(self, ticket: Ticket) -> Any:
        return self._cohort(ticket.draw)[ticket.seat]


def _training(process: AsynchronousProcess) -> Any:
    """The computation in which each client works on a message of its own."""

    def work(message: Any, data: Any, number: Any) -> Any:
        return process.work(message, data, ft.ops.random.fold_in(first_key(process.seed, "clients"), number))

    def train(messages: Any, client_data: Any, numbers: Any) -> Any:
        return ft.federated_map(work, (messages, client_data, numbers))

    takes: Any = process.work.type_signature.parameter
    return ft.federated_computation(train, *map(ft.type_at_clients, (takes[0], takes[1], np.int64)))
