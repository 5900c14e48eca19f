"""Describes a sequence to kernels, in the layout that `kernels.protocol` gives."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.streams import Finite, Stream, Table
from fedtypes.core.types import SequenceType
from fedtypes.runtime.kernels import protocol as p
from fedtypes.runtime.machine.memory import address_of, as_native, round_up

_long_records: weakref.WeakValueDictionary[int, "_LongRecord"] = weakref.WeakValueDictionary()
_INDEX = np.dtype(np.int64)


class Record:
    """It keeps alive the arrays that it points at.

    Attributes:
        is_view: Whether those are the sequence's own, so that it sees what the user writes to them.
    """

    __slots__ = ("__weakref__", "address", "arrays", "is_view", "words")

    def __init__(self, known: Finite) -> None:
        self.arrays: list[np.ndarray] = []
        self.is_view = True
        self.words = np.array(self._table(known) if isinstance(known, Table) else self._list(known), np.int64)
        self.address = address_of(self.words)

    def _point(self, array: np.ndarray) -> int:
        native = as_native(array, array.dtype)
        self.is_view &= native is array
        self.arrays.append(native)
        return address_of(native)

    def _table(self, table: Table) -> list[int]:
        if not all(column.flags.c_contiguous for column in table.columns):
            table, self.is_view = table.converted(lambda columns: columns), False  # Drops the unused rows.
        rows, batches, words = table.rows, table.batches, [0] * p.COLUMNS
        words[p.LENGTH], words[p.ROW_COUNT], words[p.COLUMN_COUNT] = len(table), len(rows), len(table.columns)
        if isinstance(batches, np.ndarray):
            words[p.OFFSETS] = self._point(as_native(batches, _INDEX))
            batches = int(np.diff(batches).max(initial=1))
        words[p.BATCH] = largest = 0 if batches is None else max(1, min(batches, len(rows)))
        if not isinstance(rows, range):
            words[p.ROWS] = self._point(as_native(rows, _INDEX))
        for column in table.columns:
            size = column.nbytes // (len(column) or 1)
            first = self._point(column) + (rows.start * size if isinstance(rows, range) else 0)
            words += (first, size, column.ndim - 1, *column.shape[1:])
            words[p.SCRATCH] += round_up(largest * size) // 8 if words[p.ROWS] else 0
        return words

    def _list(self, known: Finite) -> list[int]:
        elements = [[word for leaf in x for word in (self._point(leaf), *leaf.shape)] for x in known]
        table, words = np.array(elements, np.int64), [0] * p.COLUMNS
        words[p.LENGTH], words[p.LISTED], words[p.WIDTH] = len(elements), self._point(table), table.shape[-1]
        return words


class _LongRecord(Record):
    """Describes one piece after another at the same address. It starts empty, and ends so."""

    __slots__ = ("_piece", "_pieces", "_stream")

    def __init__(self, stream: Stream, type_: SequenceType) -> None:
        size = p.COLUMNS + sum(3 + len(column.shape or ()) for column in columns_of(type_))
        self._stream, self.words = stream, np.zeros(size, np.int64)
        self._pieces: Iterator[Finite] | None = None
        self.address, self.arrays, self.is_view = address_of(self.words), [], False
        self.words[p.TOKEN] = self.address
        _long_records[self.address] = self

    def advance(self) -> None:
        self._pieces = self._pieces or self._stream.pieces()
        known = next(self._pieces, None)
        if known is None:
            self._pieces, self.words[p.HAS_MORE :] = None, 0
            return
        self._piece = Record(known)
        self.words[p.LENGTH : len(self._piece.words)] = self._piece.words[p.LENGTH :]
        self.words[p.HAS_MORE] = 1


def open_stream(stream: Stream, type_: SequenceType) -> Record:
    """The stream keeps a record that is a view, for later rounds."""
    record: Record | None = stream.native
    if record is None:
        if stream.is_long and not stream.endless:
            return _LongRecord(stream, type_)
        record = Record(stream.finite())
        if record.is_view:
            stream.native = record
    return record


def advance(token: int) -> list[Any]:
    _long_records[token].advance()
    return []
