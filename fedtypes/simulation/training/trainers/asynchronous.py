"""Runs an asynchronous process on a virtual clock."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.algorithms import AsynchronousProcess
from fedtypes.algorithms.learner import Upload
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.clock.pacing import Continuous, Quorum
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.clock.work import Workshop
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.cohorts import check_settings, naming_clients
from fedtypes.simulation.training.trainers.trainer import Tally, Trainer, as_dict


class AsynchronousTrainer(Trainer):
    """Plays out a round on the clock, trains the clients whose uploads arrived, and runs the server."""

    def __init__(self, process: AsynchronousProcess, selection: ClientSelection, clock: VirtualClock) -> None:
        if clock.over_selection:
            hint = "an asynchronous server waits for no straggler, so leave it at 0"
            raise FedtypesValueError("`over_selection` is for synchronous algorithms", hint=hint)
        takes: Any = process.work.type_signature.parameter
        check_settings(takes[1], selection)
        self._pacing = (Continuous if process.quorum is None else Quorum)(process, selection, clock)
        self._workshop, self._tally = Workshop(process, selection), Tally(selection)
        self._receive, self._conclude = _server(process)
        self._ids, self.state = selection.client_data.client_ids, process.initialize()
        self._dropped: list[Any] = []
        self._workshop.publish(0, process.send(self.state), ())

    def step(self, round_num: int) -> dict[str, Any]:
        version, size, timeline = round_num - 1, self._workshop.batch_size, self._pacing.timeline
        received = self._pacing.run_round(version)
        staleness = np.array([version - flight.version for flight in received], np.int32)
        in_flight = [flight for flight in timeline if self._pacing.can_count(flight, round_num)]

        def arrivals(start: int) -> list[Any]:
            later = itertools.chain(received[start + size :], in_flight)
            flights = received[start : start + size]
            with naming_clients(self._ids):
                uploads = self._workshop.uploads(flights, later)
            for flight, upload in zip(flights, uploads):
                if isinstance(upload, Upload) and upload.sums["non_finite"]:
                    self._dropped.append(self._ids[flight.ticket.position])
            return list(zip(uploads, staleness[start:]))

        self._dropped = []
        *earlier, last = range(0, len(received) or 1, size)
        for start in earlier:
            self.state = self._receive(self.state, arrivals(start))
        self.state, metrics, message = self._conclude(self.state, arrivals(last))
        self._workshop.publish(round_num, message, in_flight)
        self._tally.add(len(received), metrics)
        return as_dict(metrics) | {"staleness": staleness, "clients_training": len(timeline)}

    def dropped_clients(self, known: Collection[Any]) -> list[Any]:
        return sorted(self._dropped)

    def totals(self, round_num: int) -> dict[str, Any]:
        return self._tally.totals() | self._pacing.timeline.totals()

    def snapshot(self) -> Any:
        parts = {"pacing": self._pacing.snapshot(), "versions": self._workshop.snapshot()}
        return {"state": self.state, **self._tally.snapshot(), **parts}

    def restore(self, snapshot: Any) -> None:
        self.state = snapshot["state"]
        self._tally.restore(snapshot)
        self._pacing.restore(snapshot["pacing"])
        self._workshop.restore(snapshot["versions"])


def _server(process: AsynchronousProcess) -> tuple[Any, Any]:
    """Two computations that receive many uploads in one call, which saves copying the state for each."""

    def receive(state: Any, arrivals: Any) -> Any:
        return arrivals.reduce(state, lambda state, arrival: process.receive(state, *arrival))

    def conclude(state: Any, arrivals: Any) -> Any:
        state, metrics = process.step(receive(state, arrivals))
        return state, metrics, process.send(state)

    types = process.state_type, ft.SequenceType((process.work.type_signature.result, np.int32))
    return ft.numpy_computation(receive, *types), ft.numpy_computation(conclude, *types)
