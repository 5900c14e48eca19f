"""Which trainer runs which kind of process."""

from collections.abc import Callable
from typing import Any

from fedtypes.algorithms import AsynchronousProcess, DecentralizedProcess
from fedtypes.core.containers import describe
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.budget import AnyBudget, accounts_of
from fedtypes.simulation.training.trainers.asynchronous import AsynchronousTrainer
from fedtypes.simulation.training.trainers.gossip import GossipTrainer
from fedtypes.simulation.training.trainers.synchronous import ClockedTrainer
from fedtypes.simulation.training.trainers.trainer import ProcessTrainer, Trainer


def trainer_for(
    process: Any,
    select: Callable[[int], Any],
    clock: VirtualClock | None = None,
    client_states: ClientStateStore | None = None,
    budget: AnyBudget | None = None,
) -> Trainer:
    """An asynchronous process always has a clock, by default one on which every visit takes a second."""
    if isinstance(process, AsynchronousProcess):
        if client_states is not None:
            raise FedtypesTypeError("an asynchronous process has no stateful clients to store")
        return AsynchronousTrainer(process, _known(select), clock or VirtualClock(1.0))
    kind = GossipTrainer if isinstance(process, DecentralizedProcess) else ProcessTrainer
    trainer = kind(process, select, client_states, budget, accounts_of(process, select, clock, budget))
    return trainer if clock is None else ClockedTrainer(trainer, _known(select), clock)


def _known(select: Any) -> ClientSelection:
    if not isinstance(select, ClientSelection):
        message = f"a clock must know who the clients are, and they are selected by {describe(select)}"
        raise FedtypesTypeError(message, hint="select them by a `ClientSelection`")
    return select
