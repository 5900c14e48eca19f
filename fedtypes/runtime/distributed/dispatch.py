"""Sends payloads and tasks to the workers, and again if a worker is lost with them."""

import collections
import concurrent.futures
import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from typing import Any

import attrs
import distributed

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.runtime.distributed.payloads import Payload

_POLL_SECONDS = 0.25
_MOST_ATTEMPTS = 6
_STAGES_KEPT = 8  # A payload stays on the workers until this many stages have not used it.
_SEND_SECONDS = 2  # Sending waits this long for a worker that has just left.


@attrs.frozen(eq=False)
class Submission:
    """`function` takes the payloads in order. Those that are `transient` serve this stage alone.

    Attributes:
        load: A guess at its work, in any unit.
    """

    function: Callable[..., Payload]
    payloads: tuple[Payload, ...]
    transient: tuple[Payload, ...]
    load: int


class Dispatcher:
    def __init__(self, client: Any, timeout: float) -> None:
        self._client, self._timeout = client, timeout
        self._sent: dict[str, Any] = {}  # Dask frees a payload when its future is dropped.
        self._recent: collections.deque[set[str]] = collections.deque(maxlen=_STAGES_KEPT)
        self._lock = threading.Lock()

    def threads(self) -> list[str]:
        """The address of each thread's worker, of those that take tasks. It waits for the first."""
        deadline = time.monotonic() + self._timeout
        with contextlib.ExitStack() as cleanup:
            demand = None
            while self._client.status == "running":
                if counts := sorted(self._running().items()):
                    most = max(count for _, count in counts)
                    return [address for i in range(most) for address, count in counts if i < count]
                if time.monotonic() >= deadline:
                    raise self._no_worker()
                if demand is None:  # An adaptive cluster starts workers only for tasks that wait.
                    demand = self._client.submit(int, key=f"wanted-{uuid.uuid4().hex}")
                    cleanup.callback(demand.release)
                time.sleep(_POLL_SECONDS)
        raise FedtypesValueError(f"the Dask client is {self._client.status}", Code.EXECUTOR)

    def _running(self) -> dict[str, int]:
        """The threads of each worker that is not paused, as Dask pauses one that is short of memory."""
        return dict(self._client.sync(self._client.scheduler.ncores_running))

    def _no_worker(self) -> FedtypesValueError:
        message = f"the Dask cluster has had no worker for {self._timeout:g} seconds"
        hint = "start workers, or wait longer with `ft.DaskExecutor(client, timeout=...)`"
        if self._client.nthreads():
            message, hint = f"{message}, but paused ones", "give them more memory"
        return FedtypesValueError(message, Code.EXECUTOR, hint=hint)

    def results(
        self, submissions: Sequence[Submission], threads: Sequence[str]
    ) -> Generator[Any, None, None]:
        """Their results in order, so the error raised is that of the first one that fails.

        Dask runs a lost task again, but cancels it if a payload was lost too. Then both are sent again.
        Dask leaves tasks on a worker that pauses, so those are moved, but only once: they may be the cause.
        """
        running: dict[Submission, Any] = dict.fromkeys(submissions)
        attempts, moved = 0, set[Submission]()
        try:
            for submission in submissions:
                while (result := _result(running[submission])) is None:
                    if lost := [each for each, future in running.items() if _is_lost(future)]:
                        if attempts == _MOST_ATTEMPTS:
                            raise _keeps_losing()
                        time.sleep(attempts * _POLL_SECONDS)  # The scheduler learns of a loss a bit later.
                        running.update(self._submit(lost, self.threads() if attempts else threads))
                        attempts += 1
                    elif stuck := [each for each in self._on_paused_workers(running) if each not in moved]:
                        running.update(self._submit(stuck, self.threads()))
                        moved.update(stuck)
                del running[submission]
                attempts = 1
                yield result.value
        finally:
            for future in filter(None, running.values()):
                future.release()
            self._forget_all_but(submissions)

    def _on_paused_workers(self, running: dict[Submission, Any]) -> list[Submission]:
        """Those that wait on a paused worker while another could run them."""
        active = self._running()
        if not active or not (paused := self._client.nthreads().keys() - active.keys()):
            return []
        keys = {key for worker, own in self._client.processing().items() if worker in paused for key in own}
        return [each for each, future in running.items() if future.key in keys]

    def _submit(self, submissions: Sequence[Submission], threads: Sequence[str]) -> dict[Submission, Any]:
        """Starts as many as it can. A submission goes to the worker that its new payloads go to."""
        started = {}
        with self._lock:
            for submission, worker in _assigned(submissions, threads).items():
                try:
                    inputs, key = self._send(submission.payloads, worker), f"clients-{uuid.uuid4().hex}"
                    started[submission] = self._client.submit(
                        submission.function, *inputs, key=key, workers=[worker], allow_other_workers=True
                    )
                except (KeyError, OSError, concurrent.futures.CancelledError):  # The worker has left.
                    break
        return started

    def _send(self, payloads: Sequence[Payload], worker: str) -> list[Any]:
        if new := {x.digest: x for x in payloads if _is_lost(self._sent.get(x.digest))}:
            futures = self._client.scatter([*new.values()], [worker], hash=False, timeout=_SEND_SECONDS)
            self._sent.update(zip(new, futures))
        return [self._sent[payload.digest] for payload in payloads]

    def _forget_all_but(self, submissions: Sequence[Submission]) -> None:
        with self._lock:
            self._recent.append(
                {
                    x.digest
                    for submission in submissions
                    for x in submission.payloads
                    if x not in submission.transient
                }
            )
            wanted = set().union(*self._recent)
            self._sent = {digest: future for digest, future in self._sent.items() if digest in wanted}


def _assigned(submissions: Sequence[Submission], threads: Sequence[str]) -> dict[Submission, str]:
    """A worker for each, in their order. Dask moves tasks to idle workers where this guess is wrong."""
    loads, workers = [0] * len(threads), dict.fromkeys(submissions, "")
    for submission in sorted(submissions, key=lambda submission: -submission.load):
        least = loads.index(min(loads))
        loads[least] += submission.load
        workers[submission] = threads[least]
    return workers


def _is_lost(future: Any) -> bool:
    return future is None or future.status in ("cancelled", "lost")


def _result(future: Any) -> Any:
    """None if it is not there yet, or is lost."""
    if future is None:
        return None
    try:
        future.exception(_POLL_SECONDS)  # It only waits, so the time to fetch the result is not limited.
        return future.result()
    except (TimeoutError, concurrent.futures.CancelledError):
        if future.status == "error":
            raise
        return None
    except distributed.KilledWorker as error:
        raise _keeps_losing() from error


def _keeps_losing() -> FedtypesValueError:
    return FedtypesValueError(
        "the Dask cluster's workers keep dying in this round",
        Code.EXECUTOR,
        hint="see their logs: they may have run out of memory",
    )
