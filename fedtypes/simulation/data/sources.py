"""Where clients' examples are kept. A source knows its clients by position."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import attrs
import numpy as np

from fedtypes.core.data.streams import Columns, Table
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.tensor.masks import check_unmasked
from fedtypes.core.types import Type
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.ids import distinct_ids
from fedtypes.simulation.data.tables.encoding import RawTable
from fedtypes.simulation.data.tables.schema import TableSchema


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each of the groups with these sizes starts, and where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def is_mapped(array: Any) -> bool:
    """Whether `array` is a view of a file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def columns_of(arrays: Any) -> tuple[Type, tuple[np.ndarray, ...]]:
    """The type of one row of a struct of arrays, and its arrays."""
    dataset = Dataset.from_tensor_slices(arrays)
    table = dataset._stream
    assert isinstance(table, Table)
    return dataset.element_type, tuple(table.columns)


def rows_of_partition(partition: Any, count: int) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The ids, the rows of each in turn and how many each has, for a partition of `count` rows."""
    by_id = dict(partition) if isinstance(partition, Mapping) else dict(enumerate(partition))
    keys = sorted(by_id) if all(isinstance(key, int | np.integer) for key in by_id) else list(by_id)
    given = [sorted(by_id[key]) if isinstance(by_id[key], Set) else by_id[key] for key in keys]
    check_unmasked(given, "a part of the partition")
    parts = [np.asarray(part) for part in given]
    if any(part.ndim != 1 or (part.size and part.dtype.kind not in "iu") for part in parts):
        raise FedtypesTypeError("a partition is a list or a dict with integer row numbers for each client")
    rows = np.concatenate([np.zeros(0), *parts], dtype=np.int64, casting="unsafe")
    if (outside := rows[(rows < 0) | (rows >= count)]).size:
        raise data_error(f"the partition names row {outside[0]}, and there are {count} rows")
    return distinct_ids(keys), rows, np.array([len(part) for part in parts])


def _as_columns(arrays: Sequence[np.ndarray]) -> Columns:
    return arrays if isinstance(arrays, Columns) else Columns(arrays)


@attrs.frozen(eq=False)
class Rows:
    """Examples that are the rows of shared arrays.

    Client `i` has the rows `order[offsets[i]:offsets[i + 1]]`. Arrays in memory are sorted by client once,
    and need no `order`. Mapped ones stay on disk as they are.

    Attributes:
        schema: How the rows were made, if they come from a table.
        raw: The table's values, kept if a split must fit the schema again.
    """

    element_type: Type
    columns: Columns = attrs.field(converter=_as_columns)
    offsets: np.ndarray
    order: np.ndarray | None = None
    schema: TableSchema | None = None
    raw: RawTable | None = None

    @staticmethod
    def of(element_type: Type, columns: Sequence[np.ndarray], rows: np.ndarray, sizes: np.ndarray) -> Rows:
        """The source whose clients have `sizes` of the `rows` each, in turn."""
        offsets = offsets_of(sizes)
        if np.all(np.diff(rows) == 1):
            first = int(rows[0]) if len(rows) else 0
            return Rows(element_type, tuple(column[first : first + len(rows)] for column in columns), offsets)
        if any(map(is_mapped, columns)):
            return Rows(element_type, tuple(columns), offsets, rows)
        return Rows(element_type, tuple(column.take(rows, axis=0) for column in columns), offsets)

    @staticmethod
    def of_table(table: RawTable, sizes: np.ndarray, schema: TableSchema | None = None) -> Rows:
        """The rows of a table that is sorted by client: by the `schema`, or by one fitted to them."""
        is_fitted = schema is None and table.needs_fitting
        schema = schema or table.fit()
        raw = table.with_dtypes_of(schema) if is_fitted else None
        return Rows(*columns_of(table.encode(schema)), offsets_of(sizes), schema=schema, raw=raw)

    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def dataset(self, position: int) -> Dataset:
        """One client's examples. They are pickled without the other rows, so they travel light."""
        start, stop = self.offsets[position : position + 2].tolist()
        rows = range(start, stop) if self.order is None else self.order[start:stop]
        return Dataset(self.element_type, Table(self.columns.cut(rows), range(stop - start)))

    def view(self, start: int, stop: int) -> Dataset:
        """The examples of a range of clients. Views share their columns, so they join without a copy."""
        first, last = int(self.offsets[start]), int(self.offsets[stop])
        rows = range(first, last) if self.order is None else self.order[first:last]
        return Dataset(self.element_type, Table(self.columns, rows))

    def split(
        self, is_test: np.ndarray, train_sizes: np.ndarray, test_sizes: np.ndarray
    ) -> tuple[Rows, Rows]:
        """The training and test examples. All that is fitted is fitted again, to the former alone."""
        train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
        if self.raw is None:
            return self._take(train, train_sizes), self._take(test, test_sizes)
        fitted = Rows.of_table(self.raw.take(train), train_sizes)
        return fitted, Rows.of_table(self.raw.take(test), test_sizes, fitted.schema)

    def regrouped(self, examples: np.ndarray, sizes: np.ndarray) -> Rows:
        """Clients with `sizes` of these examples each, in turn. A later split fits the schema again."""
        raw = None if self.raw is None else self.raw.take(examples)
        return attrs.evolve(self._take(examples, sizes), raw=raw)

    def _take(self, examples: np.ndarray, sizes: np.ndarray) -> Rows:
        rows = examples if self.order is None else self.order[examples]
        return attrs.evolve(Rows.of(self.element_type, self.columns, rows, sizes), schema=self.schema)


@attrs.frozen(eq=False)
class OnDemand:
    """Examples that a function makes from a client's id."""

    ids: Sequence[str]
    make: Callable[[str], Dataset]

    def sizes(self) -> np.ndarray:
        return np.array([len(self.dataset(position)) for position in range(len(self.ids))], np.int64)

    def dataset(self, position: int) -> Dataset:
        return check_dataset(self.make(self.ids[position]), "the function that makes a client's data")


def check_dataset(result: object, maker: str) -> Dataset:
    """The `result` of a user's function, which must be a dataset."""
    if not isinstance(result, Dataset):
        raise FedtypesTypeError(f"{maker} must return an `ft.Dataset`, found {type(result).__name__}")
    return result
