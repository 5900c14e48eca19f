"""Each round's cohort, and what its clients train on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from fedtypes.core.checks import check_integer
from fedtypes.core.containers import describe
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.dataset import Dataset
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.common import generator
from fedtypes.simulation.data.samplers import UniformSampler


class Sampler(Protocol):
    """Chooses positions in `client_ids`, as a pure function of the round's number."""

    def sample(self, round_num: int) -> np.ndarray: ...


class ClientSelection:
    """A selection function for the training loop that also tells who was chosen, and how.

    The loop needs that for stateful clients and for epsilon.

    Args:
        sampler: None takes every client in every round.
        batch_size: None leaves the elements as they are.
        epochs: How many passes a client makes over its data. Each pass may end in a short batch.
        shuffle: Whether each client, round and epoch has an order of its own, which `seed` fixes.
    """

    def __init__(
        self,
        client_data: ClientData,
        sampler: Sampler | None = None,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(client_data, ClientData):
            raise FedtypesTypeError(f"expected ClientData, found {describe(client_data)}")
        population = len(client_data.client_ids)
        if getattr(sampler, "population", population) != population:
            raise FedtypesValueError(f"{sampler} does not fit the data, which has {population} clients")
        self.client_data, self.sampler = client_data, sampler or UniformSampler(population, population)
        self._batch_size = None if batch_size is None else check_integer("batch_size", batch_size, 1)
        self._epochs, self._shuffle = check_integer("epochs", epochs, 1), shuffle
        self._seed = check_integer("seed", seed, 0)

    @property
    def element_type(self) -> Any:
        """The type of the elements that clients train on, which is a model's `input_type`."""
        return self._prepare(self.client_data.client_ids[0], 0).element_type

    def __call__(self, round_num: int) -> SelectedCohort:
        """The round's datasets, each made when its turn comes."""
        return self.cohort(self.sampler.sample(round_num), round_num)

    def cohort(self, positions: Sequence[int] | np.ndarray, round_num: int) -> SelectedCohort:
        """The datasets of the clients at these positions, whatever the sampler would choose."""
        ids = [self.client_data.client_ids[position] for position in positions]
        return SelectedCohort(
            self, ids, generator(self._seed, "order", round_num).integers(2**63, size=len(ids))
        )

    def _prepare(self, client_id: str, seed: int) -> Dataset:
        dataset = self.client_data.create_dataset_for_client(client_id)
        if self._shuffle:
            dataset = dataset.shuffle(seed)
        if self._batch_size is not None:
            dataset = dataset.batch(self._batch_size)
        return dataset.repeat(self._epochs) if self._epochs > 1 else dataset


@attrs.frozen(eq=False, repr=False)
class SelectedCohort(Sequence[Dataset]):
    """The datasets of the clients `client_ids`."""

    _is_leaf = True  # It is no struct, although it is an attrs class.

    _selection: ClientSelection
    client_ids: list[str]
    _seeds: np.ndarray

    def __len__(self) -> int:
        return len(self.client_ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return SelectedCohort(self._selection, self.client_ids[index], self._seeds[index])
        return self._selection._prepare(self.client_ids[index], int(self._seeds[index]))

    def __iter__(self) -> Iterator[Dataset]:
        return map(self.__getitem__, range(len(self)))
