"""Gives offsets to buffers whose live ranges are known, so that those never live together share memory."""

import bisect
import collections
from collections.abc import Iterable


def lay_out(buffers: Iterable[tuple[int, int]]) -> tuple[list[int], int]:
    """The offset of each buffer, and the size of all.

    The buffers come in the order of their first uses. Each is its size, and the index of the first buffer
    that may take its memory over.
    """
    space, offsets = _Space(), []
    released: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    for i, (size, until) in enumerate(buffers):
        for hole in released.pop(i, ()):
            space.release(*hole)
        offsets.append(start := space.take(size) if size else 0)
        released[until] += [(start, start + size)] * bool(size)
    return offsets, space.size


class _Space:
    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # Their starts and ends, in order.

    def take(self, length: int) -> int:
        """The offset of the smallest hole that fits, or else of new room at the end."""
        if fits := [(end - start, i) for i, (start, end) in enumerate(self._holes) if end - start >= length]:
            start, end = self._holes[i := min(fits)[1]]
            self._holes[i : i + 1] = [(start + length, end)] * (start + length < end)
            return start
        start = self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.size else self.size
        self.size = start + length
        return start

    def release(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._holes, (start, end))
        if first and self._holes[first - 1][1] == start:
            start = self._holes[first := first - 1][0]
        if last < len(self._holes) and self._holes[last][0] == end:
            end, last = self._holes[last][1], last + 1
        self._holes[first:last] = [(start, end)]
