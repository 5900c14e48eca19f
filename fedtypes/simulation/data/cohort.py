"""`Cohort`: the datasets of some clients of a `ClientData`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.simulation.data.sources import Rows

if TYPE_CHECKING:
    from fedtypes.simulation.data.client_data import ClientData


class Cohort(Sequence[Dataset]):
    """The datasets of some clients, each made when it is fetched."""

    def __init__(self, data: ClientData, positions: Sequence[int]) -> None:
        self._data, self._positions = data, positions

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Dataset: ...
    @overload
    def __getitem__(self, index: slice) -> Cohort: ...
    def __getitem__(self, index: int | slice) -> Dataset | Cohort:
        if isinstance(index, slice):
            return Cohort(self._data, self._positions[index])
        return self._data._dataset(self._positions[index])

    def __iter__(self) -> Iterator[Dataset]:
        # The inherited method would take an IndexError in a user's function for the end.
        return map(self._data._dataset, self._positions)

    @property
    def _travels_in_slices(self) -> bool:
        """Whether each worker of a cluster should get its own clients alone."""
        return isinstance(self._data._source, Rows)

    def __reduce__(self) -> tuple[Any, ...]:
        # To another process go these clients alone: their rows, or the function that makes them there.
        if isinstance(self._data._source, Rows) or not self._positions:
            return list, (list(self),)
        return Cohort, (self._data._on_demand(self._positions), range(len(self)))

    def __repr__(self) -> str:
        return f"Cohort({len(self)} clients)"
