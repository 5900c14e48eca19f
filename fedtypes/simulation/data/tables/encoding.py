"""Fits a schema to a table's values, and turns the values into arrays by a schema."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, warn
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.dtypes import narrowed
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.options import Options
from fedtypes.simulation.data.tables.schema import Column, TableSchema
from fedtypes.simulation.data.tables.values import Places, Values

_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)


@attrs.frozen(eq=False)
class RawTable:
    """The columns in use, and the options by which to encode them."""

    values: dict[str, Values]
    places: Places
    options: Options

    def take(self, rows: np.ndarray) -> RawTable:
        values = {name: column.take(rows) for name, column in self.values.items()}
        return RawTable(values, self.places.take(rows), self.options)

    def with_dtypes_of(self, schema: TableSchema) -> RawTable:
        """The same table, any part of which is fitted to the dtypes of `schema`."""
        dtypes = {column.name: np.dtype(column.dtype) for column in schema.columns}
        return attrs.evolve(self, options=attrs.evolve(self.options, dtypes=dtypes))

    @property
    def needs_fitting(self) -> bool:
        """Whether the schema depends on which rows are the training data."""
        options = self.options
        return options.schema is None and (
            None in options.categorical.values()
            or options.missing in ("mean", "median")
            or any(isinstance(how, str) for how in (options.default_scaling, *options.scaling.values()))
        )

    def fit(self) -> TableSchema:
        """The schema for these rows as training data."""
        options = self.options
        if options.schema is not None:
            return options.schema
        features = tuple(name for name in self.values if name != options.label) if options.wants_x else None
        columns = tuple(map(self._fit_column, self.values))
        return TableSchema(columns, features, options.label, options.missing == "drop")

    def encode(self, schema: TableSchema) -> dict[str, np.ndarray]:
        """The arrays whose rows are the examples."""
        columns = {column.name: column for column in schema.columns}
        arrays = {name: self._encode_column(column, name == schema.label) for name, column in columns.items()}
        if schema.features is None:
            return arrays
        x = _side_by_side([(columns[name], arrays[name]) for name in schema.features])
        return {"x": x} if schema.label is None else {"x": x, "y": arrays[schema.label]}

    def _fit_column(self, name: str) -> Column:
        options, values = self.options, self.values[name]
        fills = options.missing not in ("error", "drop") and name != options.label
        dtype = options.dtypes[name] if name in options.dtypes else self._default_dtype(name, fills)
        if name in options.categorical and dtype.kind == "U":
            dtype = _INT  # It is read as text, like any category, and then numbered.
        if name in options.scaling and (dtype.kind != "f" or values.texts is not None):
            raise data_error(f"the column {name!r} cannot be scaled, because it does not hold floats")
        if values.texts is not None:
            return Column(name, dtype, self._fit_vocabulary(name, values.texts), 0.0 if fills else None)
        fill = self._fit_fill(name) if fills else None
        if dtype.kind != "f":
            return Column(name, dtype, fill=None if fill is None else round(fill))
        return Column(name, dtype, None, fill, *self._fit_scaling(name))

    def _default_dtype(self, name: str, fills: bool) -> np.dtype[Any]:
        options, values = self.options, self.values[name]
        if values.texts is not None:
            return np.dtype(str)
        is_changed = name in options.scaling or (fills and values.missing.any())
        if values.data.dtype.kind == "f" or is_changed or options.is_feature(name):
            return _FLOAT
        return narrowed(values.data).dtype

    def _fit_vocabulary(self, name: str, texts: list[str]) -> tuple[str, ...] | None:
        if name not in self.options.categorical:
            return None
        if supplied := self.options.categorical[name]:
            return supplied
        vocabulary = _sorted([texts[i] for i in np.unique(self._present(name))])
        if pair := _lookalikes(vocabulary):
            warn(
                f"{self.places.source}, column {name!r}: {pair[0]!r} and {pair[1]!r} "
                "count as two categories; spell them alike, or supply the vocabulary",
                Code.DOUBTFUL_DATA,
            )
        return vocabulary

    def _fit_fill(self, name: str) -> float:
        policy = self.options.missing
        if not isinstance(policy, str):
            return policy
        return float((np.mean if policy == "mean" else np.median)(self._sample(name)))

    def _fit_scaling(self, name: str) -> tuple[float, float]:
        options = self.options
        how = options.scaling.get(name, None if name == options.label else options.default_scaling)
        if not isinstance(how, str):
            return how or (0.0, 1.0)
        sample = self._sample(name)
        if sample.min() == sample.max():
            return sample[0], 1.0
        return (sample.mean(), sample.std()) if how == "standard" else (sample.min(), np.ptp(sample))

    def _sample(self, name: str) -> np.ndarray:
        return self._present(name).astype(np.float64, copy=False)

    def _present(self, name: str) -> np.ndarray:
        present = self.values[name].present()
        if not present.size:
            raise data_error(
                f"{self.places.source}, column {name!r}: the training rows have no values to fit"
            )
        return present

    def _encode_column(self, column: Column, is_label: bool) -> np.ndarray:
        values = self.values[column.name]
        if column.fill is None and values.missing.any():
            hint = 'give `missing="drop"`' + ("" if is_label else ', `"mean"`, `"median"` or a number')
            if is_label and column.vocabulary is not None:
                hint += (
                    f"; if a word such as NA is a class, list all: `categorical={{{column.name!r}: [...]}}`"
                )
            raise self.places.error(
                self.places.first(values.missing), column.name, "the value is missing", hint
            )
        if values.texts is None:
            data = values.data
            if column.fill is not None and values.missing.any():
                data = np.where(
                    values.missing, int(column.fill) if column.fill % 1 == 0 else column.fill, data
                )
            if (column.center, column.scale) != (0, 1):
                data = (data - column.center) / column.scale
            return self._cast(column, data)
        if column.vocabulary is None:
            return np.asarray(np.array(values.texts, str)[values.data])
        return self._cast(column, self._number_categories(column.name, column.vocabulary, is_label))

    def _number_categories(self, name: str, vocabulary: tuple[str, ...], is_label: bool) -> np.ndarray:
        """Positions in the vocabulary. Its length stands for a category that is missing or unknown."""
        values, other = self.values[name], len(vocabulary)
        texts = values.texts or []
        positions = {text: position for position, text in enumerate(vocabulary)}
        numbers = np.array([positions.get(text, other) for text in texts], np.int64)[values.data]
        if (unknown := (numbers == other) & ~values.missing).any():
            row = self.places.first(unknown)
            problem = f"{texts[values.data[row]]!r} is not in the vocabulary"
            if is_label:
                raise self.places.error(
                    row, name, problem, f"list all labels: `categorical={{{name!r}: [...]}}`"
                )
            warn(
                f"{self.places.describe(row, name)}: {problem}; {unknown.sum()} such values count as unknown",
                Code.DOUBTFUL_DATA,
            )
        return np.asarray(numbers)

    def _cast(self, column: Column, data: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            array = data.astype(column.dtype)
        faulty = ~np.isfinite(array) if array.dtype.kind == "f" else array != data
        if faulty.any():
            row = self.places.first(faulty)
            problem = f"{data[row]} is not a finite {column.dtype}"
            raise self.places.error(
                row, column.name, problem, "correct it, or choose another type in `dtypes`"
            )
        return array


def _lookalikes(categories: tuple[str, ...]) -> tuple[str, str] | None:
    """Two categories that may be one, typed in two ways."""
    seen: dict[str, str] = {}
    for text in categories:
        if (first := seen.setdefault(plain(text).removesuffix(".0").rstrip("."), text)) != text:
            return first, text
    return None


def _sorted(categories: list[str]) -> tuple[str, ...]:
    """In alphabetical order, or if all are whole numbers in theirs."""
    if all(text.removeprefix("-").isdecimal() for text in categories):
        return tuple(sorted(categories, key=lambda text: (int(text), text)))
    return tuple(sorted(categories))


def _side_by_side(features: list[tuple[Column, np.ndarray]]) -> np.ndarray:
    """A row of numbers for each example. A categorical feature is one-hot."""
    blocks = [
        array.reshape(len(array), -1)
        if column.vocabulary is None
        else array[:, None] == np.arange(len(column.vocabulary))
        for column, array in features
    ]
    dtypes = [array.dtype for column, array in features if column.vocabulary is None] or [_FLOAT]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    return np.concatenate(blocks, axis=1, dtype=np.result_type(*(floats or dtypes)), casting="unsafe")
