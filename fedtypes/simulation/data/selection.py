"""Each round's cohort, and what its clients train on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from fedtypes.algorithms.rounds.settings import ClientInput, to_setting_types
from fedtypes.core.checks import check_instance, check_integer
from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.types import TensorType, Type
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.common import generator
from fedtypes.simulation.data.poisson import poisson_batches, poisson_plan
from fedtypes.simulation.data.samplers import UniformSampler
from fedtypes.simulation.data.settings import fill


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
        drop_remainder: Whether each pass leaves out its short batch.
        poisson_batches: Whether each batch takes each example by itself, with the probability `batch_size`
            over the client's size, as the epsilon of DP-SGD assumes. An epoch is as many batches as would
            hold the examples once.
        settings: What clients differ in, by name: each a `ByShare`, a `ById`, a function of the id, or one
            value for all. Values are numbers, booleans or texts. Cohorts then hold a `ClientInput` for each
            client, so give the builder `client_settings=selection.settings_type`. All algorithms obey the
            setting `epochs`, or else `steps`, and a client weighs the same however much it trains.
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
        drop_remainder: bool = False,
        poisson_batches: bool = False,
        settings: Mapping[str, Any] | None = None,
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
        for name, is_set in (("drop_remainder", drop_remainder), ("poisson_batches", poisson_batches)):
            check_instance(name, is_set, bool)
            if is_set and batch_size is None:
                raise FedtypesValueError(f"`{name}` needs a `batch_size`")
        if drop_remainder and poisson_batches:
            raise FedtypesValueError("Poisson batches vary in size, so they have no remainder to drop")
        self._drop_remainder, self._has_poisson_batches = drop_remainder, poisson_batches
        self._settings = fill({} if settings is None else settings, client_data.client_ids, self._seed)
        if "epochs" in self.settings_type and self._epochs > 1:
            hint = "leave `epochs` out, and give the setting a `default`"
            raise FedtypesValueError("`epochs` is given for all clients, and as a setting too", hint=hint)

    @property
    def settings_type(self) -> dict[str, Type]:
        """The type of each setting, which is a builder's `client_settings`."""
        dtypes = {name: str if x.dtype.kind == "U" else x.dtype for name, x in self._settings.items()}
        return to_setting_types({name: TensorType(dtype) for name, dtype in dtypes.items()})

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
        seeds = generator(self._seed, "order", round_num).integers(2**63, size=len(ids))
        return SelectedCohort(self, ids, seeds, positions)

    def _member(self, client_id: str, seed: int, position: int) -> Dataset | ClientInput:
        dataset = self._prepare(client_id, seed)
        if not self._settings:
            return dataset
        return ClientInput(dataset, self._settings_of(position))

    def _settings_of(self, position: int) -> dict[str, Any]:
        return {name: column.item(position) for name, column in self._settings.items()}

    def _workload(self, position: int, examples: int) -> int:
        """The client's `examples`, or as many as its own setting `epochs` or `steps` goes through."""
        settings, rows = self._settings_of(position), self._batch_size or 1
        if "steps" not in settings or not examples:
            return examples * int(settings.get("epochs", 1))
        passes, batches = divmod(int(settings["steps"]), -(-examples // rows))
        return passes * examples + batches * rows

    def _poisson_plan(self, position: int) -> tuple[float, int]:
        assert self._batch_size is not None
        examples = self.client_data.create_dataset_for_client(self.client_data.client_ids[position])
        return poisson_plan(len(examples), self._batch_size, self._epochs)

    def _prepare(self, client_id: str, seed: int) -> Dataset:
        dataset = self.client_data.create_dataset_for_client(client_id)
        if self._has_poisson_batches and self._batch_size is not None:
            return poisson_batches(dataset, self._batch_size, self._epochs, seed)
        size = len(dataset) if self._drop_remainder else 0
        if self._shuffle:
            dataset = dataset.shuffle(seed)
        if size and self._batch_size is not None:
            if size < self._batch_size:
                message = f"client {client_id!r} has {size} examples, so `drop_remainder` leaves it no batch"
                warn(message, Code.UNUSED)
            # Not `batch(drop_remainder=True)`, whose type would fix the size of a model's batches.
            dataset = dataset.take(size - size % self._batch_size)
        if self._batch_size is not None:
            dataset = dataset.batch(self._batch_size)
        return dataset.repeat(self._epochs) if self._epochs > 1 else dataset


@attrs.frozen(eq=False, repr=False)
class SelectedCohort(Sequence[Any]):
    """The datasets of the clients `client_ids`, each in a `ClientInput` if they have settings."""

    _is_leaf = True  # It is no struct, although it is an attrs class.

    _selection: ClientSelection
    client_ids: list[str]
    _seeds: np.ndarray
    _positions: Sequence[int] | np.ndarray

    def __len__(self) -> int:
        return len(self.client_ids)

    def __getitem__(self, index: Any) -> Any:
        name, seed, position = self.client_ids[index], self._seeds[index], self._positions[index]
        if isinstance(index, slice):
            return SelectedCohort(self._selection, name, seed, position)
        return self._selection._member(name, int(seed), int(position))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
