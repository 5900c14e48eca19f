"""The current executor, which runs a computation when it is called. `core` sees no more of the runtime."""

import contextvars
from collections.abc import Callable
from typing import Any, Protocol


class Invoker(Protocol):
    """What a call needs of an executor."""

    def invoke(self, computation: Any, argument: Any = None) -> Any:
        """The result of the computation."""


installed: contextvars.ContextVar[tuple[Invoker, ...]] = contextvars.ContextVar("executors", default=())
"""The executors of the `with` blocks that are open, the innermost last."""

_make_default: Callable[[], Invoker]


def set_default_executor(make: Callable[[], Invoker]) -> None:
    global _make_default
    _make_default = make


def current_executor() -> Invoker:
    executors = installed.get()
    return executors[-1] if executors else _make_default()
