"""Keeps what is compiled from a graph for as long as that graph lives."""

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_made: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
COMPILE_LOCK = threading.RLock()

# A fork waits for a compilation to end. Its child would otherwise inherit a lock that nobody releases.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILE_LOCK.acquire, after_in_parent=COMPILE_LOCK.release, after_in_child=COMPILE_LOCK.release
    )


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Compiling makes many objects, and each full collection would walk all of PyTorch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def once(owner: Any, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gives the first time that this owner and key are asked for."""
    found: T | None = _made.get(owner, {}).get(key)
    if found is None:
        with COMPILE_LOCK, _without_collection():
            known = _made.setdefault(owner, {})
            found = known[key] if key in known else known.setdefault(key, make())
    return found
