"""Rounds sizes up, so that few programs serve all data."""

import bisect
from collections.abc import Hashable

# People choose powers of two or round numbers for batches and cohorts, so those need no padding.
_BUCKETS: list[int] = sorted(
    {2**n for n in range(63)} | {first * 10**n for first in (10, 20, 25, 50) for n in range(17)}
)


def bucket(size: int) -> int:
    """At least 1, and less than twice the size."""
    return _BUCKETS[bisect.bisect_left(_BUCKETS, size)]


def bucket_below(size: int) -> int:
    """The largest bucket that is no larger, or 1."""
    return _BUCKETS[max(0, bisect.bisect_right(_BUCKETS, size) - 1)]


class Capacities:
    """The lengths of buffers whose spare part no program reads, so that they change no result.

    A length stays until it is too short or far too long. Sizes near the edge of a bucket so need one program.
    """

    def __init__(self) -> None:
        self._lengths: dict[Hashable, int] = {}

    def at_least(self, buffer: Hashable, needed: int, item_bytes: int) -> int:
        wanted = bucket(max(needed + needed // 2, 2**14 // max(item_bytes, 1)))
        if not needed <= self._lengths.get(buffer, -1) <= 8 * wanted:
            self._lengths[buffer] = wanted
        return self._lengths[buffer]
