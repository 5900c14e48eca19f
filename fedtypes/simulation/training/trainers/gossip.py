"""Runs a decentralized process."""

from typing import Any

from fedtypes.algorithms import DecentralizedProcess
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.simulation.training.trainers.trainer import ProcessTrainer, Round, as_dict

_HINT = "every client gossips in every round, so use no sampler"


class GossipTrainer(ProcessTrainer):
    """Gives each round its graph, and observes the clients' models after it."""

    process: DecentralizedProcess
    _members: list[Any] | None = None

    def check_size(self, count: int) -> None:
        """Raises unless the topology has that many clients."""
        if count != self.process.topology.num_clients:
            message = f"the topology has {self.process.topology.num_clients} clients, and the run has {count}"
            raise FedtypesValueError(message, Code.COHORT, hint=_HINT)

    def _next_with_states(self, given: Round) -> Any:
        self._check_members(given.ids or [])
        mixing = self.process.topology.mixing(given.number - 1)
        state, metrics, states = self.process.next(given.state, given.datasets, given.client_states, mixing)
        state, observed = self.process.observe(state, states)
        return state, as_dict(metrics) | as_dict(observed), states

    def _check_members(self, ids: list[Any]) -> None:
        self.check_size(len(ids))
        if self._members not in (None, ids):
            raise FedtypesValueError("the round has other clients than the last", Code.COHORT, hint=_HINT)
        self._members = ids
