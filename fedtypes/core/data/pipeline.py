"""The steps of a pipeline. Where they can, they copy no data and only work out which rows to read."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from fedtypes.core.data.streams import (
    Element,
    Finite,
    Lazy,
    Listed,
    Stream,
    Table,
    concatenate,
    from_elements,
)
from fedtypes.core.errors import Code, FedtypesValueError

_PIECE = 2**16  # About how many rows a step produces at a time.
# Nested `repeat`s must not reuse epoch numbers, so each outer epoch starts the inner ones far apart.
EPOCH_FACTOR, EPOCH_RANGE = 0x9E3779B97F4A7C15, 2**62


def numbers(values: range) -> Stream:
    """The int64 elements of a range."""
    count = max(0, -((values.start - values.stop) // values.step))  # `len` fails beyond 2**63.

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        for start in range(0, max(count, 1), _PIECE):
            part = values[start : start + _PIECE]
            yield Table([np.arange(len(part), dtype=np.int64) * part.step + part.start], range(len(part)))

    return next(make(None, 0)) if count <= _PIECE else Lazy(make, None, (count, 1))


def transformed(source: Stream, change: Callable[[Finite], Finite]) -> Stream:
    """A step that changes whole pieces at once, and gives one element for each that it takes."""
    if isinstance(source, Finite):
        return change(source)
    return Lazy(lambda limit, epoch: map(change, source.pieces(limit, epoch)), source)


def _growing(pieces: Iterator[Finite]) -> Iterator[Finite]:
    """The same elements in pieces of doubling size, so that reading a few does not compute them all."""
    size = 16
    for piece in pieces:
        start = 0
        while start < len(piece):
            yield piece.window(start, start + size)
            start, size = start + size, min(2 * size, _PIECE)


def mapped(source: Stream, function: Callable[[Element], Element]) -> Stream:
    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        for piece in _growing(source.pieces(limit, epoch)):
            yield from_elements(list(map(function, piece)))

    return Lazy(make, source)


def keep(source: Stream, predicate: Callable[[Element], object]) -> Stream:
    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        for piece in _growing(source.pieces(None, epoch)):
            yield piece.select(np.flatnonzero([bool(predicate(element)) for element in piece]))

    return Lazy(make, source)


def take(source: Stream, count: int) -> Stream:
    if isinstance(source, Finite):
        return source.window(0, count)
    length, width = source.extent
    return Lazy(
        lambda limit, epoch: source.pieces(count if limit is None else min(count, limit), epoch),
        source,
        (min(length, count), width),
    )


def skip(source: Stream, count: int) -> Stream:
    if isinstance(source, Finite):
        return source.window(count)

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        remaining = count
        for piece in source.pieces(None if limit is None else count + limit, epoch):
            yield piece.window(remaining)
            remaining = max(0, remaining - len(piece))

    return Lazy(make, source)


def batch(source: Stream, size: int, drop_remainder: bool) -> Stream:
    if isinstance(source, Table) and source.batches is None:
        return _grouped(source, size, drop_remainder)

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        waiting: Finite = Listed([])
        for piece in source.pieces(None if limit is None else limit * size, epoch):
            if whole := len(waiting) // size * size:
                yield _grouped(waiting, size, True)
            waiting = concatenate([piece] if whole == len(waiting) else [waiting.window(whole), piece])
        yield _grouped(waiting, size, drop_remainder)

    length, width = source.extent
    batches = length if source.endless else -(-length // size)
    return Lazy(make, source, (batches, int(width * min(size, length))))


def _grouped(known: Finite, size: int, drop_remainder: bool) -> Finite:
    if drop_remainder:
        known = known.window(0, len(known) // size * size)
    if isinstance(known, Table) and known.batches is None:
        return Table(known.columns, known.rows, min(size, len(known.rows) or 1))
    groups = [from_elements(list(known.window(start, start + size))) for start in range(0, len(known), size)]
    if not all(isinstance(group, Table) for group in groups):
        raise FedtypesValueError("the elements of one batch must have the same shape", Code.SHAPE)
    return Listed([group.columns for group in groups if isinstance(group, Table)])


def repeat(source: Stream, count: int | None) -> Stream:
    if count == 1 or (source.endless and not source.varies and count != 0):
        return source
    length, width = source.extent
    total = 0 if count == 0 else math.inf if count is None else count * length

    def tiled(limit: int | None, epoch: int) -> Iterator[Finite]:
        known, done = source.finite(), 0
        wanted = min(math.inf if count is None else count * len(known), math.inf if limit is None else limit)
        while len(known) and done < wanted:
            stop = int(min(wanted, done + max(len(known), _PIECE // max(width, 1))))
            yield known.select(np.arange(done, stop) % len(known))
            done = stop

    def by_epoch(limit: int | None, epoch: int) -> Iterator[Finite]:
        first = epoch * EPOCH_FACTOR % EPOCH_RANGE
        for own in itertools.count(first) if count is None else range(first, first + count):
            is_empty = True
            for piece in source.pieces(limit, own):
                is_empty = is_empty and not len(piece)
                yield piece
            if is_empty and (count is None or not length):
                return

    return Lazy(by_epoch if source.varies or source.is_long else tiled, source, (total, width))


def shuffle(source: Stream, order: Callable[[int, int], np.ndarray]) -> Stream:
    """`order` gives the permutation for a length and an epoch."""
    if source.endless:
        raise FedtypesValueError(
            "an endless dataset cannot be shuffled", Code.ENDLESS, hint="shuffle, then repeat"
        )

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        known = concatenate(list(source.pieces(None, epoch))) if source.varies else source.finite()
        yield known.select(order(len(known), epoch))

    return Lazy(make, source, varies=True)
