"""The training loop, as users call it."""

from collections.abc import Callable, Iterable
from typing import Any

from fedtypes.algorithms import AsynchronousProcess
from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.context import current_executor
from fedtypes.core.templates import IterativeProcess
from fedtypes.program import AsyncExecutionContext, FederatedContext, ProgramStateManager, ReleaseManager
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.training.board import TrainingBoard
from fedtypes.simulation.training.budget import budget_of
from fedtypes.simulation.training.rounds import Plan, run_rounds
from fedtypes.simulation.training.stopping import EarlyStopping
from fedtypes.simulation.training.trainers.kinds import trainer_for


def run_training_process(
    training_process: IterativeProcess | AsynchronousProcess,
    training_selection_fn: Callable[[int], Any],
    total_rounds: int,
    evaluation_fn: Callable[..., Any] | None = None,
    evaluation_selection_fn: Callable[[int], Any] | None = None,
    rounds_per_evaluation: int = 1,
    program_state_manager: ProgramStateManager | None = None,
    rounds_per_saving_program_state: int = 1,
    metrics_managers: Iterable[ReleaseManager] | None = None,
    *,
    clock: VirtualClock | None = None,
    client_states: ClientStateStore | None = None,
    delta: float | None = None,
    target_epsilon: float | None = None,
    early_stopping: EarlyStopping | None = None,
    track_memory: bool = False,
    progress: bool = False,
    accountant: str = "rdp",
) -> Any:
    """Runs rounds 1 to `total_rounds`, from the newest checkpoint if there is one, and gives the last state.

    Args:
        training_selection_fn: Gives a round's cohort from its number: a list of datasets, or a dict of
            them by client id. A `ClientSelection` is such a function.
        evaluation_fn: Gives metrics from the state and, if there is an `evaluation_selection_fn`, what that
            gives for the round. It runs before the first round, and then every `rounds_per_evaluation`.
        program_state_manager: Saves before the first round, periodically, and after the last.
        metrics_managers: Each gets each round's metrics, with the round's number as the key.
        clock: Runs in virtual time, with as many clients in flight as the sampler draws. An asynchronous
            process always does, and by default each visit takes a second.
        client_states: The store for stateful clients, if you want to set its limits or read it.
        delta: Reports the epsilon of a private process at this delta, under `privacy`. For DP-SGD it is
            the largest of any client.
        target_epsilon: Stops before the round that would exceed it.
        early_stopping: May also make the result the state of the best round.
        track_memory: Reports resident memory and live buffers, under `memory`. It slows Python down.
        progress: Shows a progress bar.
        accountant: "rdp" or "pld", as for `privacy_spent`.
    """
    if isinstance(current_executor(), FederatedContext | AsyncExecutionContext):
        raise FedtypesValueError(
            "the training loop is synchronous", Code.EXECUTOR, hint="call it outside the federated context"
        )
    if evaluation_fn is None and evaluation_selection_fn is not None:
        raise FedtypesValueError("`evaluation_selection_fn` needs an `evaluation_fn`")
    if not isinstance(metrics_managers, Iterable | None):
        raise FedtypesTypeError(f"`metrics_managers` must be a list, found {describe(metrics_managers)}")
    if not isinstance(clock, VirtualClock | None):
        raise FedtypesTypeError(f"`clock` must be a VirtualClock, found {describe(clock)}")
    if delta is None and target_epsilon is not None:
        raise FedtypesValueError("`target_epsilon` needs a `delta`", Code.PRIVACY)

    def evaluate(round_num: int) -> Any:
        assert evaluation_fn is not None
        data = () if evaluation_selection_fn is None else (evaluation_selection_fn(round_num),)
        return evaluation_fn(trainer.state, *data)

    plan = Plan(
        total_rounds=total_rounds,
        evaluate=None if evaluation_fn is None else evaluate,
        rounds_per_evaluation=rounds_per_evaluation,
        state_manager=program_state_manager,
        rounds_per_checkpoint=rounds_per_saving_program_state,
        release_managers=list(metrics_managers or ()),
        early_stopping=early_stopping,
        track_memory=track_memory,
        progress=progress,
    )
    budget = None
    if delta is not None:
        uncovered = [] if evaluation_fn is None else [f"{plan.evaluation_name}/*"]
        uncovered += ["data/*" for each in plan.release_managers if isinstance(each, TrainingBoard)]
        budget = budget_of(
            training_process,
            training_selection_fn,
            total_rounds,
            clock,
            delta=delta,
            target_epsilon=target_epsilon,
            accountant=accountant,
            uncovered=uncovered,
        )
    trainer = trainer_for(training_process, training_selection_fn, clock, client_states, budget)
    run_rounds(trainer, plan)
    return trainer.state
