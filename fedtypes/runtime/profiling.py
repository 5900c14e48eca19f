"""Where the time of calls goes."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator

import attrs

from fedtypes.core.spans import Span

_active: contextvars.ContextVar[tuple[Profile, ...]] = contextvars.ContextVar("profiles", default=())
active_profiles = _active.get
_ROWS_SHOWN = 15


@attrs.frozen
class KernelInfo:
    """A kernel, or with a `reason` a step that runs in Python, as `explain` and `profile` show it."""

    name: str
    span: Span | None
    is_float64: bool = False
    reason: str | None = None


class Profile:
    """Seconds spent, summed over the devices. Print it for a table."""

    def __init__(self) -> None:
        self._nanoseconds: collections.Counter[KernelInfo] = collections.Counter()
        self._lock = threading.Lock()

    def _add(self, nanoseconds: Iterable[tuple[KernelInfo, int]]) -> None:
        with self._lock:
            for kernel, spent in nanoseconds:
                self._nanoseconds[kernel] += spent

    def _by(self, key: Callable[[KernelInfo], str]) -> dict[str, float]:
        totals: collections.Counter[str] = collections.Counter()
        for kernel, nanoseconds in self._nanoseconds.items():
            totals[key(kernel)] += nanoseconds
        return {name: nanoseconds / 1e9 for name, nanoseconds in totals.most_common()}

    @property
    def by_kernel(self) -> dict[str, float]:
        """Seconds for each kernel, and each step that ran in Python, the slowest first."""
        return self._by(lambda kernel: kernel.name if kernel.reason is None else f"{kernel.name} (in Python)")

    @property
    def by_line(self) -> dict[str, float]:
        """Seconds for each `file:line` of the user's source. A fused kernel counts for its first line."""
        return self._by(lambda kernel: str(kernel.span or "the simulator"))

    def __str__(self) -> str:
        total = sum(self._nanoseconds.values()) / 1e9
        lines = [f"{1e3 * total:.3f} ms in all"]
        for title, rows in (("kernel", self.by_kernel), ("source line", self.by_line)):
            lines += ["", f"{'ms':>10} {'share':>6}  {title}"]
            shown = list(rows.items())[:_ROWS_SHOWN]
            lines += [
                f"{1e3 * seconds:10.3f} {seconds / (total or 1):6.1%}  {name}" for name, seconds in shown
            ]
        return "\n".join(lines)

    __repr__ = __str__


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times the kernels of the calls inside its `with` block, on this machine's compiled backend."""
    result = Profile()
    token = _active.set((*_active.get(), result))
    try:
        yield result
    finally:
        _active.reset(token)
