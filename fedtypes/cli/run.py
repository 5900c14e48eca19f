"""Trains a model by federated learning, as a TOML file describes it.

Without a file, it runs FedAvg on the built-in handwritten digits. With --out, the same command
resumes a run that was stopped, and a larger `rounds` extends it. It exits with 1 if training diverges.
A sweep ends with a table of the mean ± standard deviation over its seeds.

  fedtypes run
  fedtypes run experiment.toml --out runs/first --set rounds=40
  fedtypes run experiment.toml --out runs/rates --sweep client_optimizer.learning_rate=0.01,0.1
  fedtypes run experiment.toml --out runs/seeds --sweep seed=0,1,2 --parallel
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fedtypes as ft
from fedtypes.cli.terminal import plain_warnings
from fedtypes.core.checks import check_integer
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.core.modules import importable
from fedtypes.runtime.backend import BACKENDS, backend_from_environment
from fedtypes.runtime.cpu.native.target import count_cores
from fedtypes.simulation import experiments, tabulate_runs
from fedtypes.simulation.experiments.config.overrides import parse_set, parse_sweeps
from fedtypes.simulation.experiments.config.sweeps import Trial, plan_trials
from fedtypes.simulation.experiments.config.toml import read_toml
from fedtypes.simulation.experiments.reporting import summary
from fedtypes.simulation.experiments.running import run_in_turn, run_side_by_side

_DEMO = Path(experiments.__file__).with_name("digits.toml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG.toml", help="the experiment")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run's folder; without it nothing is written"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change one setting")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="run each combination, in a folder of its own",
    )
    parser.add_argument("--backend", choices=BACKENDS, help="what computes: xla for GPUs (default: numba)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", type=int, metavar="N", help="how many cores or GPUs (default: all)")
    where.add_argument(
        "--scheduler", metavar="ADDRESS", help="run the clients on this Dask scheduler's workers"
    )
    parser.add_argument(
        "--parallel",
        action="store_true",
        help="do a sweep's runs side by side: on the scheduler's workers, or in a process for each core",
    )


def run(args: argparse.Namespace) -> int:
    path = args.config or _DEMO
    table, root = read_toml(path), path.absolute().parent if args.config else Path.cwd()
    with importable(root), plain_warnings():
        trials = plan_trials(table, path.parent, list(map(parse_set, args.set)), parse_sweeps(args.sweep))
        if args.parallel:
            with _connect(args.scheduler) if args.scheduler else _local_cluster(args, trials) as client:
                runs = run_side_by_side(client, trials, args.out, root, backend=args.backend, progress=True)
        else:
            runs = run_in_turn(trials, args.out, lambda backend: _executor(args, backend), progress=True)
    if trials[0].name:
        width = max(len(trial.name) for trial in trials)
        print("", *(f"{trial.name:{width}}  {summary(run)}" for trial, run in zip(trials, runs)), sep="\n")
        print(f"\n{tabulate_runs(runs)}")
    return int(any(run.status == "diverged" for run in runs))


@contextlib.contextmanager
def _executor(args: argparse.Namespace, backend_of_config: str | None) -> Iterator[None]:
    backend = args.backend or backend_of_config or backend_from_environment()
    chosen: dict[str, Any] = {} if backend is None else {"backend": backend}
    executor: ft.LocalExecutor | ft.DaskExecutor
    with contextlib.ExitStack() as stack:
        if args.scheduler is None:
            executor = ft.LocalExecutor(devices=args.devices, **chosen)
        else:
            executor = ft.DaskExecutor(stack.enter_context(_connect(args.scheduler)), **chosen)
        if backend == "xla":
            print(f"Running on {executor.hardware}.")
        with executor:
            yield


def _connect(scheduler: str) -> Any:
    distributed = require("distributed", "dask")
    try:
        return distributed.Client(scheduler)
    except (OSError, ValueError) as error:
        raise FedtypesValueError(
            f"cannot reach the scheduler at {scheduler}: {error}", Code.EXECUTOR
        ) from error


@contextlib.contextmanager
def _local_cluster(args: argparse.Namespace, trials: Sequence[Trial]) -> Iterator[Any]:
    """A process for each core, or fewer with more threads if there are fewer runs."""
    if any((args.backend or trial.config.backend or backend_from_environment()) == "xla" for trial in trials):
        hint = "start a Dask worker for each GPU, and give --scheduler"
        raise FedtypesValueError("runs side by side would each claim all GPUs", Code.EXECUTOR, hint=hint)
    distributed = require("distributed", "dask")
    cores = count_cores() if args.devices is None else check_integer("--devices", args.devices, 1)
    workers = min(cores, len(trials))
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=cores // workers,
            memory_limit=0,  # Dask would restart a run that takes more than an even share.
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
