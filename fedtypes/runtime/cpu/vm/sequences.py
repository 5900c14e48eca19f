"""Describes a sequence to kernels, in the layout that `kernels.protocol` gives."""

import array
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.streams import Finite, Stream, Table
from fedtypes.core.types import SequenceType
from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.vm.memory import address_of, as_native, round_up

_long_records: weakref.WeakValueDictionary[int, "_LongRecord"] = weakref.WeakValueDictionary()
_INDEX = np.dtype(np.int64)


class Record:
    """It keeps alive the arrays that it points at.

    Attributes:
        is_view: Whether those are the sequence's own, so that it sees what the user writes to them.
        size: Their bytes.
    """

    __slots__ = ("__weakref__", "address", "arrays", "is_view", "size", "words")

    def __init__(self, known: Finite) -> None:
        self.arrays: list[np.ndarray] = []
        self.is_view, self.size = True, 0
        # NumPy takes several times as long to make a short array and tell its address.
        self.words = array.array("q", self._table(known) if isinstance(known, Table) else self._list(known))
        self.address = self.words.buffer_info()[0]

    def _point(self, values: np.ndarray) -> int:
        if (native := as_native(values, values.dtype)) is not values:
            self.is_view = False
        self.arrays.append(native)
        self.size += native.nbytes
        return address_of(native)

    def _table(self, table: Table) -> list[int]:
        for column in table.columns:
            if not column.flags.c_contiguous:  # It will be copied, so the unused rows are dropped first.
                table, self.is_view = table.converted(lambda columns: columns), False
                break
        rows, batches, words = table.rows, table.batches, [0] * p.COLUMNS
        words[p.LENGTH], words[p.ROW_COUNT], words[p.COLUMN_COUNT] = len(table), len(rows), len(table.columns)
        if isinstance(batches, np.ndarray):
            words[p.OFFSETS] = self._point(as_native(batches, _INDEX))
            batches = int(np.diff(batches).max(initial=1))
        words[p.BATCH] = largest = 0 if batches is None else max(1, min(batches, len(rows)))
        if isinstance(rows, range):
            first = rows.start
        else:
            first, words[p.ROWS] = 0, self._point(as_native(rows, _INDEX))
        for column in table.columns:
            shape = column.shape
            size = column.nbytes // (shape[0] or 1)
            words += (self._point(column) + first * size, size, len(shape) - 1, *shape[1:])
            if words[p.ROWS]:
                words[p.SCRATCH] += round_up(largest * size) // 8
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
        self._stream, self.words = stream, array.array("q", [0] * size)
        self._pieces: Iterator[Finite] | None = None
        self.address, self.is_view, self.size = self.words.buffer_info()[0], False, 0
        self.words[p.TOKEN] = self.address
        _long_records[self.address] = self

    def advance(self) -> None:
        self._pieces = self._pieces or self._stream.pieces()
        known, words = next(self._pieces, None), np.asarray(self.words)
        if known is None:
            self._pieces, words[p.HAS_MORE :] = None, 0
            return
        self._piece = Record(known)
        words[p.LENGTH : len(self._piece.words)] = self._piece.words[p.LENGTH :]
        words[p.HAS_MORE] = 1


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
