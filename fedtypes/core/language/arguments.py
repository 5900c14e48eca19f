"""Converts a call's arguments to the leaves that a graph takes, and its leaves back to results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import child_path, describe, fields_of, join_paths, match_fields
from fedtypes.core.data import pipeline, streams
from fedtypes.core.data.dataset import Dataset
from fedtypes.core.data.primitives import batched, reordered
from fedtypes.core.errors import Code, FedtypesValueError, from_client
from fedtypes.core.federated.primitives import PerClient
from fedtypes.core.language.tensors import can_cast, cast_array, column_order, to_tensor, wrong_value
from fedtypes.core.memo import memoize_by_identity
from fedtypes.core.types import FederatedType, SequenceType, StructType, TensorType, Type
from fedtypes.core.types.leaves import count_leaves, leaf_paths, map_type, tensor_types
from fedtypes.core.types.relations import cast_hint, field_hint, shape_fits


@attrs.frozen(eq=False)
class Cohort:
    """A client-placed argument. Its items are fetched and converted when their turn comes."""

    items: Sequence[Any]
    member: Type
    path: str

    def fetch(self, position: int) -> list[Any]:
        try:
            return to_leaves(self.items[position], self.member, self.path)
        except Exception as error:
            raise from_client(error, position)  # noqa: B904 (it chains the cause itself)


@attrs.frozen(eq=False)
class CohortLeaf:
    """One leaf of each client's value in a cohort."""

    cohort: Cohort
    index: int


def bind_argument(value: Any, expected: Type | None) -> tuple[list[Any], int | None]:
    """The leaves of a call's argument, and the number of clients if it tells."""
    cohorts: list[Cohort] = []
    leaves = [] if expected is None else to_leaves(value, expected, "", cohorts)
    if len({len(cohort.items) for cohort in cohorts}) > 1:
        sizes = ", ".join(f"{cohort.path} has {len(cohort.items)}" for cohort in cohorts)
        raise FedtypesValueError(f"the arguments disagree on the number of clients: {sizes}", Code.COHORT)
    return leaves, len(cohorts[0].items) if cohorts else None


def fetch_all(leaves: Sequence[Any]) -> list[Any]:
    """The same leaves, with every client's value at hand."""
    cohorts = dict.fromkeys(leaf.cohort for leaf in leaves if isinstance(leaf, CohortLeaf))
    fetched = {cohort: list(map(cohort.fetch, range(len(cohort.items)))) for cohort in cohorts}
    return [
        PerClient([client[leaf.index] for client in fetched[leaf.cohort]])
        if isinstance(leaf, CohortLeaf)
        else leaf
        for leaf in leaves
    ]


def to_leaves(value: Any, expected: Type, path: str = "", cohorts: list[Cohort] | None = None) -> list[Any]:
    """Arrays and streams of the declared types."""
    if isinstance(expected, TensorType):
        return [to_tensor(value, expected, path)]
    if isinstance(expected, StructType):
        fields = match_fields(value, expected._names)
        if fields is None:
            names = [name for name, _ in fields_of(value) or ()]
            hint = field_hint(expected._names, names) if names else None
            raise wrong_value(path, expected, describe(value), hint)
        leaves = []
        for index, (field, name, type_) in enumerate(zip(fields, expected._names, expected._types)):
            leaves += to_leaves(field, type_, child_path(path, name, index), cohorts)
        return leaves
    if isinstance(expected, SequenceType):
        return [to_stream(value, expected, path)]
    assert isinstance(expected, FederatedType) and cohorts is not None
    if expected.all_equal:
        return to_leaves(value, expected.member, path)
    if getattr(value, "ndim", 0):
        value = np.asarray(value)  # A pandas series would look its items up by label.
    elif isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise wrong_value(path, expected, describe(value), "give a list with one value for each client")
    cohorts.append(Cohort(value, expected.member, path))
    return [CohortLeaf(cohorts[-1], index) for index in range(count_leaves(expected))]


