"""`TableSchema`: all that is needed to turn a table's rows into the same arrays again."""

from __future__ import annotations

import json

import attrs
import numpy as np
from numpy.typing import DTypeLike

from fedtypes.core.errors import Code, FedtypesValueError

_FORMAT, _VERSION = "fedtypes table schema", 1


def _dtype_name(dtype: DTypeLike) -> str:
    return np.dtype(dtype).name


def _as_tuple(items: list[str] | tuple[str, ...] | None) -> tuple[str, ...] | None:
    return None if items is None else tuple(map(str, items))


@attrs.frozen
class Column:
    """How one column's values become numbers.

    Attributes:
        vocabulary: Its categories, if it is categorical.
        fill: What stands for a missing value, before scaling. Without it, a missing value is an error.
        center: A number `v` becomes `(v - center) / scale`.
    """

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    dtype: str = attrs.field(converter=_dtype_name)
    vocabulary: tuple[str, ...] | None = attrs.field(default=None, converter=_as_tuple)
    fill: float | None = attrs.field(default=None, converter=attrs.converters.optional(float))
    center: float = attrs.field(default=0.0, converter=float)
    scale: float = attrs.field(default=1.0, converter=float, validator=attrs.validators.gt(0))


@attrs.frozen
class TableSchema:
    """A table's columns with their dtypes, vocabularies, fill values and scaling.

    Attributes:
        features: The columns that make up `x`, or None if a row is a struct of its columns.
        label: The column that is `y`.
        drop_missing: Whether rows that lack a value are left out.
    """

    columns: tuple[Column, ...]
    features: tuple[str, ...] | None = attrs.field(converter=_as_tuple)
    label: str | None
    drop_missing: bool

    @property
    def num_classes(self) -> int | None:
        """The size of the label's vocabulary, if it has one."""
        vocabulary = None if self.label is None else self[self.label].vocabulary
        return None if vocabulary is None else len(vocabulary)

    def __getitem__(self, name: str) -> Column:
        return {column.name: column for column in self.columns}[name]

    def to_json(self) -> str:
        """The schema as text, which `from_json` reads."""
        return json.dumps({"format": _FORMAT, "version": _VERSION, **attrs.asdict(self)}, indent=2) + "\n"

    @staticmethod
    def from_json(text: str) -> TableSchema:
        """The schema that `to_json` wrote."""
        try:
            fields = dict(json.loads(text.removeprefix("\ufeff")))
            if (found := (fields.pop("format"), fields.pop("version"))) != (_FORMAT, _VERSION):
                raise ValueError(f"expected version {_VERSION} of {_FORMAT!r}, found {found}")
            schema = TableSchema(tuple(Column(**column) for column in fields.pop("columns")), **fields)
            if unknown := {*(schema.features or ()), schema.label} - {
                None,
                *(c.name for c in schema.columns),
            }:
                raise ValueError(f"it does not describe the column {unknown.pop()!r}")
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise FedtypesValueError(f"cannot read this table schema: {problem}", Code.FORMAT) from error
        return schema
