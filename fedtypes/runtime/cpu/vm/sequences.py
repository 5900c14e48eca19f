"""Describes a sequence to kernels, in the layout that `native.abi` gives."""

import array
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.streams import Finite, Stream, Table, concatenate
from fedtypes.core.types import SequenceType
from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.vm.memory import address_of, as_native, round_up

_paged: weakref.WeakValueDictionary[int, "_PagedDescriptor"] = weakref.WeakValueDictionary()
_varying: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
_INDEX = np.dtype(np.int64)


class SequenceDescriptor:
    """The words that tell kernels where a sequence's elements are. It keeps their arrays alive.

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

    def _pin(self, values: np.ndarray) -> int:
        """Keeps an array alive, or a copy that kernels can read, and gives its address."""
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
        words[abi.LENGTH], words[abi.ROW_COUNT] = len(table), len(rows)
        words[abi.COLUMN_COUNT] = len(table.columns)
        if isinstance(batches, np.ndarray):
            words[abi.OFFSETS] = self._pin(as_native(batches, _INDEX))
            batches = int(np.diff(batches).max(initial=1))
        words[abi.BATCH] = largest = 0 if batches is None else max(1, min(batches, len(rows)))
        if isinstance(rows, range):
            first = rows.start
        else:
            first, words[abi.ROWS] = 0, self._pin(as_native(rows, _INDEX))
        for column in table.columns:
            shape = column.shape
            size = column.nbytes // (shape[0] or 1)
            words += (self._pin(column) + first * size, size, len(shape) - 1, *shape[1:])
            if words[abi.ROWS]:
                words[abi.SCRATCH] += round_up(largest * size) // 8
        return words

    def _list(self, known: Finite) -> list[int]:
        elements = [[word for leaf in x for word in (self._pin(leaf), *leaf.shape)] for x in known]
        table, words = np.array(elements, np.int64), [0] * abi.COLUMNS
        words[abi.LENGTH], words[abi.WIDTH] = len(elements), table.shape[-1]
        words[abi.LISTED] = self._pin(table)
        return words


class _PagedDescriptor(SequenceDescriptor):
    """Describes a long sequence one page at a time, at one address. It is empty before and after."""

    __slots__ = ("_page", "_pages", "_stream", "_type")

    def __init__(self, stream: Stream, type_: SequenceType) -> None:
        size = abi.COLUMNS + sum(3 + len(column.shape or ()) for column in columns_of(type_))
        self._stream, self._type, self.words = stream, type_, array.array("q", [0] * size)
        self._pages: Iterator[Finite] = iter(())
        self.address, self.is_view, self.size = self.words.buffer_info()[0], False, 0
        self.words[abi.TOKEN] = self.address
        _paged[self.address] = self

    def start(self, limit: int | None, epoch: int) -> None:
        self._pages = self._stream.pieces(limit, epoch)
        self.advance()

    def advance(self) -> None:
        known, words = next(self._pages, None), np.asarray(self.words)
        if known is None:
            words[abi.HAS_MORE :] = 0
            return
        self._page = SequenceDescriptor(known)
        words[abi.LENGTH : len(self._page.words)] = self._page.words[abi.LENGTH :]
        words[abi.HAS_MORE] = 1


@attrs.frozen
class Prefix:
    """The type of a sequence of which only the first elements may be read, so the others must not be made."""

    type: SequenceType


def open_stream(stream: Stream, wanted: SequenceType | Prefix) -> SequenceDescriptor:
    """A descriptor of the stream. One that copies no data is cached there, for later rounds."""
    descriptor: SequenceDescriptor | None = stream.native
    if descriptor is None:
        if stream.is_long or (isinstance(wanted, Prefix) and not isinstance(stream, Finite)):
            descriptor = _PagedDescriptor(stream, wanted.type if isinstance(wanted, Prefix) else wanted)
        else:
            descriptor = SequenceDescriptor(stream.finite())
        if stream.varies and stream.extent[0]:
            _varying[id(stream)], descriptor.words[abi.VARIES] = stream, id(stream)
        if descriptor.is_view:
            stream.native = descriptor
    return descriptor


def reopen(token: int, varies: int, epoch: int, limit: int | None, *, stops: bool) -> SequenceDescriptor:
    """A descriptor for one pass over a sequence that is paged or varies. `stops` says if a `take` ends it."""
    if not token:
        return SequenceDescriptor(concatenate(list(_varying[varies].pieces(limit, epoch))))
    stream = _paged[token]._stream
    if not stops:
        stream.check_ends()
    descriptor = _PagedDescriptor(stream, _paged[token]._type)
    descriptor.start(limit, epoch)
    return descriptor


def reopen_whole(token: int) -> SequenceDescriptor:
    """A descriptor of all elements of a paged sequence at once, however many they are."""
    return SequenceDescriptor(_paged[token]._stream.finite())


def advance(token: int) -> list[Any]:
    _paged[token].advance()
    return []
