"""The threads that serve as devices. The caller's own is always the first, so work never waits for one."""

import contextlib
import contextvars
import functools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from fedtypes.runtime.kernels import protocol as p
from fedtypes.runtime.machine.frame import driver_function
from fedtypes.runtime.machine.memory import address_of

_NAP_SECONDS = 2e-4
_SHORT_SPIN, _LONG_SPIN = 100_000, 50_000_000


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4096, "fedtypes-device")  # It starts a thread only when none is idle.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start(function: Callable[..., Any], *args: Any) -> Future[Any]:
    return _pool().submit(contextvars.copy_context().run, function, *args)


@contextlib.contextmanager
def team(size: int) -> Iterator[int]:
    """Has `size - 1` helpers stand by for parts of the caller's kernels. Gives their mailbox's address."""
    if size == 1:
        yield 0
        return
    mailbox, assist = np.zeros(size * p.LINE, np.int64), driver_function("assist")
    mailbox[p.TEAM_SIZE] = size
    # A helper that naps may wake on the leader's core, so one with a core of its own keeps it for longer.
    patience = _LONG_SPIN if size <= count_cores() else _SHORT_SPIN

    def stand_by(part: int) -> None:
        while assist(address_of(mailbox), 0, part, patience) != p.DISMISSED:
            time.sleep(_NAP_SECONDS)

    try:
        for part in range(1, size):
            start(stand_by, part)
        yield address_of(mailbox)
    finally:
        mailbox[p.LINE :: p.LINE] = p.DISMISSED
