"""The values of sequences. An element is a flat tuple of arrays.

A pipeline copies no data where it can help it: it works out which rows make up which element.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError

Element = Sequence[np.ndarray]
Indices = range | np.ndarray
ENDLESS_HINT = "give `repeat` a count, or follow it with `take`"


class Stream(abc.ABC):
    """Elements in order.

    Attributes:
        endless: It repeats for ever, unless it is empty.
        varies: Its order differs from one epoch of a `repeat` to the next.
        native: What a backend has prepared for reading it.
    """

    endless = False
    varies = False
    native: Any = None

    @abc.abstractmethod
    def prefix(self, limit: int | None, epoch: int = 0) -> Finite:
        """Its first `limit` elements, or all of them."""

    def finite(self) -> Finite:
        return self.prefix(None)

    def __iter__(self) -> Iterator[Element]:
        done, limit = 0, 64 if self.endless else None
        while True:
            known = self.finite() if limit is None else self.prefix(limit)
            yield from map(known.element, range(done, len(known)))
            if limit is None or len(known) < limit:
                return
            done, limit = limit, 2 * limit


class Finite(Stream):
    """Elements that are at hand."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def element(self, index: int) -> Element: ...

    @abc.abstractmethod
    def select(self, indices: Indices) -> Finite: ...

    def prefix(self, limit: int | None, epoch: int = 0) -> Finite:
        return self if limit is None or limit >= len(self) else self.select(range(limit))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "native"}


class Listed(Finite):
    """Elements that are separate arrays, and so may differ in shape."""

    def __init__(self, elements: Sequence[Element]) -> None:
        self.elements = elements

    def __len__(self) -> int:
        return len(self.elements)

    def element(self, index: int) -> Element:
        return self.elements[index]

    def select(self, indices: Indices) -> Finite:
        return Listed([self.elements[i] for i in indices])


def _pick(rows: Indices, indices: Indices) -> Indices:
    if isinstance(indices, range):
        return rows[indices.start : indices.stop]
    return rows.start + indices if isinstance(rows, range) else rows[indices]


def _as_array(indices: Indices) -> np.ndarray:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def _as_key(indices: Indices) -> slice | np.ndarray:
    return slice(indices.start, indices.stop) if isinstance(indices, range) else indices


class Table(Finite):
    """Elements that are rows of columns, or batches of rows.

    Attributes:
        rows: The rows in use, in order.
        batches: None, the size of each batch but the last, or the offsets in `rows` between batches.
    """

    def __init__(self, columns: Element, rows: Indices, batches: int | np.ndarray | None = None) -> None:
        self.columns, self.rows, self.batches = columns, rows, batches

    def __len__(self) -> int:
        if isinstance(self.batches, np.ndarray):
            return len(self.batches) - 1
        return -(-len(self.rows) // (self.batches or 1))

    def offsets(self) -> np.ndarray:
        if isinstance(self.batches, np.ndarray):
            return self.batches
        return np.minimum(np.arange(len(self) + 1) * (self.batches or 1), len(self.rows))

    def element(self, index: int) -> Element:
        if self.batches is None:
            return [column[self.rows[index], ...] for column in self.columns]
        if isinstance(self.batches, np.ndarray):
            rows = self.rows[self.batches[index] : self.batches[index + 1]]
        else:
            rows = self.rows[index * self.batches : (index + 1) * self.batches]
        return [column[_as_key(rows)] for column in self.columns]

    def select(self, indices: Indices) -> Finite:
        if self.batches is None:
            return Table(self.columns, _pick(self.rows, indices))
        if isinstance(self.batches, int) and isinstance(indices, range):
            rows = self.rows[indices.start * self.batches : indices.stop * self.batches]
            return Table(self.columns, rows, self.batches)
        old, indices = self.offsets(), _as_array(indices)
        lengths = np.diff(old)[indices]
        new = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.repeat(old[indices] - new[:-1], lengths) + np.arange(new[-1])
        return Table(self.columns, _pick(self.rows, positions), new)

    def converted(self, convert: Callable[[Element], Element]) -> Table:
        """The same elements from new columns. `convert` sees no more rows than are in use."""
        if self.columns and len(self.rows) >= len(self.columns[0]) and not isinstance(self.rows, range):
            return Table(convert(self.columns), self.rows, self.batches)
        used = [column[_as_key(self.rows)] for column in self.columns]
        return Table(convert(used), range(len(self.rows)), self.batches)


class Lazy(Stream):
    """A step of a pipeline, which runs when its elements are first needed."""

    def __init__(self, make: Callable[[int | None, int], Finite], endless: bool, varies: bool) -> None:
        self._make, self.endless, self.varies = make, endless, varies
        self._all: Finite | None = None

    def prefix(self, limit: int | None, epoch: int = 0) -> Finite:
        if limit is None and self.endless:
            raise FedtypesValueError("this dataset never ends", Code.ENDLESS, hint=ENDLESS_HINT)
        if limit is not None or (epoch and self.varies):
            return self._make(limit, epoch).prefix(limit)
        if self._all is None:
            self._all = self._make(None, 0)
        return self._all


def from_elements(elements: Sequence[Element]) -> Finite:
    """A table if the elements have one shape, and otherwise a list."""
    if elements and len({tuple(leaf.shape for leaf in element) for element in elements}) == 1:
        return Table([np.stack(column) for column in zip(*elements)], range(len(elements)))
    return Listed(elements)


def concatenate(parts: Sequence[Finite]) -> Finite:
    tables = [part for part in parts if isinstance(part, Table)]
    if not tables or len(tables) < len(parts) or any(t.columns is not tables[0].columns for t in tables):
        return Listed([element for part in parts for element in part])
    rows = np.concatenate([_as_array(table.rows) for table in tables])
    if tables[0].batches is None:
        return Table(tables[0].columns, rows)
    lengths = np.concatenate([[0], *(np.diff(table.offsets()) for table in tables)])
    return Table(tables[0].columns, rows, np.cumsum(lengths))


def transformed(source: Stream, change: Callable[[Finite], Finite]) -> Stream:
    """A step that gives one element for each that it takes."""
    return Lazy(lambda limit, epoch: change(source.prefix(limit, epoch)), source.endless, source.varies)


def take(source: Stream, count: int) -> Stream:
    return Lazy(
        lambda limit, epoch: source.prefix(count if limit is None else min(count, limit), epoch),
        False,
        source.varies,
    )


def skip(source: Stream, count: int) -> Stream:
    def make(limit: int | None, epoch: int) -> Finite:
        known = source.prefix(None if limit is None else count + limit, epoch)
        return known.select(range(min(count, len(known)), len(known)))

    return Lazy(make, source.endless, source.varies)


def batch(source: Stream, size: int, drop_remainder: bool) -> Stream:
    def group(known: Finite) -> Finite:
        if drop_remainder:
            known = known.prefix(len(known) // size * size)
        if isinstance(known, Table) and known.batches is None:
            return Table(known.columns, known.rows, size)
        groups = [
            from_elements(list(known.select(range(len(known))[i : i + size])))
            for i in range(0, len(known), size)
        ]
        if not all(isinstance(group, Table) for group in groups):
            raise FedtypesValueError("the elements of one batch must have the same shape", Code.SHAPE)
        return Listed([group.columns for group in groups if isinstance(group, Table)])

    if isinstance(source, Table) and source.batches is None:
        return group(source)
    return Lazy(
        lambda limit, epoch: group(source.prefix(None if limit is None else limit * size, epoch)),
        source.endless,
        source.varies,
    )


def repeat(source: Stream, count: int | None) -> Stream:
    if source.endless and count != 0:
        return source

    def make(limit: int | None, epoch: int) -> Finite:
        # Epochs of an outer `repeat` must not reuse the orders of this one's.
        first = (epoch * 0x9E3779B97F4A7C15) % 2**62
        parts: list[Finite] = []
        total = 0
        while len(parts) != count and (limit is None or total < limit):
            parts.append(source.prefix(None, first + len(parts)))
            if not len(parts[-1]) and (count is None or not source.varies):
                break
            if not source.varies:
                wanted = [n for n in (limit, count and count * len(parts[0])) if n is not None]
                return parts[0].select(np.arange(min(wanted)) % len(parts[0]))
            total += len(parts[-1])
        return concatenate(parts)

    return Lazy(make, count is None, source.varies)


def shuffle(source: Stream, order: Callable[[int, int], np.ndarray]) -> Stream:
    """`order` gives the permutation for a length and an epoch."""
    if source.endless:
        raise FedtypesValueError(
            "an endless dataset cannot be shuffled", Code.ENDLESS, hint="shuffle, then repeat"
        )

    def make(limit: int | None, epoch: int) -> Finite:
        known = source.prefix(None, epoch)
        return known.select(order(len(known), epoch))

    return Lazy(make, False, True)


def keep(source: Stream, predicate: Callable[[Element], Any]) -> Stream:
    def make(limit: int | None, epoch: int) -> Finite:
        ahead = limit if source.endless else None
        while True:
            known = source.prefix(ahead, epoch)
            kept = np.flatnonzero([bool(predicate(element)) for element in known])
            if ahead is None or limit is None or len(kept) >= limit or len(known) < ahead:
                return known.select(kept)
            ahead *= 2

    return Lazy(make, source.endless, source.varies)
