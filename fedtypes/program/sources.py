"""Where a federated program gets each round's cohort."""

import abc
import json
from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np

from fedtypes.core.checks import check_integer
from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.types import FederatedType, type_at_clients


class FederatedDataSourceIterator(abc.ABC):
    """Selects cohort after cohort. In a program's state, it is saved and resumed with the rest."""

    @property
    @abc.abstractmethod
    def federated_type(self) -> FederatedType:
        """The type of what `select` gives."""

    @abc.abstractmethod
    def select(self, k: int) -> Sequence[Any]:
        """The next cohort, of `k` different clients."""

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """How far the iterator has come. It holds none of the data."""

    @abc.abstractmethod
    def from_bytes(self, buffer: bytes) -> Self:
        """A new iterator over the same data, which goes on from where `to_bytes` was called."""


class FederatedDataSource(abc.ABC):
    """A population of clients."""

    @property
    @abc.abstractmethod
    def federated_type(self) -> FederatedType:
        """The type of a cohort."""

    @abc.abstractmethod
    def iterator(self) -> FederatedDataSourceIterator:
        """A new iterator, at the start."""


@attrs.define(eq=False)
class _UniformIterator(FederatedDataSourceIterator):
    _is_leaf = True  # It is no struct, although it is an attrs class.

    clients: Sequence[Any] = attrs.field(repr=False)
    type: FederatedType
    seed: int
    selections: int = 0

    @property
    def federated_type(self) -> FederatedType:
        return self.type

    def select(self, k: int) -> list[Any]:
        if check_integer("k", k, least=0) > len(self.clients):
            raise FedtypesValueError(f"cannot select {k} of {len(self.clients)} clients", Code.COHORT)
        chosen = np.random.default_rng([self.seed, self.selections]).choice(
            len(self.clients), k, replace=False
        )
        self.selections += 1
        return [self.clients[position] for position in chosen.tolist()]

    def to_bytes(self) -> bytes:
        return json.dumps({"version": 1, "seed": self.seed, "selections": self.selections}).encode()

    def from_bytes(self, buffer: bytes) -> Self:
        try:
            saved = json.loads(buffer)
            return attrs.evolve(self, seed=saved["seed"], selections=saved["selections"])
        except (ValueError, TypeError, KeyError):
            raise FedtypesValueError("these bytes did not come from `to_bytes`", Code.FORMAT) from None


class _UniformSource(FederatedDataSource):
    def __init__(self, clients: Sequence[Any], kind: type, seed: int) -> None:
        if isinstance(clients, str) or not isinstance(clients, Sequence):
            raise FedtypesTypeError(f"expected a sequence of clients, found {describe(clients)}")
        if not clients:
            raise FedtypesValueError("a data source needs at least one client", Code.COHORT)
        first = clients[0]
        if not isinstance(first, kind):
            raise FedtypesTypeError(f"expected a {kind.__name__} for each client, found {describe(first)}")
        member = first.type_signature if isinstance(first, Dataset) else str
        self._start = _UniformIterator(clients, type_at_clients(member), check_integer("seed", seed, least=0))

    @property
    def federated_type(self) -> FederatedType:
        return self._start.federated_type

    def iterator(self) -> FederatedDataSourceIterator:
        return attrs.evolve(self._start)


class DatasetDataSource(_UniformSource):
    """Selects uniformly among datasets. Of a lazy sequence, only the selected ones are fetched."""

    def __init__(self, datasets: Sequence[Dataset], *, seed: int = 0) -> None:
        super().__init__(datasets, Dataset, seed)


class ClientIdDataSource(_UniformSource):
    """Selects uniformly among the ids of clients."""

    def __init__(self, client_ids: Sequence[str], *, seed: int = 0) -> None:
        super().__init__(client_ids, str, seed)
