"""One run, from its config to its last line of output."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedtypes.cli.run.config import Config
from fedtypes.cli.run.experiment import Experiment, assemble
from fedtypes.cli.run.folder import CHECKPOINTS, WEIGHTS, claim, describe_run
from fedtypes.program import CSVFileReleaseManager, FileProgramStateManager
from fedtypes.program.release.managers import named_leaves
from fedtypes.simulation import EarlyStopping, TrainingBoard, save_weights
from fedtypes.simulation.data.census import count_examples
from fedtypes.simulation.training.results import METRICS
from fedtypes.simulation.training.rounds import Outcome, Plan, run_rounds


def run_job(config: Config, folder: Path | None) -> str:
    """Trains, and gives the main result in words. Without a folder, nothing is written."""
    with contextlib.nullcontext() if folder is None else claim(folder, config):
        experiment = assemble(config)
        plan = _plan(experiment)
        if folder is not None:
            describe_run(folder, config, experiment.setup.population)
            plan = _writing_to(folder, plan, experiment)
        _introduce(experiment)
        outcome = run_rounds(experiment.trainer, plan)
        if folder is not None:
            save_weights(folder / WEIGHTS, experiment.setup.model, experiment.weights())
    return _conclude(experiment, outcome)


def _plan(experiment: Experiment) -> Plan:
    config = experiment.setup.config
    return Plan(
        total_rounds=config.rounds,
        evaluate=lambda _: experiment.evaluate(),
        evaluation_name="test",
        rounds_per_evaluation=config.rounds_per_evaluation,
        rounds_per_checkpoint=config.rounds_per_checkpoint,
        early_stopping=None if config.early_stopping is None else EarlyStopping(**config.early_stopping),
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
    print(f"\n{experiment.signature}\n", flush=True)


def _conclude(experiment: Experiment, outcome: Outcome) -> str:
    if outcome.first_round:
        print(f"Resumed from the checkpoint of round {outcome.first_round}.")
    if outcome.reason:
        print(f"Stopped after round {outcome.last_round}: {outcome.reason}.")
    if experiment.budget is not None:
        spent = experiment.budget.totals(outcome.last_round)
        print(
            f"Epsilon {spent['epsilon']:.4g} at delta {spent['delta']:g}. Not covered: {spent['not_covered']}"
        )
    lines = _results(dict(named_leaves(experiment.evaluate())))
    print("", *lines, sep="\n")
    return lines[-1]


def _results(metrics: Mapping[str, Any]) -> list[str]:
    """A line for each test metric that is a number. The last is the accuracy, if there is one."""
    names = [
        name for name, value in metrics.items() if name != "num_examples" and not getattr(value, "ndim", 0)
    ]
    return [
        f"Held-out {name}: {metrics[name]:{'.2%' if name == 'accuracy' else '.4g'}}"
        for name in sorted(names, key=lambda name: name == "accuracy")
    ]
