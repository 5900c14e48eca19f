"""The threads that serve as devices. The caller's own is always the first, so work never waits for one."""

import contextlib
import contextvars
import ctypes
import functools
import os
import queue
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.native.target import count_cores
from fedtypes.runtime.cpu.vm.frame import interpreter_function
from fedtypes.runtime.cpu.vm.memory import address_of

T = TypeVar("T")
_SLEEP_SECONDS = 2e-4
_SHORT_SPIN, _LONG_SPIN = 100_000, 50_000_000  # The polls for a task after which a worker sleeps.


@functools.cache
def _pool(limit: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(limit, "fedtypes-device")  # It starts a thread only when none is idle.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


# Only Linux offers thread affinity here. Elsewhere the system places the threads.
_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None


def start(devices: int, function: Callable[..., Any], *args: Any, limit: int = 4096) -> Future[Any]:
    """Runs `function` on another thread, as one of so many `devices`. Past `limit` threads it queues.

    If each can have a core, it stays off the caller's. Linux may otherwise wake it there, round after round.
    """
    cores = os.sched_getaffinity(os.getpid()) if _current_core else set()
    if _current_core and devices <= len(cores):
        cores.discard(_current_core())
    return _pool(limit).submit(contextvars.copy_context().run, _run_on, cores, function, *args)


def result(future: Future[T]) -> T:
    """Waits on a queue, since Ctrl-C inside `Future.result` can surface as an error about its lock."""
    done: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
    future.add_done_callback(done.put)
    return done.get().result()


def _run_on(cores: set[int], function: Callable[..., Any], *args: Any) -> Any:
    if cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)
    return function(*args)


class Group:
    """A leader that runs a program, and room for workers that take parts of its large kernels."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._slots = capacity, np.zeros(capacity * abi.LINE, np.int64)
        self.address = address_of(self._slots)
        self._slots[abi.GROUP_SIZE] = 1

    @property
    def size(self) -> int:
        return int(self._slots[abi.GROUP_SIZE])

    def admit(self) -> int:
        """Adds a worker, and gives the number of its part. Only one thread at a time may call this."""
        self._slots[abi.GROUP_SIZE] += 1
        return self.size - 1

    def serve(self, part: int, most_tasks: int = sys.maxsize) -> None:
        """Works until the leader is done. It returns to Python, and so sees Ctrl-C, after `most_tasks`."""
        # A worker that sleeps misses its parts, so one with a core of its own spins for longer.
        polls = _LONG_SPIN if self.capacity <= count_cores() else _SHORT_SPIN
        limits, assist = np.array([polls, most_tasks], np.int64), interpreter_function("assist")
        while (state := assist(self.address, address_of(limits), part, 0)) != abi.DISMISSED:
            if state != abi.POSTED:
                time.sleep(_SLEEP_SECONDS)

    def dismiss(self) -> None:
        self._slots[abi.LINE :: abi.LINE] = abi.DISMISSED


@contextlib.contextmanager
def group(size: int) -> Iterator[int]:
    """Has `size - 1` workers stand by for parts of the caller's kernels. Gives the address of their slots."""
    if size == 1:
        yield 0
        return
    interpreter_function("assist")  # Compiles it before the workers start.
    mesh = Group(size)
    try:
        for _ in range(1, size):
            start(size, mesh.serve, mesh.admit())
        yield mesh.address
    finally:
        mesh.dismiss()
