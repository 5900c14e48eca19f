"""Cuts a cohort into shares, and runs one on a worker."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph.evaluator import PerClient
from fedtypes.core.language.arguments import Cohort, CohortLeaf
from fedtypes.runtime.cpu.vm.clients import Share, block_size
from fedtypes.runtime.distributed.payloads import Parcel, portable_errors
from fedtypes.runtime.runner import Runner

_SHARES_PER_THREAD = 3  # At least. More would even out the load, and each costs a task and a partial sum.
_MOST_STAGES = 32
_stages: collections.OrderedDict[str, Parcel] = collections.OrderedDict()
_stages_lock = threading.Lock()


def cut(clients: int, threads: int) -> list[Share]:
    """Each share is a subtree of the blocks, so the tree of sums is the same however many there are."""
    size = block_size(clients)
    blocks_each = max(1, -(-clients // size) // (_SHARES_PER_THREAD * threads))
    step = size << (blocks_each.bit_length() - 1)
    return [Share(start, min(start + step, clients), size) for start in range(0, clients, step)]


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


def part_of(source: Cohort | PerClient, share: Share) -> Cohort | PerClient:
    """What a share needs of it. A lazy cohort goes whole, and the workers make its items."""
    if isinstance(source, PerClient):
        return PerClient(Part(source.values[share.start : share.stop], share.start))
    if is_lazy(source):
        return attrs.evolve(source, items=Part(source.items, 0))
    return attrs.evolve(source, items=Part(source.items[share.start : share.stop], share.start))


def is_lazy(source: Cohort | PerClient) -> bool:
    """A sequence need not take slices, so only those are cut that are known to."""
    if isinstance(source, PerClient) or isinstance(source.items, list | tuple | range | np.ndarray):
        return False
    return not getattr(source.items, "_travels_in_slices", False)


@attrs.frozen
class Task:
    """`columns` has, for each of the stage's own inputs, its source and the index of its leaf in that."""

    stage_digest: str
    share: Share
    columns: tuple[tuple[int, int], ...]

    @portable_errors()
    def __call__(self, stage: Parcel, broadcast: Parcel, *parts: Parcel) -> Parcel:
        """The share's accumulator, and the values that its clients keep."""
        shared, sizes = broadcast.value
        sources = [(parts[source].value, leaf) for source, leaf in self.columns]
        own = [CohortLeaf(found, leaf) if isinstance(found, Cohort) else found for found, leaf in sources]
        outcome = Runner(1).run_share(self._known(stage), shared, own, sizes, self.share)
        return Parcel.of(outcome, "the clients' results")

    def _known(self, stage: Parcel) -> Any:
        """Dask may drop a worker's copy of a stage, and with a new one it would be compiled again."""
        with _stages_lock:
            _stages[self.stage_digest] = known = _stages.pop(self.stage_digest, stage)
            if len(_stages) > _MOST_STAGES:
                _stages.popitem(last=False)
            return known.value
