"""Converts a call's arguments to the leaves that a graph takes, and its leaves back to results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, from_client
from fedtypes.core.graph.evaluator import PerClient
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.language.device_array import DeviceArray
from fedtypes.core.language.sequence_value import to_stream
from fedtypes.core.language.tensors import (
    parts_of,
    to_tensor,
    wrong_value,
)
from fedtypes.core.shared import find_shared
from fedtypes.core.tensor.masks import check_unmasked
from fedtypes.core.types import CLIENTS, FederatedType, SequenceType, StructType, TensorType, Type
from fedtypes.core.types.leaves import count_leaves, map_type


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


def bind_argument(value: Any, expected: Type | None, on_device: bool = False) -> tuple[list[Any], int | None]:
    """The leaves of a call's argument, and the number of clients if it has a value at CLIENTS.

    With `on_device`, a `DeviceArray` of the declared type gives its buffer, and is not copied to the host.
    """
    cohorts: list[Cohort] = []
    leaves = [] if expected is None else to_leaves(value, expected, "", cohorts, on_device)
    if len({len(cohort.items) for cohort in cohorts}) > 1:
        sizes = ", ".join(f"{cohort.path} has {len(cohort.items)}" for cohort in cohorts)
        raise FedtypesValueError(f"the arguments disagree on the number of clients: {sizes}", Code.COHORT)
    return leaves, len(cohorts[0].items) if cohorts else None


def fetch_all(leaves: Sequence[Any]) -> list[Any]:
    """The same leaves, with every client's value fetched and converted."""
    cohorts = dict.fromkeys(leaf.cohort for leaf in leaves if isinstance(leaf, CohortLeaf))
    fetched = {cohort: list(map(cohort.fetch, range(len(cohort.items)))) for cohort in cohorts}
    return [
        PerClient([client[leaf.index] for client in fetched[leaf.cohort]])
        if isinstance(leaf, CohortLeaf)
        else leaf
        for leaf in leaves
    ]


def to_leaves(
    value: Any, expected: Type, path: str = "", cohorts: list[Cohort] | None = None, on_device: bool = False
) -> list[Any]:
    """Arrays and streams of the declared types."""
    if isinstance(expected, TensorType):
        if (
            on_device
            and type(value) is DeviceArray
            and (value.dtype, value.shape) == (expected.dtype, expected.shape)
        ):
            return [value._values]
        return [to_tensor(value, expected, path)]
    if isinstance(expected, SequenceType):
        return [to_stream(value, expected, path)]
    if isinstance(expected, StructType):
        return [
            leaf for part in parts_of(value, expected, path) for leaf in to_leaves(*part, cohorts, on_device)
        ]
    assert isinstance(expected, FederatedType) and cohorts is not None
    if expected.all_equal:
        try:
            return to_leaves(value, expected.member, path, None, on_device)
        except FedtypesTypeError as error:
            if expected.placement is CLIENTS and isinstance(value, list | tuple) and error.hint is None:
                each = attrs.evolve(expected, all_equal=False)
                meaning = f"{expected} is one value that is the same at all clients"
                error.hint = f"{meaning}: for one of each, declare {each}"
            raise
    if getattr(value, "ndim", 0):
        check_unmasked(value, path)
        value = np.asarray(value)  # A pandas series would look its items up by label.
    elif isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise wrong_value(path, expected, describe(value), "give a list with one value for each client")
    cohorts.append(Cohort(value, expected.member, path))
    return [CohortLeaf(cohorts[-1], index) for index in range(count_leaves(expected))]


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
    """A leaf that no write to any argument, constant or other result can change."""
    if isinstance(leaf, PerClient):
        return PerClient(list(map(owned, leaf.values)))
    shared = find_shared(leaf)
    return copied(leaf) if shared is None else shared


def copied(leaf: Any) -> Any:
    """A leaf that may be written to."""
    return np.array(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf
