"""References to values that may not have been computed yet."""

import abc
import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from fedtypes.core.containers import describe, tree_leaves, tree_like
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.types import SequenceType, TensorType, to_type


class MaterializableValueReference(abc.ABC):
    """Stands for one tensor or sequence, which `get_value` fetches."""

    @property
    @abc.abstractmethod
    def type_signature(self) -> TensorType | SequenceType:
        """The type of the value."""

    @abc.abstractmethod
    async def get_value(self) -> Any:
        """The value, as an array, a NumPy scalar or a dataset."""


class AwaitableValueReference(MaterializableValueReference):
    """The value that awaiting `fn()` gives. `fn` is called once, when the value is first asked for."""

    def __init__(self, fn: Callable[[], Awaitable[Any]], type_signature: Any) -> None:
        if not callable(fn):
            raise FedtypesTypeError(f"`fn` must be a function that gives an awaitable, found {describe(fn)}")
        type_ = to_type(type_signature)
        if not isinstance(type_, TensorType | SequenceType):
            raise FedtypesTypeError(f"a reference stands for a tensor or a sequence, found {type_}")
        self._fn, self._type, self._once = fn, type_, Once()

    @property
    def type_signature(self) -> TensorType | SequenceType:
        return self._type

    async def get_value(self) -> Any:
        return await self._once.run(self._fn)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AwaitableValueReference):
            return NotImplemented
        return self._fn == other._fn and self._type == other._type

    def __hash__(self) -> int:
        return hash((self._fn, self._type))

    def __repr__(self) -> str:
        return f"<reference to {self._type}>"


class Once:
    """Work that is done once for any number of waiters, on any threads and event loops.

    It gets a task of its own, so a long chain of work that waits for work does not deepen the stack.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outcome: concurrent.futures.Future[Any] | None = None

    async def run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        async def task() -> Any:
            return await work()

        with self._lock:
            # Only the end of its event loop cancels the task, and then a later loop takes it up.
            if self._outcome is None or self._outcome.cancelled():
                self._outcome = asyncio.run_coroutine_threadsafe(task(), asyncio.get_running_loop())
            outcome = self._outcome
        return await shared(outcome)


async def shared(future: concurrent.futures.Future[Any]) -> Any:
    """Waits for a future that others wait for too: a waiter who gives up does not cancel it."""
    return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))


async def materialize_value(value: Any) -> Any:
    """The same struct, with each reference in it replaced by its value."""
    leaves = tree_leaves(value)
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, MaterializableValueReference)]
    pending = [leaves[position].get_value() for position in positions]
    values = [await pending[0]] if len(pending) == 1 else await asyncio.gather(*pending)
    for position, fetched in zip(positions, values):
        leaves[position] = fetched
    return tree_like(value, leaves)
