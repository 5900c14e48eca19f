"""Runs a process with whole rounds on a virtual clock."""

from collections.abc import Collection, Mapping
from typing import Any

import fedtypes as ft
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.clock.settings import VirtualClock, loses_clients, transfer_seconds
from fedtypes.simulation.clock.timeline import Fate, Ticket, Timeline, share_of
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.trainers.gossip import GossipTrainer
from fedtypes.simulation.training.trainers.trainer import ProcessTrainer, Trainer


class ClockedTrainer(Trainer):
    """Starts a cohort, waits until enough have replied or none is left, and trains those who replied."""

    def __init__(self, inner: ProcessTrainer, selection: ClientSelection, clock: VirtualClock) -> None:
        if isinstance(inner, GossipTrainer):
            inner.check_size(len(selection.client_data.client_ids))
            if loses_clients(clock):
                hint = "model absent clients by a topology that changes"
                raise FedtypesValueError("gossip has no dropouts, time-outs or over-selection", hint=hint)
        self._inner, self._selection, self._clock = inner, selection, clock
        self._traffic, self._timeline = ft.analyze_traffic(inner.process.next), Timeline(clock, selection)
        self._server_seconds = transfer_seconds(clock, self._traffic.download, self._traffic.upload)
        self.state = inner.state

    def step(self, round_num: int) -> dict[str, Any]:
        timeline, tickets = self._timeline, self._timeline.tickets(round_num)
        for ticket in tickets:
            timeline.start(ticket, round_num - 1, self._transfers_of(ticket.position, round_num))
        replied: list[Ticket] = []
        wanted = share_of(len(tickets), 1 / (1 + self._clock.over_selection))
        while timeline and len(replied) < wanted:
            if (flight := timeline.advance()).fate == Fate.ARRIVES:
                replied.append(flight.ticket)
        still_training = len(timeline)
        timeline.recall()
        cohort = self._selection.cohort([ticket.position for ticket in sorted(replied)], round_num)
        metrics = self._inner.train(round_num, cohort)
        self.state = self._inner.state
        return metrics | {"clients_training": still_training}

    def totals(self, round_num: int) -> dict[str, Any]:
        return self._inner.totals(round_num) | self._timeline.totals()

    def reason_to_stop(self, round_num: int) -> str | None:
        return self._inner.reason_to_stop(round_num)

    def dropped_clients(self, known: Collection[Any]) -> list[Any]:
        return self._inner.dropped_clients(known)

    def model(self) -> dict[str, Any]:
        return self._inner.model()

    def set_model(self, model: Mapping[str, Any]) -> None:
        self._inner.set_model(model)
        self.state = self._inner.state

    def snapshot(self) -> Any:
        return self._inner.snapshot() | {"timeline": self._timeline.snapshot()}

    def restore(self, snapshot: Any) -> None:
        self._inner.restore(snapshot)
        self._timeline.restore(snapshot["timeline"])
        self.state = self._inner.state

    def _transfers_of(self, position: int, round_num: int) -> float:
        if not isinstance(self._inner, GossipTrainer):
            return self._server_seconds
        size = self._traffic.per_neighbor
        peers = len(self._inner.process.topology.mixing(round_num - 1)[position].neighbors) - 1
        return self._server_seconds + peers * transfer_seconds(self._clock, size, size)
