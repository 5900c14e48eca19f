"""The runs of a sweep side by side, one on each worker of a Dask cluster."""

import contextlib
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.errors import Code, FedtypesValueError, FedtypesWarning, warn
from fedtypes.core.extras import require
from fedtypes.core.files import accessing
from fedtypes.core.modules import importable
from fedtypes.simulation.experiments.config.sweeps import Trial
from fedtypes.simulation.experiments.job import run_job
from fedtypes.simulation.experiments.results.runs import Run

_SECONDS_TO_WAIT_FOR_A_WORKER = 60
# A run changes what its whole process shares: the import path, the warning filters and PyTorch's seed.
_ONE_RUN = threading.Lock()


def run_on_cluster(
    client: Any, trials: Sequence[tuple[Trial, str | None]], out: Path | None, root: Path
) -> Iterator[tuple[Trial, Run]]:
    """Gives the runs as they end. If one fails, the others still end before its error is raised.

    Args:
        trials: Each with its back end.
        root: The folder of the user's modules.
    """
    distributed = require("distributed", "dask")
    if not isinstance(client, distributed.Client) or client.asynchronous:
        message = f"expected a synchronous `distributed.Client`, found {client!r}"
        raise FedtypesValueError(message, Code.EXECUTOR)
    try:
        client.wait_for_workers(1, timeout=_SECONDS_TO_WAIT_FOR_A_WORKER)
    except TimeoutError:
        raise FedtypesValueError("the cluster has no worker", Code.EXECUTOR) from None
    if out is not None:
        _check_is_shared(client, out.absolute())
    futures = {}
    for trial, backend in trials:
        task = _Task(trial, out and out.absolute() / trial.name, root, backend)
        futures[client.submit(task.run, pure=False)] = trial
    errors = []
    try:
        for future in distributed.as_completed(futures, loop=client.loop):
            trial = futures[future]
            try:
                run, warned = future.result()
            except Exception as error:
                errors.append(_naming(trial, error, distributed))
                continue
            for warning in warned:
                warn(": ".join(filter(None, (trial.name, warning.message))), warning.code, hint=warning.hint)
            yield trial, attrs.evolve(run, folder=out and out / trial.name)
    finally:
        client.cancel(list(futures))
    if errors:
        raise errors[0]


@attrs.frozen
class _Task:
    trial: Trial
    folder: Path | None
    root: Path
    backend: str | None

    def run(self) -> tuple[Run, list[FedtypesWarning]]:
        """On a worker, with each of its threads as a device."""
        threads = require("distributed", "dask").get_worker().state.nthreads
        backend = self.backend or "numba"
        with (
            _ONE_RUN,
            importable(self.root),
            warnings.catch_warnings(record=True, action="always", category=FedtypesWarning) as caught,
            ft.LocalExecutor(None if backend == "xla" else threads, backend=backend),
        ):
            run = run_job(self.trial, self.folder, progress=False)
        own = {
            str(each.message): each.message for each in caught if isinstance(each.message, FedtypesWarning)
        }
        return run, list(own.values())


def _check_is_shared(client: Any, out: Path) -> None:
    """Or each worker would write its results where nobody looks for them."""
    with contextlib.ExitStack() as stack:
        with accessing(out):
            out.mkdir(parents=True, exist_ok=True)
            mark = Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=out, prefix=".")).name)
        blind = [worker for worker, sees in client.run(mark.exists).items() if not sees]
    if blind:
        hint = "choose a folder on a file system that all workers share"
        raise FedtypesValueError(f"the worker {blind[0]} cannot see {out}", Code.STORAGE, hint=hint)


def _naming(trial: Trial, error: Exception, distributed: Any) -> Exception:
    if isinstance(error, distributed.KilledWorker):
        hint = "it may need more memory than a worker has"
        error = FedtypesValueError("the workers that tried this run have died", Code.EXECUTOR, hint=hint)
    if isinstance(error, ft.FedtypesError):
        error.message = ": ".join(filter(None, (trial.name, error.message)))
    else:
        error.add_note(f"in the run {trial.name}")
    return error
