"""One run, from its config to its results."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.program import CSVFileReleaseManager, FileProgramStateManager, ReleaseManager
from fedtypes.program.release.managers import named_leaves
from fedtypes.simulation.experiments import reporting
from fedtypes.simulation.experiments.assembly import Experiment, assemble
from fedtypes.simulation.experiments.config.sweeps import Trial
from fedtypes.simulation.experiments.config.toml import Table
from fedtypes.simulation.experiments.folder import CHECKPOINTS, claim, describe_run, new_record, record_result
from fedtypes.simulation.experiments.records import METRICS, WEIGHTS
from fedtypes.simulation.experiments.results.runs import ROUND, Columns, Run, make_run, read_run
from fedtypes.simulation.training.board import TrainingBoard
from fedtypes.simulation.training.rounds import Outcome, Plan, run_rounds
from fedtypes.simulation.training.stopping import EarlyStopping

_MOST_DIVERGED_ROUNDS = 10


def run_job(trial: Trial, folder: Path | None, *, progress: bool) -> Run:
    """Trains. Without a folder nothing is written, and without `progress` nothing is printed."""
    with contextlib.nullcontext() if folder is None else claim(folder, trial.config):
        experiment, history = assemble(trial.config), _History()
        record = new_record(trial, experiment.setup.population) | {"traffic": _traffic(experiment)}
        plan = attrs.evolve(_plan(experiment), progress=progress, release_managers=[history])
        if folder is not None:
            record = describe_run(folder, record, experiment.setup.population)
            plan = _writing_to(folder, plan, experiment)
        if progress:
            reporting.introduce(experiment)
        outcome = run_rounds(experiment.trainer, plan)
        if folder is not None:
            experiment.scorer.save(folder / WEIGHTS, experiment.trainer.state)
        record["result"], clients = _result(experiment, outcome), _client_scores(experiment)
        if folder is not None:
            record_result(folder, record, clients)
        run = make_run(None, record, history.columns(), clients) if folder is None else read_run(folder)
    if progress:
        reporting.conclude(experiment, outcome, run)
    return run


def _plan(experiment: Experiment) -> Plan:
    config = experiment.setup.config
    return Plan(
        total_rounds=config.rounds,
        evaluate=lambda _: experiment.scorer.evaluate(experiment.trainer.state),
        evaluation_name="test",
        rounds_per_evaluation=config.rounds_per_evaluation,
        rounds_per_checkpoint=config.rounds_per_checkpoint,
        early_stopping=None if config.early_stopping is None else EarlyStopping(**config.early_stopping),
        most_diverged_rounds=_MOST_DIVERGED_ROUNDS,
        track_memory=config.track_memory,
    )


def _writing_to(folder: Path, plan: Plan, experiment: Experiment) -> Plan:
    with _without_torch():
        board = TrainingBoard(folder, experiment.setup.population.train)
    return attrs.evolve(
        plan,
        state_manager=FileProgramStateManager(folder / CHECKPOINTS, prefix="round_"),
        release_managers=[CSVFileReleaseManager(folder / METRICS, key_fieldname=ROUND), board],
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


def _traffic(experiment: Experiment) -> Table:
    """The bytes of one client in a round, and those between all peers in each round."""
    traffic, topology = ft.analyze_traffic(experiment.a_round), experiment.topology
    between_peers: list[int] | None = [] if traffic.per_neighbor == 0 else None
    if topology is not None and traffic.per_neighbor:
        rounds = range(experiment.setup.config.rounds)
        between_peers = [2 * len(topology.edges(number)) * traffic.per_neighbor for number in rounds]
    return {"upload": traffic.upload, "download": traffic.download, "between_peers": between_peers}


def _result(experiment: Experiment, outcome: Outcome) -> Table:
    scores = _numbers({"test": experiment.scorer.evaluate(experiment.trainer.state)})
    return {
        "last_round": outcome.last_round,
        "model_round": outcome.model_round,
        "diverged": bool(outcome.has_diverged),
        "scores": {name: x if math.isfinite(x) else None for name, x in scores.items()},  # JSON has no NaN.
    }


def _client_scores(experiment: Experiment) -> Columns:
    if not (scores := experiment.scorer.evaluate_clients(experiment.trainer.state)):
        return {}
    rows = [_numbers({"test": metrics}) for metrics in scores.values()]
    return {"client_id": np.array(list(scores)), **_columns(rows)}


def _numbers(metrics: Any) -> dict[str, float]:
    """Those that are one number each, with the digits that `metrics.csv` has."""
    leaves = {
        name: x for name, x in named_leaves(metrics) if isinstance(x, int | float | np.number | np.ndarray)
    }
    arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
    return {name: float(str(x[()])) for name, x in arrays.items() if not x.ndim and x.dtype.kind in "iuf"}


def _columns(rows: list[dict[str, float]]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}


class _History(ReleaseManager):
    """What a run without a folder has in place of `metrics.csv`."""

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []

    async def release(self, value: Any, key: Any) -> None:
        self._rows.append(_numbers(value))

    def columns(self) -> Columns:
        return _columns(self._rows)
