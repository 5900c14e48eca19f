"""Runs all that a config describes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import fedtypes as ft
from fedtypes.core.checks import check_path
from fedtypes.core.containers import describe
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.language.context import current_executor
from fedtypes.core.modules import importable
from fedtypes.runtime.backend import backend_from_environment
from fedtypes.simulation.experiments.cluster import run_on_cluster
from fedtypes.simulation.experiments.config.python import as_toml_value
from fedtypes.simulation.experiments.config.sweeps import Trial, plan_trials
from fedtypes.simulation.experiments.config.toml import read_toml
from fedtypes.simulation.experiments.job import run_job
from fedtypes.simulation.experiments.reporting import summary
from fedtypes.simulation.experiments.results.runs import Run


def run_experiment(
    config: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    client: Any = None,
    progress: bool = False,
) -> list[Run]:
    """Does what `fedtypes run` does, and gives the runs: one, or one for each combination of a sweep.

    It computes on the executor in use, unless the config names another `backend`. A run that diverges raises
    nothing: its `status` tells. A config may name code to import, so run only those that you trust.

    Args:
        config: The path of a TOML file, or the same as a dict.
        out: The folder in which to save, and from which to resume. Without it nothing is written.
        overrides: A value for each dotted key, as `--set` gives them.
        sweep: A list of values for each dotted key, as `--sweep` gives them.
        client: A `distributed.Client`, whose workers then do the runs side by side. They must see `out`, the
            data and your modules under the same paths.
        progress: Whether to print what the command prints for each run.
    """
    if isinstance(config, Mapping):
        table, root = as_toml_value(config, ""), Path.cwd()
    elif isinstance(config, str | PathLike):
        table, root = read_toml(Path(config)), check_path("config", config).parent
    else:
        raise FedtypesTypeError(f"`config` must be a path or a dict, found {describe(config)}")
    folder = None if out is None else check_path("out", out)
    with importable(root):
        trials = plan_trials(table, root, _settings("overrides", overrides), _settings("sweep", sweep))
        if client is None:
            return run_in_turn(trials, folder, _executor_for, progress=progress)
        return run_side_by_side(client, trials, folder, root, backend=None, progress=progress)


def run_in_turn(
    trials: Sequence[Trial],
    out: Path | None,
    executor_for: Callable[[str | None], contextlib.AbstractContextManager[Any]],
    *,
    progress: bool,
) -> list[Run]:
    """`executor_for` gets the back end that a config names."""
    runs = []
    for trial in trials:
        if progress and trial.name:
            print(f"\n== {trial.name}")
        with executor_for(trial.config.backend):
            runs.append(run_job(trial, out and out / trial.name, progress=progress))
    return runs


def run_side_by_side(
    client: Any, trials: Sequence[Trial], out: Path | None, root: Path, *, backend: str | None, progress: bool
) -> list[Run]:
    """Gives them in the order of `trials`."""
    runs = {}
    backends = [backend or trial.config.backend or backend_from_environment() for trial in trials]
    for trial, run in run_on_cluster(client, list(zip(trials, backends)), out, root):
        runs[trial.name] = run
        if progress:
            print(f"{len(runs)} of {len(trials)} done: {trial.name}  {summary(run)}", flush=True)
    return [runs[trial.name] for trial in trials]


def _settings(name: str, given: Any) -> list[tuple[str, Any]]:
    if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or {}):
        raise FedtypesTypeError(f"`{name}` must be a dict by dotted key, found {describe(given)}")
    return [(key, as_toml_value(value, key)) for key, value in (given or {}).items()]


def _executor_for(backend: str | None) -> contextlib.AbstractContextManager[Any]:
    if backend is None or backend == getattr(current_executor(), "backend", None):
        return contextlib.nullcontext()
    return ft.LocalExecutor(backend=backend)