def to_stream(value: Any, expected: SequenceType, path: str) -> streams.Stream:
    """A dataset, or any iterable of elements, as a stream of the declared type."""
    if isinstance(value, Dataset):
        if is_ready(value._element_type, expected.element):
            return value._stream
        return pipeline.transformed(value._stream, _conversion(value._element_type, expected.element, path))
    element = expected.element
    if (
        isinstance(value, np.ndarray)
        and value.ndim
        and value.dtype != object
        and isinstance(element, TensorType)
    ):
        rows = to_tensor(value, batched(element, None), path)
        return streams.Table([rows], range(len(rows)))
    is_ordered = isinstance(value, Iterable) and not isinstance(value, Mapping | Set | str | bytes)
    if not is_ordered or getattr(value, "ndim", None) == 0:
        raise wrong_value(path, expected, describe(value), "give an `ft.Dataset` or a list of elements")
    return streams.Listed([to_leaves(item, element, f"{path}[{i}]") for i, item in enumerate(value)])


@memoize_by_identity
def is_ready(found: Type, expected: Type) -> bool:
    """Whether a dataset with elements of type `found` needs no conversion."""
    return expected.is_assignable_from(found)


@memoize_by_identity
def _columns(found: Type, expected: Type) -> list[tuple[int, TensorType, TensorType, str]] | None:
    """For each expected column: which of those found serves, the type of that, its own type and its path."""
    order, given = column_order(expected, found), tensor_types(found)
    if order is None:
        return None
    return [(i, given[i], t, path) for i, t, path in zip(order, tensor_types(expected), leaf_paths(expected))]


def _conversion(found: Any, expected: Any, path: str) -> Callable[[streams.Finite], streams.Finite]:
    columns = _columns(found, expected)
    if columns is None:
        are_structs = isinstance(expected, StructType) and isinstance(found, StructType)
        hint = field_hint(expected._names, found._names) if are_structs else None
        raise wrong_value(path, SequenceType(expected), SequenceType(found), hint)
    paths = [join_paths(path, own) for *_, own in columns]
    for (_, given, wanted, _), where in zip(columns, paths):
        if not can_cast(given.dtype, wanted.dtype):
            raise wrong_value(where, wanted, given, cast_hint(given.dtype, wanted.dtype))
        if not _may_fit(wanted.shape, given.shape):
            is_unbatched = _may_fit(wanted.shape, batched(given, None).shape)
            raise wrong_value(
                where, wanted, given, "batch it with `dataset.batch(n)`" if is_unbatched else None
            )

    def convert(known: streams.Finite) -> streams.Finite:
        known, types = reordered(known, [column[0] for column in columns]), [column[2] for column in columns]
        if isinstance(known, streams.Table) and all(shape_fits(b.shape, a.shape) for _, a, b, _ in columns):
            return known.converted(
                lambda arrays: list(map(cast_array, arrays, [t.dtype for t in types], paths))
            )
        return streams.Listed([list(map(to_tensor, element, types, paths)) for element in known])

    return convert


def _may_fit(a: Sequence[int | None] | None, b: Sequence[int | None] | None) -> bool:
    return (
        a is None
        or b is None
        or (len(a) == len(b) and all(None in pair or pair[0] == pair[1] for pair in zip(a, b)))
    )


def from_leaves(type_: Type, leaves: Iterable[Any], cohort_size: Callable[[], int] | None = None) -> Any:
    """A result as its caller gets it: scalars as NumPy's, and a value at CLIENTS as a list."""
    remaining = iter(leaves)

    def leaf(part: Type) -> Any:
        if isinstance(part, SequenceType):
            return Dataset(part.element, next(remaining))
        if not isinstance(part, FederatedType):
            array = next(remaining)
            return array if array.ndim else array[()]
        own = [next(remaining) for _ in range(count_leaves(part))]
        if part.all_equal:
            return from_leaves(part.member, own)
        assert cohort_size is not None
        return [
            from_leaves(part.member, [x.values[i] if isinstance(x, PerClient) else owned(x) for x in own])
            for i in range(cohort_size())
        ]

    return map_type(leaf, type_)


def owned(leaf: Any) -> Any:
    """A leaf that shares no memory with any argument, constant or other result."""
    if isinstance(leaf, PerClient):
        return PerClient(list(map(owned, leaf.values)))
    return np.array(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf
