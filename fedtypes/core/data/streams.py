"""Streams: the values of sequences at run time. An element is a flat tuple of arrays."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError

Element = Sequence[np.ndarray]
Indices = range | np.ndarray
ENDLESS_HINT = "give `repeat` a count, or follow it with `take`"
_LONG = 2**22
_MANY_STEPS = 100


class Stream:
    """Elements in order. It is no `abc.ABC`, whose `isinstance` is too slow for a million clients.

    Attributes:
        endless: It repeats for ever, unless it is empty.
        is_long: It may not fit in memory, and is better read piece by piece.
        varies: Its elements or their order differ from one epoch of a `repeat` to the next.
        steps: How many lazy steps its elements pass through.
        parts: The streams that it runs through in turn, if it is their concatenation.
        native: What a backend has prepared for reading it.
    """

    endless = is_long = varies = False
    steps = 0
    parts: Sequence[Stream] = ()
    native: Any = None

    @property
    @abc.abstractmethod
    def extent(self) -> tuple[float, int]:
        """At most how many elements it has, and how many rows make up one.

        After a step that splits elements it is an estimate, which is 0 only if there are none.
        """

    @abc.abstractmethod
    def pieces(self, limit: int | None = None, epoch: int = 0) -> Iterator[Finite]:
        """Its first `limit` elements, or all of them, in parts that each fit in memory."""

    @abc.abstractmethod
    def finite(self) -> Finite:
        """All its elements at once."""

    def check_ends(self) -> None:
        if self.endless:
            raise FedtypesValueError("this dataset never ends", Code.ENDLESS, hint=ENDLESS_HINT)

    def __iter__(self) -> Iterator[Element]:
        for piece in self.pieces():
            yield from map(piece.element, range(len(piece)))


class Finite(Stream):
    """Elements that are all in memory."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def element(self, index: int) -> Element: ...

    @abc.abstractmethod
    def select(self, indices: Indices) -> Finite: ...

    @property
    def extent(self) -> tuple[float, int]:
        return len(self), 1

    def window(self, start: int, stop: int | None = None) -> Finite:
        """The elements that a slice would give."""
        indices = range(len(self))[start:stop]
        return self if len(indices) == len(self) else self.select(indices)

    def pieces(self, limit: int | None = None, epoch: int = 0) -> Iterator[Finite]:
        yield self.window(0, limit)

    def finite(self) -> Finite:
        return self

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


class Columns(list[np.ndarray]):
    """The arrays of a table, which the tables made from it share. Back ends cache by its identity.

    Attributes:
        origin: The columns of a whole data set and the rows of it that these are, if they were cut from one.
    """

    origin: tuple[Columns, Indices] | None = None
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def cut(self, rows: Indices) -> Columns:
        """Some rows. A copy or a pickle of them does not bring the others along."""
        part = Columns([column[_as_key(rows)] for column in self])
        part.origin = self, rows
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (list(self),)


class Table(Finite):
    """Elements that are rows of columns, or batches of rows.

    Attributes:
        rows: The rows in use, in order.
        batches: None, the size of each batch but the last, or the offsets in `rows` between batches.
    """

    def __init__(self, columns: Element, rows: Indices, batches: int | np.ndarray | None = None) -> None:
        self.columns = columns if type(columns) is Columns else Columns(columns)
        self.rows, self.batches = rows, batches

    def __len__(self) -> int:
        if isinstance(self.batches, np.ndarray):
            return len(self.batches) - 1
        return -(-len(self.rows) // (self.batches or 1))

    @property
    def extent(self) -> tuple[float, int]:
        return len(self), -(-len(self.rows) // max(len(self), 1))

    def offsets(self) -> np.ndarray:
        """Where in `rows` each element starts, and where the last one ends."""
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
        return Table(convert(self.used_rows()), range(len(self.rows)), self.batches)

    def in_origin(self) -> Table:
        """The same elements, as rows of the data set that its columns were cut from."""
        if self.columns.origin is None:
            return self
        whole, rows = self.columns.origin
        return Table(whole, _pick(rows, self.rows), self.batches)

    def used_rows(self) -> Element:
        return [column[_as_key(self.rows)] for column in self.columns]


class Lazy(Stream):
    """A step of a pipeline, which runs when its elements are needed. `make` takes a limit and an epoch."""

    def __init__(
        self,
        make: Callable[[int | None, int], Iterator[Finite]],
        source: Stream | None,
        extent: tuple[float, int] | None = None,
        *,
        varies: bool = False,
    ) -> None:
        if source is not None:
            self.varies, self.steps = varies or source.varies, source.steps + 1
            extent = extent or source.extent
        assert extent is not None
        self._make, self._extent = make, extent
        self.endless, self.is_long = extent[0] == math.inf, extent[0] * max(extent[1], 1) > _LONG
        self._all: Finite | None = None

    @property
    def extent(self) -> tuple[float, int]:
        return self._extent

    def pieces(self, limit: int | None = None, epoch: int = 0) -> Iterator[Finite]:
        if self._all is not None and not (epoch and self.varies):
            yield from self._all.pieces(limit)
            return
        try:
            for piece in self._make(limit, epoch) if limit != 0 else ():
                yield piece.window(0, limit)
                if limit is not None and (limit := limit - len(piece)) <= 0:
                    return
        except RecursionError:  # Each step calls the one before it.
            if self.steps < _MANY_STEPS:
                raise
            raise FedtypesValueError(
                "this dataset's pipeline has more steps than Python's recursion limit allows",
                Code.LIMIT,
                hint="keep it below 200 steps: loop inside one `map`, and not around it",
            ) from None

    def finite(self) -> Finite:
        if self._all is None:
            self.check_ends()
            self._all = concatenate(list(self.pieces()))
        return self._all


def from_elements(elements: Sequence[Element]) -> Finite:
    """A table if the elements have one shape, and otherwise a list."""
    if elements and len({tuple(leaf.shape for leaf in element) for element in elements}) == 1:
        return Table([np.stack(column) for column in zip(*elements)], range(len(elements)))
    return Listed(elements)


def concatenate(parts: Sequence[Finite]) -> Finite:
    """The elements of all parts. No data is copied if they are tables of the same columns."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    tables = [part for part in parts if isinstance(part, Table)]
    layouts = {(table.batches is None, *(column.shape[1:] for column in table.columns)) for table in tables}
    if len(tables) < len(parts) or len(layouts) != 1:
        return Listed([element for part in parts for element in part])
    columns = tables[0].columns
    if all(table.columns is columns for table in tables):
        rows: Indices = np.concatenate([_as_array(table.rows) for table in tables])
    else:
        columns = Columns(map(np.concatenate, zip(*(table.used_rows() for table in tables))))
        rows = range(sum(len(table.rows) for table in tables))
    if tables[0].batches is None:
        return Table(columns, rows)
    return Table(columns, rows, np.cumsum(np.concatenate([[0], *(np.diff(t.offsets()) for t in tables)])))
