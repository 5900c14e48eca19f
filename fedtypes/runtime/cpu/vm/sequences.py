"""Describes a sequence to kernels, in the layout that `native.abi` gives."""

import array
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.streams import Finite, Stream, Table
from fedtypes.core.types import SequenceType
from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.vm.memory import address_of, as_native, round_up

_paged: weakref.WeakValueDictionary[int, "_PagedDescriptor"] = weakref.WeakValueDictionary()
_INDEX = np.dtype(np.int64)


class SequenceDescriptor:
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Its addresses mean nothing in another process."""
        return type(None), ()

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
        rows, batches, words = table.rows, table.batches, [0] * abi.COLUMNS
        words[abi.LENGTH], words[abi.ROW_COUNT], words[abi.COLUMN_COUNT] = (
            len(table),
            len(rows),
            len(table.columns),
        )
        if isinstance(batches, np.ndarray):
            words[abi.OFFSETS] = self._point(as_native(batches, _INDEX))
            batches = int(np.diff(batches).max(initial=1))
        words[abi.BATCH] = largest = 0 if batches is None else max(1, min(batches, len(rows)))
        if isinstance(rows, range):
            first = rows.start
        else:
            first, words[abi.ROWS] = 0, self._point(as_native(rows, _INDEX))
        for column in table.columns:
            shape = column.shape
            size = column.nbytes // (shape[0] or 1)
            words += (self._point(column) + first * size, size, len(shape) - 1, *shape[1:])
            if words[abi.ROWS]:
                words[abi.SCRATCH] += round_up(largest * size) // 8
        return words

    def _list(self, known: Finite) -> list[int]:
        elements = [[word for leaf in x for word in (self._point(leaf), *leaf.shape)] for x in known]
        table, words = np.array(elements, np.int64), [0] * abi.COLUMNS
        words[abi.LENGTH], words[abi.LISTED], words[abi.WIDTH] = (
            len(elements),
            self._point(table),
            table.shape[-1],
        )
        return words


class _PagedDescriptor(SequenceDescriptor):
    """Describes a long sequence one page at a time, at one address. It starts empty, and ends so."""

    __slots__ = ("_page", "_pages", "_stream", "_type")

    def __init__(self, stream: Stream, type_: SequenceType) -> None:
        size = abi.COLUMNS + sum(3 + len(column.shape or ()) for column in columns_of(type_))
        self._stream, self._type, self.words = stream, type_, array.array("q", [0] * size)
        self._pages: Iterator[Finite] | None = None
        self.address, self.is_view, self.size = self.words.buffer_info()[0], False, 0
        self.words[abi.TOKEN] = self.address
        _paged[self.address] = self

    def advance(self) -> None:
        self._pages = self._pages or self._stream.pieces()
        known, words = next(self._pages, None), np.asarray(self.words)
        if known is None:
            self._pages, words[abi.HAS_MORE :] = None, 0
            return
        self._page = SequenceDescriptor(known)
        words[abi.LENGTH : len(self._page.words)] = self._page.words[abi.LENGTH :]
        words[abi.HAS_MORE] = 1


def open_stream(stream: Stream, type_: SequenceType) -> SequenceDescriptor:
    """The stream keeps a descriptor that is a view, for later rounds."""
    descriptor: SequenceDescriptor | None = stream.native
    if descriptor is None:
        if stream.is_long and not stream.endless:
            return _PagedDescriptor(stream, type_)
        descriptor = SequenceDescriptor(stream.finite())
        if descriptor.is_view:
            stream.native = descriptor
    return descriptor


def reopen(token: int) -> SequenceDescriptor:
    """A descriptor that starts again from the first page of the same sequence."""
    return _PagedDescriptor(_paged[token]._stream, _paged[token]._type)


def open_whole(stream: Stream, type_: SequenceType) -> SequenceDescriptor:
    """A descriptor of all elements at once, however many they are."""
    return SequenceDescriptor(stream.finite()) if stream.is_long else open_stream(stream, type_)


def reopen_whole(token: int) -> SequenceDescriptor:
    return open_whole(_paged[token]._stream, _paged[token]._type)


def advance(token: int) -> list[Any]:
    _paged[token].advance()
    return []
