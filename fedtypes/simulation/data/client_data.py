"""`ClientData`: a dataset for each of many clients."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import attrs
import numpy as np

from fedtypes.core.checks import check_integer, choices
from fedtypes.core.data import streams
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.types.leaves import unflatten
from fedtypes.core.types.relations import check_assignable
from fedtypes.simulation.data.cohort import Cohort
from fedtypes.simulation.data.common import data_error, generator
from fedtypes.simulation.data.ids import (
    as_id,
    as_ids,
    distinct_ids,
    group_by_id,
    number_values,
    without_twins,
)
from fedtypes.simulation.data.marks import trimmed
from fedtypes.simulation.data.readers.files import PathLike
from fedtypes.simulation.data.readers.hdf5 import read_hdf5
from fedtypes.simulation.data.readers.leaf import read_leaf
from fedtypes.simulation.data.readers.npz import read_npz
from fedtypes.simulation.data.readers.plays import read_play
from fedtypes.simulation.data.sources import (
    OnDemand,
    Rows,
    check_dataset,
    columns_of,
    offsets_of,
    rows_of_partition,
)
from fedtypes.simulation.data.splits import held_out_examples, sampled_examples
from fedtypes.simulation.data.tables.encoding import RawTable
from fedtypes.simulation.data.tables.options import Options, TableOptions, column_names
from fedtypes.simulation.data.tables.schema import TableSchema

Step = Callable[[Dataset], Dataset]


class ClientData:
    """A dataset for each of many clients, made when it is asked for. Make one with a `from_` method."""

    def __init__(self, ids: tuple[str, ...], source: Rows | OnDemand, steps: tuple[Step, ...] = ()) -> None:
        if not isinstance(source, Rows | OnDemand):
            raise FedtypesTypeError("make client data with a method such as `ClientData.from_arrays`")
        if not ids:
            raise data_error("the data has no clients")
        self._ids, self._source, self._steps = ids, source, steps

    @staticmethod
    def from_arrays(arrays: Any, client_ids: Any = None, *, client_column: str | None = None) -> ClientData:
        """Groups the rows of a struct of arrays by client. Memory-mapped arrays stay on disk.

        Args:
            client_ids: The client of each row.
            client_column: Or the key under which `arrays` holds that. With neither, all is one client's.
        """
        if client_column is not None:
            if client_ids is not None or not isinstance(arrays, Mapping):
                hint = "for a data frame, use `from_dataframe`"
                raise FedtypesTypeError(
                    "`client_column` needs a dict of arrays, and no `client_ids`", hint=hint
                )
            if client_column not in arrays:
                raise data_error(f"there is no array {client_column!r}", choices(client_column, arrays))
            arrays = dict(arrays)
            client_ids = arrays.pop(client_column)
        element_type, columns = columns_of(arrays)
        if client_ids is None:
            return ClientData(("0",), Rows(element_type, columns, offsets_of([len(columns[0])])))
        names, codes = number_values(client_ids)
        ids, rows, sizes = group_by_id(without_twins(names), codes)
        if len(rows) != len(columns[0]):
            raise data_error(f"there are {len(rows)} client ids for {len(columns[0])} rows")
        return ClientData(ids, Rows.of(element_type, columns, rows, sizes))

    @staticmethod
    def from_partition(arrays: Any, partition: Sequence[Any] | Mapping[Any, Any]) -> ClientData:
        """Gives the client `str(i)` the rows `partition[i]` of a struct of arrays, by a list or a dict."""
        element_type, columns = columns_of(arrays)
        ids, rows, sizes = rows_of_partition(partition, len(columns[0]))
        return ClientData(ids, Rows.of(element_type, columns, rows, sizes))

    @staticmethod
    def from_clients_and_fn(client_ids: Iterable[Any], dataset_fn: Callable[[str], Dataset]) -> ClientData:
        """Calls `dataset_fn(client_id)` whenever a client's data is needed, perhaps from several threads."""
        ids = distinct_ids(client_ids)
        return ClientData(ids, OnDemand(ids, dataset_fn))

    @staticmethod
    def from_csv(
        path: PathLike,
        client_column: str | None = None,
        *,
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        names: Sequence[str] | None = None,
        **options: Unpack[TableOptions],
    ) -> ClientData:
        """Reads a CSV file, which may be gzipped, or a folder of them. Needs the extra `data`.

        Args:
            client_column: The column of ids. Without it, all rows of a file are one client's.
            delimiter: What separates cells. Like `decimal` and `encoding`, it is found if not given.
            decimal: The decimal mark, "." or ",".
            encoding: The text encoding, such as "cp1251".
            names: The columns of a file that has no header.

        Keyword Args:
            columns: The columns of a row that is a struct. By default, all but the client's.
            features: Or the columns that make up a vector `x`. With `label`, by default all others.
            label: The column that is `y`. With `features` alone, a row has none.
            dtypes: Dtypes by column. By default, floats and features are float32 and integers int32.
            categorical: A list of columns, or a dict that gives each its vocabulary, or None to fit one.
            missing: "error", "drop" the row, or fill in the "mean", the "median" or a number.
            scaling: "standard" or "minmax", or a dict that gives columns one of those or `(center, scale)`.
            schema: The `schema` of the training data. It takes the place of the options above.
        """
        from fedtypes.simulation.data.tables import csv_files, loading

        checked = Options.of(options)
        wanted = [*checked.names, *([] if client_column is None else [str(client_column)])]
        cells = csv_files.read_csv(path, wanted, column_names("names", names), delimiter, encoding)
        return _from_table(*loading.load(cells, client_column, checked, decimal))

    @staticmethod
    def from_parquet(
        path: PathLike, client_column: str | None = None, **options: Unpack[TableOptions]
    ) -> ClientData:
        """Reads a Parquet file or folder, with the options of `from_csv`. Needs the extra `data`."""
        from fedtypes.simulation.data.tables import loading, typed

        return _from_table(*loading.load(typed.read_parquet(path), client_column, Options.of(options)))

    @staticmethod
    def from_dataframe(
        frame: Any, client_column: str | None = None, **options: Unpack[TableOptions]
    ) -> ClientData:
        """Takes a pandas, Polars or Arrow table, with the options of `from_csv`. Needs the extra `data`."""
        from fedtypes.simulation.data.tables import loading, typed

        return _from_table(*loading.load(typed.read_frame(frame), client_column, Options.of(options)))

    @staticmethod
    def from_npz(
        path: PathLike, client_column: str | None = None, *, fields: Mapping[str, str] | None = None
    ) -> ClientData:
        """Reads the arrays of an NPZ file: all, or those that `fields` gives for each field of a row."""
        return ClientData.from_arrays(read_npz(path, client_column, fields), client_column=client_column)

    @staticmethod
    def from_hdf5(
        path: PathLike, *, group: str = "examples", fields: Mapping[str, str] | None = None
    ) -> ClientData:
        """Reads an HDF5 file's arrays `group/CLIENT/FEATURE`, all or the `fields`. Needs the extra `data`."""
        return from_clients(*read_hdf5(path, group, fields))

    @staticmethod
    def from_leaf(
        path: PathLike,
        *,
        vocabulary: str | None = None,
        encoding: str | None = None,
        label_dtype: str | None = None,
    ) -> ClientData:
        """Reads a JSON file or folder of the LEAF benchmark. Text becomes tokens as in `from_play`.

        For classes that are written as 0.0, 1.0 and 2.0, give `label_dtype="int32"`.
        """
        return from_clients(*read_leaf(path, vocabulary, encoding, label_dtype))

    @staticmethod
    def from_play(
        path: PathLike,
        sequence_length: int = 80,
        *,
        vocabulary: str | None = None,
        encoding: str | None = None,
    ) -> ClientData:
        """Reads a play whose speeches are headed `NAME:`. Each speaker is a client.

        `x` is `sequence_length` tokens of the speaker's lines, and `y` has the token after each. A token is
        a character's code point, or its position in `vocabulary` counted from 1. Padding is 0.
        """
        return from_clients(*read_play(path, sequence_length, vocabulary, encoding))

    @functools.cached_property
    def client_ids(self) -> list[str]:
        """The clients' ids. A sampler's positions index this list."""
        return list(self._ids)

    @property
    def client_sizes(self) -> np.ndarray:
        """How many examples each client has before preprocessing, in the order of `client_ids`."""
        return self._source.sizes()

    @functools.cached_property
    def element_type(self) -> Any:
        """The type of each dataset's elements, after preprocessing."""
        return self._dataset(0).element_type

    @property
    def schema(self) -> TableSchema | None:
        """A table's dtypes, vocabularies and scaling. A split fits them to its training part."""
        return self._source.schema if isinstance(self._source, Rows) else None

    @property
    def _has_fitted_schema(self) -> bool:
        """Whether the schema was computed from these clients' rows, and so tells of them."""
        return isinstance(self._source, Rows) and self._source.raw is not None

    def create_dataset_for_client(self, client_id: str) -> Dataset:
        """One client's dataset."""
        return self._dataset(self._position(as_id(client_id)))

    def datasets(self, client_ids: Iterable[str] | None = None) -> Sequence[Dataset]:
        """The cohort of these clients, or of all. Each dataset is made when its turn comes."""
        if client_ids is None:
            return Cohort(self, range(len(self._ids)))
        return Cohort(self, [self._position(client_id) for client_id in as_ids(client_ids)])

    def create_dataset_from_all_clients(self, seed: int | None = None) -> Dataset:
        """The clients' datasets in turn: in the order of `client_ids`, or in one that `seed` fixes.

        For evaluation in large batches, call it before `preprocess`, and batch the result.
        """
        source, count = self._source, len(self._ids)
        if isinstance(source, Rows) and not self._steps and seed is None:
            return source.view(0, count)
        parts = []
        for i in range(count) if seed is None else generator(seed, "all clients").permutation(count):
            dataset = self._preprocessed(
                source.view(i, i + 1) if isinstance(source, Rows) else source.dataset(i)
            )
            if dataset.element_type is not self.element_type:
                check_assignable(self.element_type, dataset.element_type, f"client {self._ids[i]!r} differs")
            parts.append(dataset._stream.finite())
        return Dataset(self.element_type, streams.concatenate(parts))

    def preprocess(self, preprocess_fn: Step) -> ClientData:
        """The same clients, with `preprocess_fn(dataset)` in place of each dataset."""
        if not callable(preprocess_fn):
            raise FedtypesTypeError(f"`preprocess` needs a function of a dataset, found {preprocess_fn!r}")
        return ClientData(self._ids, self._source, (*self._steps, preprocess_fn))

    def to_arrays(self) -> Any:
        """All examples before preprocessing, client after client, as a struct of read-only arrays."""
        rows = self._rows("`to_arrays`")
        columns = [column[slice(None) if rows.order is None else rows.order] for column in rows.columns]
        for column in columns:
            column.flags.writeable = False
        return unflatten(rows.element_type, columns)

    def train_test_split(
        self, test_fraction: float = 0.2, *, shuffle: bool = True, seed: int = 0
    ) -> tuple[ClientData, ClientData]:
        """Holds out a fraction of each client's examples: random ones, or without `shuffle` the last.

        Both parts have all clients, and each client keeps at least one example for training.
        """
        rows = self._rows("`train_test_split`")
        sizes = rows.sizes()
        is_test, held = held_out_examples(sizes, test_fraction, shuffle, seed)
        return self._split(rows, is_test, (self._ids, sizes - held), (self._ids, held))

    def train_test_client_split(self, num_test_clients: int, seed: int = 0) -> tuple[ClientData, ClientData]:
        """Holds out whole clients, chosen at random."""
        count = len(self._ids)
        if check_integer("num_test_clients", num_test_clients, 1) >= count:
            raise data_error(f"holding out {num_test_clients} of {count} clients leaves none for training")
        is_test = generator(seed, "client split").permutation(count) < num_test_clients
        source = self._source
        if isinstance(source, OnDemand):
            return self._on_demand(np.flatnonzero(~is_test)), self._on_demand(np.flatnonzero(is_test))
        train, test = (tuple(itertools.compress(self._ids, mask)) for mask in (~is_test, is_test))
        sizes = source.sizes()
        return self._split(
            source, np.repeat(is_test, sizes), (train, sizes[~is_test]), (test, sizes[is_test])
        )

    def limit(self, max_examples: int, *, seed: int = 0) -> ClientData:
        """The same clients with at most `max_examples` random examples in all, for a trial run.

        Each client keeps one example, and of the others a share in proportion to its size.
        """
        rows = self._rows("`limit`")
        if check_integer("max_examples", max_examples, 1) >= rows.sizes().sum():
            return self
        return ClientData(
            self._ids, rows.regrouped(*sampled_examples(rows.sizes(), max_examples, seed)), self._steps
        )

    def __repr__(self) -> str:
        return f"ClientData({len(self._ids)} clients, {self.element_type}*)"

    def _split(
        self, rows: Rows, is_test: np.ndarray, *parts: tuple[tuple[str, ...], np.ndarray]
    ) -> tuple[ClientData, ClientData]:
        (train_ids, train_sizes), (test_ids, test_sizes) = parts
        train, test = rows.split(is_test, train_sizes, test_sizes)
        return ClientData(train_ids, train, self._steps), ClientData(test_ids, test, self._steps)

    def _partitioned(self, partition: Sequence[Any] | Mapping[Any, Any]) -> ClientData:
        """New clients for the rows of `to_arrays()`. Unlike `from_partition`, it keeps a table's schema."""
        rows = self._rows("a partition")
        rows = attrs.evolve(rows, columns=columns_of(self.to_arrays())[1], order=None)
        ids, examples, sizes = rows_of_partition(partition, int(rows.sizes().sum()))
        return ClientData(ids, rows.regrouped(examples, sizes))

    def _on_demand(self, positions: Iterable[int]) -> ClientData:
        """Some of the clients whose data a function makes."""
        assert isinstance(self._source, OnDemand)
        ids = tuple(self._ids[i] for i in positions)
        return ClientData(ids, OnDemand(ids, self._source.make), self._steps)

    def _rows(self, user: str) -> Rows:
        if isinstance(self._source, OnDemand):
            raise FedtypesTypeError(f"{user} needs data that is held in arrays, and a function makes this")
        return self._source

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {client_id: position for position, client_id in enumerate(self._ids)}

    def _position(self, client_id: str) -> int:
        position = self._positions.get(client_id)
        if position is None:  # The id may be spelt as in a file, whose blanks the reader has left out.
            position = self._positions.get(trimmed(client_id))
        if position is None:
            raise data_error(f"there is no client {client_id!r}", choices(client_id, self._ids[:1000]))
        return position

    def _dataset(self, position: int) -> Dataset:
        return self._preprocessed(self._source.dataset(position))

    def _grows_in_preprocessing(self, position: int) -> bool:
        return bool(self._steps) and len(self._dataset(position)) > len(self._source.dataset(position))

    def _preprocessed(self, dataset: Dataset) -> Dataset:
        for step in self._steps:
            dataset = check_dataset(step(dataset), "the function given to `preprocess`")
        return dataset


def _from_table(ids: tuple[str, ...], sizes: np.ndarray, table: RawTable) -> ClientData:
    return ClientData(ids, Rows.of_table(table, sizes))


def from_clients(arrays: Any, names: list[str], counts: list[int]) -> ClientData:
    """The clients `names`, which have `counts` of the rows of `arrays` each, in turn."""
    ids, rows, sizes = group_by_id(without_twins(names), np.repeat(np.arange(len(names)), counts))
    return ClientData(ids, Rows.of(*columns_of(arrays), rows, sizes))
