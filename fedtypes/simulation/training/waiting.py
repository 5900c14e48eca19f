"""Awaiting from synchronous code, which may itself run inside an event loop, as in a notebook."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Wait = Callable[[Coroutine[Any, Any, Any]], Any]


@contextlib.contextmanager
def waiter() -> Iterator[Wait]:
    """Gives a function that runs a coroutine to its end, always on one event loop on one other thread."""
    runner = asyncio.Runner()
    with ThreadPoolExecutor(1, "fedtypes-release") as thread:
        try:
            yield lambda coroutine: thread.submit(runner.run, coroutine).result()
        finally:
            thread.submit(runner.close).result()
