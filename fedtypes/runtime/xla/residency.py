"""Keeps examples on the devices from round to round.

All rows of one layout lie in one pool, so that a program can reach any client's by their indices.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from fedtypes.core.data.streams import Columns, Table
from fedtypes.core.errors import Code, warn
from fedtypes.runtime.xla.buckets import bucket
from fedtypes.runtime.xla.compilation import Function
from fedtypes.runtime.xla.devices import Devices

RowLayout = tuple[tuple[Any, tuple[int, ...]], ...]  # Each column's dtype, and the shape of its rows.

POOL_SHARE = 0.25  # Of a device's memory. A pool that would need more forgets what it has.
_SMALLEST_POOL, _LARGEST_WRITE, _MOST_SPARE = 2**20, 2**22, 2**30  # In bytes.
_SPARE_COHORTS = 16  # A pool that grows needs new programs, so it starts with room for more clients.
_SAMPLED = 256


def layout_of(table: Table) -> RowLayout:
    return tuple([(column.dtype, column.shape[1:]) for column in table.columns])


def _sample(columns: Columns) -> bytes:
    return b"".join([column.flat[:: column.size // _SAMPLED | 1].tobytes() for column in columns])


def _define_write() -> Callable[..., Any]:
    def write(pool: Any, rows: Any, start: Any) -> Any:
        return tuple(lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(pool, rows))

    return write


class Pool:
    """It fills from the start, and starts again when it is full.

    Attributes:
        columns: Its arrays on the devices. Adding rows replaces them.
        generation: Counts the fresh starts. Within one, rows stay where they are.
    """

    def __init__(self, devices: Devices, layout: RowLayout) -> None:
        self._devices, self._layout = devices, layout
        self._row_bytes = max(1, sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout))
        self._most_rows = int(POOL_SHARE * devices.memory) // self._row_bytes
        self._places: weakref.WeakKeyDictionary[Columns, tuple[int, bytes]] = weakref.WeakKeyDictionary()
        self._write = Function(_define_write, devices, donate_argnums=0)
        self.columns: tuple[Any, ...] = ()
        self.generation = self._capacity = self._used = 0

    @property
    def is_empty(self) -> bool:
        return not self._places

    def notice_writes(self, table: Table) -> None:
        """Forgets everything if a sample of this table's values has changed. Reading all would be slow."""
        for columns in {table.columns, table.in_origin().columns}:
            if columns in self._places and self._places[columns][1] != _sample(columns):
                warn(
                    "a dataset's arrays were changed after they went to the device, and are sent again",
                    Code.EXECUTOR,
                    hint="not every such change is noticed: make a new dataset of arrays that have changed",
                )
                self._forget()

    def place(self, tables: Sequence[Table]) -> list[tuple[int, Table]]:
        """For each table, one of the same elements whose columns are in the pool, and where those start.

        A table that is cut from a data set brings all of that with it, if it fits.
        """
        homes = [table.in_origin() for table in tables]
        if _count_rows(distinct := list(dict.fromkeys(home.columns for home in homes))) > self._most_rows:
            homes = [table.converted(lambda columns: columns) for table in tables]
            distinct = list(dict.fromkeys(home.columns for home in homes))
        new = [columns for columns in distinct if columns not in self._places]
        try:
            if self._used + _count_rows(new) <= self._capacity:
                self._append(new)
            else:
                self._start_again(
                    distinct, _count_rows([*self._places, *new]), sum(len(x.rows) for x in homes)
                )
        except BaseException:  # A write that fails has used up the old buffers.
            self._forget()
            self.columns, self._capacity = (), 0
            raise
        return [(self._places[home.columns][0], home) for home in homes]

    def _forget(self) -> None:
        self._places.clear()
        self.generation, self._used = self.generation + 1, 0

    def _start_again(self, needed: Sequence[Columns], alive: int, in_use: int) -> None:
        self._forget()
        if self._capacity >= max(_count_rows(needed), min(2 * alive, self._most_rows)):
            self._append(needed)
            return
        spare = alive // 4 + min(
            _SPARE_COHORTS * in_use, _MOST_SPARE // self._row_bytes, self._most_rows // 8
        )
        wanted = bucket(max(alive + spare, 4 * self._capacity, _SMALLEST_POOL // self._row_bytes))
        self._capacity, self.columns = max(_count_rows(needed), min(wanted, self._most_rows)), ()
        self.columns = self._devices.put(self._staged(needed, self._capacity + self._write_rows))
        self._note(needed)

    @property
    def _write_rows(self) -> int:
        """Each write has this many rows, so that one program does them all. The pool has as many extra."""
        return max(1, min(self._capacity // 16, _LARGEST_WRITE // self._row_bytes))

    def _append(self, new: Sequence[Columns]) -> None:
        if count := _count_rows(new):
            step = self._write_rows
            staged = self._staged(new, -(-count // step) * step)
            for start in range(0, count, step):
                rows = tuple(column[start : start + step] for column in staged)
                self.columns = self._write((), self.columns, rows, np.int64(self._used + start))
            self._note(new)

    def _staged(self, parts: Sequence[Columns], rows: int) -> tuple[np.ndarray, ...]:
        staged = tuple(np.zeros((rows, *shape), dtype) for dtype, shape in self._layout)
        for column, pieces in zip(staged, zip(*parts)):
            np.concatenate(pieces, out=column[: _count_rows(parts)])
        return staged

    def _note(self, added: Sequence[Columns]) -> None:
        for columns in added:
            self._places[columns] = self._used, _sample(columns)
            self._used += len(columns[0])


def _count_rows(parts: Sequence[Columns]) -> int:
    return sum([len(columns[0]) for columns in parts])


@functools.cache
def _pools(devices: Devices) -> dict[RowLayout, Pool]:
    return {}


def pool_of(devices: Devices, layout: RowLayout) -> Pool:
    """A new pool frees those whose datasets are all gone."""
    pools = _pools(devices)
    if layout not in pools:
        for unused in [key for key, pool in pools.items() if pool.is_empty]:
            del pools[unused]
        pools[layout] = Pool(devices, layout)
    return pools[layout]
