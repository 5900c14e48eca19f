"""Trains a model by federated learning, as a TOML file describes it.

Without a file, it runs FedAvg on the built-in handwritten digits. With --out, the same command
resumes a run that was stopped, and a larger `rounds` extends it. It exits with 1 if training diverges.

  fedtypes run
  fedtypes run experiment.toml --out runs/first --set rounds=40
  fedtypes run experiment.toml --out runs/rates --sweep client_optimizer.learning_rate=0.01,0.1
"""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fedtypes as ft
from fedtypes.cli.sources import importable
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.runtime.backend import BACKENDS, backend_from_environment
from fedtypes.simulation import experiments
from fedtypes.simulation.experiments.config.overrides import combinations, parse_set, with_settings
from fedtypes.simulation.experiments.config.sections import anchor_paths, resolve_config
from fedtypes.simulation.experiments.config.toml import read_toml
from fedtypes.simulation.experiments.job import run_job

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


def run(args: argparse.Namespace) -> int:
    path = args.config or _DEMO
    given = with_settings(anchor_paths(read_toml(path), path.parent), list(map(parse_set, args.set)))
    with importable(path.absolute().parent if args.config else Path.cwd()), _plain_warnings():
        # All are checked before any runs.
        configs = {
            name: resolve_config(anchor_paths(with_settings(given, settings), Path.cwd()))
            for name, settings in combinations(args.sweep).items()
        }
        results = {}
        for name, config in configs.items():
            if name:
                print(f"\n== {name}")
            backend = args.backend or config.backend or backend_from_environment()
            with _executor(backend, args.devices, args.scheduler) as executor:
                if backend == "xla":
                    print(f"Running on {executor.hardware}.")
                results[name] = run_job(config, args.out and args.out / name)
    if args.sweep:
        width = max(map(len, results))
        print("", *(f"{name:{width}}  {result.text}" for name, result in results.items()), sep="\n")
    return int(any(result.has_diverged for result in results.values()))


@contextlib.contextmanager
def _executor(backend: str | None, devices: int | None, scheduler: str | None) -> Iterator[Any]:
    chosen: dict[str, Any] = {} if backend is None else {"backend": backend}
    if scheduler is None:
        with ft.LocalExecutor(devices=devices, **chosen) as executor:
            yield executor
        return
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(scheduler)
    except (OSError, ValueError) as error:
        raise FedtypesValueError(
            f"cannot reach the scheduler at {scheduler}: {error}", Code.EXECUTOR
        ) from error
    with client, ft.DaskExecutor(client, **chosen) as executor:
        yield executor


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Someone who runs a command has no use for the line of source that warned."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        if isinstance(message, ft.FedtypesWarning):
            hint = f"\nhint: {message.hint}" if message.hint else ""
            message = f"{message.message} [{message.code.value}]{hint}"
        print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
