"""Calls that wait until one of their results is needed.

A call holds its argument, and through it the calls that it depends on, only until it has run. It holds
its results weakly. So a long chain of rounds keeps alive just the values that the program still names.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from fedtypes.core.containers import tree_leaves, tree_map
from fedtypes.core.types import Type
from fedtypes.program.execution.references import AwaitableValueReference, Once, materialize_value, shared

Failure = tuple[BaseException, TracebackType | None]


class _Slot:
    """Receives one leaf of a call's result."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.value: Any = None

    async def __call__(self) -> Any:
        await self.call.finish()
        if self.call.failure is not None:
            error, traceback = self.call.failure
            raise error.with_traceback(traceback)
        return self.value


class Call:
    """`function(argument)`, run once on another thread, after the references in `argument` have values."""

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        self._function = function
        self._argument = tree_map(lambda leaf: leaf, argument)  # The caller may reuse its lists and dicts.
        self._slots: list[weakref.ref[_Slot]] = []
        self._once, self._started = Once(), False
        self._done: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.failure: Failure | None = None

    def reference(self, type_: Type) -> AwaitableValueReference:
        """A reference to the next leaf of the result."""
        slot = _Slot(self)
        self._slots.append(weakref.ref(slot))
        return AwaitableValueReference(slot, type_)

    async def finish(self) -> None:
        """Returns when the call has run or failed."""
        await self._once.run(self._run)

    async def _run(self) -> None:
        # The thread outlives an event loop that ends, and the next loop must not start another.
        if not self._started:
            try:
                argument = await materialize_value(self._argument)
            except Exception as error:
                self.failure = self._inherited_failure() or (error, error.__traceback__)
                self._close()
                return
            self._started = True
            asyncio.get_running_loop().run_in_executor(None, self._compute, argument)
        await shared(self._done)

    def _inherited_failure(self) -> Failure | None:
        """An earlier call's failure as it was then, so that its traceback does not grow along a chain."""
        sources = (x._fn for x in tree_leaves(self._argument) if isinstance(x, AwaitableValueReference))
        return next((x.call.failure for x in sources if isinstance(x, _Slot) and x.call.failure), None)

    def _compute(self, argument: Any) -> None:
        try:
            for held, value in zip(self._slots, tree_leaves(self._function(argument)), strict=True):
                if (slot := held()) is not None:
                    slot.value = value
        except BaseException as error:
            self.failure = error, error.__traceback__
        self._close()

    def _close(self) -> None:
        self._argument = None
        self._done.set_result(None)
