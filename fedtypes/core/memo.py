"""A cache for functions of types, whose `==` is slow and ignores the classes that results must keep."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_CAPACITY = 256


def memoize_by_identity(function: Callable[..., T]) -> Callable[..., T]:
    """Remembers the results of `function` for the very same arguments, which must be immutable."""
    known: dict[tuple[int, ...], tuple[T, Any]] = {}

    @functools.wraps(function)
    def lookup(*args: Any) -> T:
        key = tuple(map(id, args))
        if (entry := known.get(key)) is None:
            if len(known) >= _CAPACITY:
                known.clear()
            # Holding the arguments keeps their ids from being used again.
            entry = known[key] = (function(*args), args)
        return entry[0]

    return lookup
