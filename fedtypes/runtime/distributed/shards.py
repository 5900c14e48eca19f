"""A worker's task: the clients of one shard of a cohort."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph.evaluator import PerClient
from fedtypes.core.language.arguments import Cohort, CohortLeaf
from fedtypes.runtime.backend import Backend
from fedtypes.runtime.distributed.payloads import Payload, portable_errors
from fedtypes.runtime.reduction_tree import CohortShard

_MOST_STAGES = 32
_stages: collections.OrderedDict[str, Payload] = collections.OrderedDict()
_stages_lock = threading.Lock()


class Part(Sequence[Any]):
    """The items of a cohort from `start` on, under their positions in the whole."""

    def __init__(self, items: Sequence[Any], start: int) -> None:
        self._items, self._start = items, start
        self._lock = threading.Lock()  # A worker's threads share it, and a user's cohort need not be safe.

    def __len__(self) -> int:
        return self._start + len(self._items)

    def __getitem__(self, position: Any) -> Any:
        with self._lock:
            return self._items[position - self._start]

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self._items, self._start)


def part_of(source: Cohort | PerClient, shard: CohortShard) -> Cohort | PerClient:
    """What a shard needs of it. A lazy cohort goes whole, and the workers make its items."""
    if isinstance(source, PerClient):
        return PerClient(Part(source.values[shard.start : shard.stop], shard.start))
    if is_lazy(source):
        return attrs.evolve(source, items=Part(source.items, 0))
    return attrs.evolve(source, items=Part(source.items[shard.start : shard.stop], shard.start))


def is_lazy(source: Cohort | PerClient) -> bool:
    """A sequence need not take slices, so only those are cut that are known to."""
    if isinstance(source, PerClient) or isinstance(source.items, list | tuple | range | np.ndarray):
        return False
    return not getattr(source.items, "_travels_in_slices", False)


@attrs.frozen
class Task:
    """
    Attributes:
        columns: For each per-client input of the stage, its source and its leaf's index in that.
        frozen: The positions of the shared inputs that the last payloads hold, and the broadcast lacks.
    """

    backend: Backend
    stage_digest: str
    shard: CohortShard
    columns: tuple[tuple[int, int], ...]
    frozen: tuple[int, ...]

    @portable_errors()
    def __call__(self, stage: Payload, broadcast: Payload, *parts: Payload) -> Payload:
        """The shard's accumulator, and the values that its clients keep."""
        changing, sizes = broadcast.value
        frozen = dict(zip(self.frozen[::-1], parts[::-1]))
        shared = [frozen[i].value if i in frozen else x for i, x in enumerate(changing)]
        sources = [(parts[source].value, leaf) for source, leaf in self.columns]
        own = [CohortLeaf(found, leaf) if isinstance(found, Cohort) else found for found, leaf in sources]
        results = self.backend.run_cohort(self._known(stage), shared, own, sizes, self.shard)
        return Payload.of([list(map(self.backend.to_host, part)) for part in results], "the clients' results")

    def _known(self, stage: Payload) -> Any:
        """Dask may drop a worker's copy of a stage, and with a new one it would be compiled again."""
        with _stages_lock:
            _stages[self.stage_digest] = known = _stages.pop(self.stage_digest, stage)
            if len(_stages) > _MOST_STAGES:
                _stages.popitem(last=False)
            return known.value
