"""One run, from its config to its last line of output."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.spans import Span
from fedtypes.program import CSVFileReleaseManager, FileProgramStateManager
from fedtypes.program.release.managers import named_leaves
from fedtypes.simulation.data.census import count_examples
from fedtypes.simulation.experiments.assembly import Experiment, assemble
from fedtypes.simulation.experiments.config.sections import Config
from fedtypes.simulation.experiments.folder import CHECKPOINTS, WEIGHTS, claim, describe_run
from fedtypes.simulation.training.board import TrainingBoard
from fedtypes.simulation.training.divergence import REMEDY
from fedtypes.simulation.training.export import personal_path, save_weights
from fedtypes.simulation.training.results import METRICS
from fedtypes.simulation.training.rounds import Outcome, Plan, run_rounds
from fedtypes.simulation.training.stopping import EarlyStopping

_MOST_DIVERGED_ROUNDS = 10


class Result(NamedTuple):
    """A run's main result in words, and whether it has ended diverged."""

    text: str
    has_diverged: bool


def run_job(config: Config, folder: Path | None) -> Result:
    """Trains, and prints the results. Without a folder, nothing is written."""
    with contextlib.nullcontext() if folder is None else claim(folder, config):
        experiment = assemble(config)
        plan = _plan(experiment)
        if folder is not None:
            describe_run(folder, config, experiment.setup.population)
            plan = _writing_to(folder, plan, experiment)
        _introduce(experiment)
        outcome = run_rounds(experiment.trainer, plan)
        if folder is not None:
            _export(folder / WEIGHTS, experiment)
    return _conclude(experiment, outcome)


def _export(path: Path, experiment: Experiment) -> None:
    save_weights(path, experiment.setup.model, experiment.weights(), client_states=experiment.local_weights)
    if experiment.local_weights is not None:
        print(f"The clients' personal weights are in {personal_path(path)}, and the shared ones in {path}.")


def _plan(experiment: Experiment) -> Plan:
    config = experiment.setup.config
    return Plan(
        total_rounds=config.rounds,
        evaluate=lambda _: experiment.evaluate(),
        evaluation_name="test",
        rounds_per_evaluation=config.rounds_per_evaluation,
        rounds_per_checkpoint=config.rounds_per_checkpoint,
        early_stopping=None if config.early_stopping is None else EarlyStopping(**config.early_stopping),
        most_diverged_rounds=_MOST_DIVERGED_ROUNDS,
        track_memory=config.track_memory,
        progress=True,
    )


def _writing_to(folder: Path, plan: Plan, experiment: Experiment) -> Plan:
    with _without_torch():
        board = TrainingBoard(folder, experiment.setup.population.train)
    return attrs.evolve(
        plan,
        state_manager=FileProgramStateManager(folder / CHECKPOINTS, prefix="round_"),
        release_managers=[CSVFileReleaseManager(folder / METRICS, key_fieldname="round_number"), board],
    )


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Where PyTorch is installed, tensorboardX spends seconds importing it, for one type annotation."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]


def _introduce(experiment: Experiment) -> None:
    config, train = experiment.setup.config, experiment.setup.population.train
    examples = count_examples(train)
    size = f"{len(train.client_ids):,} clients" + (f" with {examples:,} examples" if examples else "")
    print(f"{config.algorithm['kind']} on {config.data['kind']}: {size}. The type of a round:")
    print(f"\n{experiment.signature.formatted_representation()}\n", flush=True)


def _conclude(experiment: Experiment, outcome: Outcome) -> Result:
    if outcome.first_round:
        print(f"Resumed from the checkpoint of round {outcome.first_round}.")
    if outcome.reason:
        print(f"Stopped after round {outcome.last_round}: {outcome.reason}.")
    if outcome.model_round != outcome.last_round:
        print(f"The weights and the results are those of the best round, {outcome.model_round}.")
    if experiment.budget is not None:
        spent = experiment.budget.totals(outcome.last_round)
        print(
            f"Epsilon {spent['epsilon']:.4g} at delta {spent['delta']:g}. Not covered: {spent['not_covered']}"
        )
    metrics = dict(named_leaves(experiment.evaluate()))
    lines = _results(metrics)
    print("", *lines, sep="\n", flush=True)
    if not outcome.has_diverged and math.isfinite(metrics["loss"]):
        return Result(lines[-1], False)
    cause = "training has diverged" if outcome.has_diverged else "the held-out loss is not finite"
    print(FedtypesValueError(cause, Code.NAN, hint=REMEDY, span=Span("", 0)), file=sys.stderr)
    return Result(f"{lines[-1]} ({cause})", True)


def _results(metrics: Mapping[str, Any]) -> list[str]:
    """A line for each test metric that is a number. The last is the accuracy, if there is one."""
    names = [
        name for name, value in metrics.items() if name != "num_examples" and not getattr(value, "ndim", 0)
    ]
    return [
        f"Held-out {name}: {metrics[name]:{'.2%' if name == 'accuracy' else '.4g'}}"
        for name in sorted(names, key=lambda name: name == "accuracy")
    ]
