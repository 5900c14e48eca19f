"""Sequences as programs read them.

The elements of all clients' sequences are numbered through, in one store. A client has a span of them.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax import lax

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.streams import Finite, Stream, Table
from fedtypes.core.federated.primitives import as_client
from fedtypes.core.types import SequenceType
from fedtypes.runtime.xla.buckets import Capacities, bucket
from fedtypes.runtime.xla.devices import Devices
from fedtypes.runtime.xla.padding import SMALLEST_BOUND, extent_of, stack_padded
from fedtypes.runtime.xla.residency import Pool, RowLayout, layout_of, pool_of
from fedtypes.runtime.xla.sizes import Extent, Size, exact, take

_STATIC = {"static": True}


class UnboundedError(Exception):
    """A sequence is endless, or too long to be listed in advance."""


def finite(stream: Stream, client: int | None = None) -> Finite:
    if stream.is_long or stream.endless:
        raise UnboundedError
    with contextlib.nullcontext() if client is None else as_client(client):
        return stream.finite()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indexed:
    """Elements that are rows of a pool, or batches of them.

    Attributes:
        rows: The pool's rows, in the order of their use.
        offsets: Where in `rows` each element starts.
        batch: The bound of a batch's size, or None for single rows.
        is_full: Whether all batches have that size.
        longest: The bound of a sequence's length, if the program needs one.
    """

    columns: tuple[Any, ...]
    rows: Any
    offsets: Any
    batch: int | None = dataclasses.field(metadata=_STATIC)
    is_full: bool = dataclasses.field(metadata=_STATIC)
    longest: int = dataclasses.field(default=0, metadata=_STATIC)

    def element(self, index: Any) -> list[tuple[Any, Extent]]:
        start, stop = lax.dynamic_slice(self.offsets, [index], [2], allow_negative_indices=False)
        rows = lax.dynamic_slice(self.rows, [start], [self.batch or 1], allow_negative_indices=False)
        first: Extent = ()
        if self.batch is not None:
            first = (
                exact(self.batch) if self.is_full else Size(self.batch, (stop - start).astype(np.int64)),
            )
        picked = rows if first else rows[0]
        return [(take(column, picked), (*first, *map(exact, column.shape[1:]))) for column in self.columns]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """Elements of any shapes. Each leaf is a stack of padded arrays, and their shapes."""

    leaves: tuple[tuple[Any, Any], ...]
    declared: tuple[Any, ...] = dataclasses.field(metadata=_STATIC)
    longest: int = dataclasses.field(default=0, metadata=_STATIC)

    def element(self, index: Any) -> list[tuple[Any, Extent]]:
        rows = [(take(stack, index), take(shapes, index)) for stack, shapes in self.leaves]
        return [(row[0], extent_of(declared, *row)) for declared, row in zip(self.declared, rows)]


@attrs.frozen
class Feed:
    """One sequence in a program. `span` is the number of its first element, and its length."""

    store: Indexed | Stacked
    span: Any

    @property
    def length(self) -> Any:
        return self.span[1]

    @property
    def longest(self) -> int:
        return self.store.longest

    def element(self, index: Any) -> list[tuple[Any, Extent]]:
        return self.store.element(self.span[0] + index)


class Sequences:
    """The values of one sequence at several clients, on their way to a store."""

    def __init__(self, streams: Sequence[Finite], type_: SequenceType, name: Hashable) -> None:
        self._declared, self._name = columns_of(type_), name
        self.lengths = np.array([len(stream) for stream in streams], np.int64)
        self.spans = np.stack([np.cumsum(self.lengths) - self.lengths, self.lengths], 1).astype(np.int32)
        self.streams: list[Any] = [stream for stream, length in zip(streams, self.lengths) if length]
        kinds = {
            (layout_of(x), x.batches is None) if isinstance(x, Table) else ((), None) for x in self.streams
        }
        # An empty layout stands for elements that are no rows of like columns.
        self.layout: RowLayout = kinds.pop()[0] if len(kinds) == 1 else ()
        self._uploaded: tuple[Pool, int, Indexed] | None = None

    @property
    def largest_batch(self) -> int:
        """About how many rows an element has at most."""
        if self.layout:
            return max(
                [table.batches if type(table.batches) is int else table.extent[1] for table in self.streams]
            )
        return max((len(x) for stream in self.streams for x in stream.element(0) if x.ndim), default=1)

    def stacked(self, capacities: Capacities) -> Stacked:
        elements = [element for stream in self.streams for element in stream]
        count = capacities.at_least(self._name, len(elements), sum(x.nbytes for y in elements[:1] for x in y))
        declared = tuple(column.shape for column in self._declared)
        leaves = (
            stack_padded([element[i] for element in elements], column.shape or (), column.dtype, count)
            for i, column in enumerate(self._declared)
        )
        return Stacked(tuple(leaves), declared)

    def is_in(self, pool: Pool) -> bool:
        return self._uploaded is not None and self._uploaded[:2] == (pool, pool.generation)

    def indexed(self, pool: Pool) -> Indexed:
        assert self._uploaded is not None
        return dataclasses.replace(self._uploaded[2], columns=pool.columns)

    def upload_indices(
        self, placed: Sequence[tuple[int, Table]], pool: Pool, devices: Devices, capacities: Capacities
    ) -> None:
        rows, offsets = _indices(placed, self.lengths[self.lengths > 0])
        batch, is_full = self._batch(np.diff(offsets))
        arrays = np.zeros(
            (2, capacities.at_least(self._name, max(len(offsets), len(rows) + (batch or 1)), 4)), rows.dtype
        )
        arrays[0, : len(rows)], arrays[1, : len(offsets)] = rows, offsets
        rows, offsets = devices.put(list(arrays))
        self._uploaded = pool, pool.generation, Indexed((), rows, offsets, batch, is_full)

    def _batch(self, sizes: np.ndarray) -> tuple[int | None, bool]:
        if self.streams[0].batches is None:
            return None, True
        largest, is_declared = (
            int(sizes.max()),
            any(x.shape and x.shape[0] is not None for x in self._declared),
        )
        # Where a client has several batches, the largest is the size that the user chose, and it will recur.
        if is_declared or self.lengths.max() > 1:
            return largest, bool(sizes.min() == largest)
        return bucket(max(largest, SMALLEST_BOUND)), False


def _indices(placed: Sequence[tuple[int, Table]], lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `rows` and `offsets` of a store. The usual tables, ranges in even batches, are done all at once."""
    counts, firsts, batches = np.array(
        [
            (
                len(table.rows),
                start + table.rows.start if type(table.rows) is range else 0,
                table.batches if type(table.batches) is int else 1,
            )
            for start, table in placed
        ]
    ).T
    row_starts, element_starts = np.cumsum(counts) - counts, np.cumsum(lengths) - lengths
    rows = np.arange(counts.sum()) + np.repeat(firsts - row_starts, counts)
    steps = np.arange(lengths.sum()) - np.repeat(element_starts, lengths)
    offsets = np.append(np.repeat(row_starts, lengths) + steps * np.repeat(batches, lengths), len(rows))
    for i, (start, table) in enumerate(placed):
        if type(table.rows) is not range:
            rows[row_starts[i] : row_starts[i] + counts[i]] = start + table.rows
        if table.batches is not None and type(table.batches) is not int:
            offsets[element_starts[i] : element_starts[i] + lengths[i]] = row_starts[i] + table.offsets()[:-1]
    return rows.astype(np.int32 if rows.max(initial=0) < 2**31 else np.int64), offsets


def stores_of(
    group: Sequence[Sequences], devices: Devices, capacities: Capacities, *, bounded: bool
) -> list[Indexed | Stacked]:
    """What one program reads. Rows of one layout are placed together, so that none pushes another out.

    Only `bounded` stores tell the longest length, since each new bound compiles the program again.
    """
    pools = {}
    for layout in dict.fromkeys(each.layout for each in group if each.layout):
        pool, alike = pool_of(devices, layout), [each for each in group if each.layout == layout]
        pools[layout] = pool
        pool.notice_writes(alike[0].streams[0])
        if not all(each.is_in(pool) for each in alike):
            placed = iter(pool.place([table for each in alike for table in each.streams]))
            for each in alike:
                each.upload_indices([next(placed) for _ in each.streams], pool, devices, capacities)
    stores = [each.indexed(pools[each.layout]) if each.layout else each.stacked(capacities) for each in group]
    if not bounded:
        return stores
    return [dataclasses.replace(x, longest=bucket(int(each.lengths.max()))) for x, each in zip(stores, group)]
