"""A cache for functions of types, whose `==` ignores the classes that results must keep."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_CAPACITY = 256


def memoize_by_identity(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    known: dict[tuple[int, int], tuple[T, Any, Any]] = {}

    @functools.wraps(function)
    def lookup(first: Any, second: Any) -> T:
        entry = known.get((id(first), id(second)))
        if entry is None:
            if len(known) >= _CAPACITY:
                known.clear()
            # Holding the arguments keeps their ids from being used again.
            entry = known[id(first), id(second)] = (function(first, second), first, second)
        return entry[0]

    return lookup
