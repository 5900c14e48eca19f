"""What a user may ask of a table."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import attrs
import numpy as np
from numpy.typing import DTypeLike

from fedtypes.core.checks import check_number, choices
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.schema import TableSchema

Scaling = str | tuple[float, float]
_POLICIES = ("error", "drop", "mean", "median")
_SCALINGS = ("standard", "minmax")


class TableOptions(TypedDict, total=False):
    """The keyword arguments of every table reader. `ClientData.from_csv` describes them."""

    columns: Sequence[str] | None
    features: Sequence[str] | None
    label: str | None
    dtypes: Mapping[str, DTypeLike] | None
    categorical: Sequence[str] | Mapping[str, Sequence[Any] | None] | None
    missing: str | float
    scaling: str | Mapping[str, Scaling] | None
    schema: TableSchema | None


@attrs.frozen
class Options:
    """`TableOptions`, checked and in one form. A vocabulary of None is to be fitted.

    Attributes:
        verbatim: The plain names of the columns declared `str`, in which no word stands for a missing value.
    """

    columns: tuple[str, ...] | None
    features: tuple[str, ...] | None
    label: str | None
    dtypes: dict[str, np.dtype[Any]]
    categorical: dict[str, tuple[str, ...] | None]
    missing: str | float
    scaling: dict[str, Scaling]
    default_scaling: str | None
    schema: TableSchema | None
    verbatim: frozenset[str]

    @staticmethod
    def of(given: TableOptions) -> Options:
        for name in given.keys() - TableOptions.__annotations__.keys():
            raise FedtypesTypeError(
                f"there is no option `{name}`", hint=choices(name, TableOptions.__annotations__)
            )
        declared = _dtypes(given)  # A schema has no word on the client's column.
        if (schema := given.get("schema")) is not None:
            given = _following(schema, given)
        dtypes = _dtypes(given)
        label, categorical, scaling = given.get("label"), given.get("categorical"), given.get("scaling")
        if label is not None and not isinstance(label, str):
            raise FedtypesTypeError(f"`label` must be the name of one column, found {label!r}")
        if not isinstance(categorical, Mapping):
            categorical = dict.fromkeys(column_names("categorical", categorical, least=0) or ())
        default_scaling = _choice("scaling", scaling, _SCALINGS) if isinstance(scaling, str) else None
        options = Options(
            columns=column_names("columns", given.get("columns")),
            features=column_names("features", given.get("features")),
            label=label,
            dtypes=dtypes,
            categorical={name: _vocabulary(name, items) for name, items in categorical.items()},
            missing=_policy(given.get("missing", "error")),
            scaling={}
            if default_scaling
            else {n: _scaling(how) for n, how in _by_name("scaling", scaling).items()},
            default_scaling=default_scaling,
            schema=schema,
            verbatim=frozenset(plain(name) for name, x in (declared | dtypes).items() if x.kind == "U"),
        )
        if options.columns is not None and options.wants_x:
            raise FedtypesValueError("give either `columns`, or `features` and `label`")
        if label in (options.features or ()):
            raise FedtypesValueError(f"the label {label!r} is also among the `features`")
        return options

    @property
    def wants_x(self) -> bool:
        """Whether a row is `x` and `y`, and not a struct of its columns."""
        return self.features is not None or self.label is not None

    def is_text(self, name: str) -> bool:
        """Whether a column is declared to hold text, which may be numbered as categories."""
        return name in self.categorical or (name in self.dtypes and self.dtypes[name].kind == "U")

    def is_whole(self, name: str) -> bool:
        """Whether a column is declared to hold integers."""
        return name in self.dtypes and self.dtypes[name].kind in "iu"

    def is_feature(self, name: str) -> bool:
        """Whether a column in use is part of `x`."""
        return self.wants_x and name != self.label

    @property
    def names(self) -> list[str]:
        """All columns that the options name."""
        chosen = [*(self.columns or self.features or ()), *([] if self.label is None else [self.label])]
        return list(dict.fromkeys([*chosen, *self.dtypes, *self.categorical, *self.scaling]))


def _following(schema: TableSchema, given: TableOptions) -> TableOptions:
    """The options that read the columns of `schema`, which settles all else."""
    if not isinstance(schema, TableSchema):
        raise FedtypesTypeError(f"`schema` must be a TableSchema, found {type(schema).__name__}")
    asked = (
        column_names("features", given.get("features")) or schema.features,
        given.get("label") or schema.label,
    )
    if asked != (schema.features, schema.label):
        raise FedtypesValueError(
            f"the schema has other features or another label: {schema.features}, {schema.label!r}"
        )
    return TableOptions(
        columns=None if schema.features else [column.name for column in schema.columns],
        features=schema.features,
        label=schema.label,
        dtypes={column.name: column.dtype for column in schema.columns},
        categorical={c.name: c.vocabulary for c in schema.columns if c.vocabulary is not None},
        missing="drop" if schema.drop_missing else given.get("missing", "error"),
    )


def column_names(option: str, names: Any, least: int = 1) -> tuple[str, ...] | None:
    """The value of an option that lists columns."""
    if names is None:
        return None
    listed = (names,) if isinstance(names, str) or not np.iterable(names) else tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise FedtypesTypeError(f"`{option}` must be a list of column names, found {names!r}")
    if len(listed) < least or len(set(listed)) < len(listed):
        raise FedtypesValueError(f"`{option}` must name some columns, and each once: found {names!r}")
    return tuple(map(str, listed))


def _by_name(option: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise FedtypesTypeError(f"`{option}` must be a dict by column name, found {value!r}")
    return value or {}


def _choice(option: str, value: str, known: Sequence[str]) -> str:
    if value not in known:
        raise FedtypesValueError(f"`{option}` cannot be {value!r}", hint=choices(value, known))
    return value


def _dtypes(given: TableOptions) -> dict[str, np.dtype[Any]]:
    return {name: _dtype(name, dtype) for name, dtype in _by_name("dtypes", given.get("dtypes")).items()}


def _dtype(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
        if dtype.kind in "biufU":
            return np.dtype(str) if dtype.kind == "U" else dtype
    except TypeError:
        pass
    raise FedtypesTypeError(f"the dtype of {name!r} must be a kind of number, bool or str, found {value!r}")


def _vocabulary(name: str, items: Any) -> tuple[str, ...] | None:
    if items is None:
        return None
    if isinstance(items, str | set | frozenset) or not np.iterable(items):
        raise FedtypesTypeError(f"the vocabulary of {name!r} must be a list, found {items!r}")
    vocabulary = tuple(str(item).lower() if isinstance(item, bool) else str(item) for item in items)
    if not vocabulary or len(set(vocabulary)) < len(vocabulary):
        raise FedtypesValueError(f"the vocabulary of {name!r} is empty, or has a category twice")
    return vocabulary


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _policy(missing: Any) -> str | float:
    if isinstance(missing, str):
        return _choice("missing", missing, _POLICIES)
    if not _is_finite(missing):
        raise FedtypesValueError(
            f"`missing` must be a finite number or one of {_POLICIES}, found {missing!r}"
        )
    return float(missing)


def _scaling(how: Any) -> Scaling:
    if isinstance(how, str):
        return _choice("scaling", how, _SCALINGS)
    if not isinstance(how, Sequence) or len(how) != 2 or not _is_finite(how[0]):
        raise FedtypesTypeError(f"a column's scaling is (center, scale) or one of {_SCALINGS}, found {how!r}")
    return float(how[0]), check_number("scale", how[1], "(0, inf)")
