"""Runs a client stage as one Dask task for each shard of the cohort, and merges their partial sums."""

import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph.evaluator import PerClient, Sizes
from fedtypes.core.language.arguments import Cohort, CohortLeaf
from fedtypes.core.shared import is_shared
from fedtypes.runtime.backend import Backend, Column
from fedtypes.runtime.distributed.dispatch import Dispatcher, Submission
from fedtypes.runtime.distributed.payloads import Payload, SharedPayload
from fedtypes.runtime.distributed.shards import Task, is_lazy, part_of
from fedtypes.runtime.memo import once
from fedtypes.runtime.planner.stages import ClientStage
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate, tree_reduce

_shared_payloads: dict[int, Payload] = {}


class DaskBackend:
    """Sends the clients to workers, which each use a copy of `local`. All else runs on `local` here."""

    def __init__(self, local: Backend, client: Any, timeout: float, shards_per_thread: int) -> None:
        self._shards_per_thread = shards_per_thread
        self._local, self._dispatcher = local, Dispatcher(client, timeout)
        self.run_graph, self.to_host = local.run_graph, local.to_host
        self.kernels, self.ir = local.kernels, local.ir

    def run_cohort(
        self,
        stage: ClientStage,
        shared: Sequence[Any],
        per_client: Sequence[Column],
        sizes: Sizes,
        shard: CohortShard,
    ) -> PartialAggregate:
        threads = self._dispatcher.threads()
        shards = shard.split(self._shards_per_thread * len(threads))
        submissions = self._submissions(stage, shared, per_client, sizes, shards)
        with contextlib.closing(self._dispatcher.results(submissions, threads)) as parts:
            return tree_reduce(parts, stage, shared, sizes, self.run_graph)

    def _submissions(
        self,
        stage: ClientStage,
        shared: Sequence[Any],
        per_client: Sequence[Column],
        sizes: Sizes,
        shards: Sequence[CohortShard],
    ) -> list[Submission]:
        leaves = [
            (x.cohort, x.index) if isinstance(x, CohortLeaf) else (self.to_host(x), 0) for x in per_client
        ]
        sources: list[Cohort | PerClient] = list(dict.fromkeys(source for source, _ in leaves))
        columns = tuple((sources.index(source), index) for source, index in leaves)
        graphs = once(stage, Payload, lambda: Payload.of(stage, "the computation"))
        # A shared array never changes, so it travels alone, and stays on the workers.
        frozen = {i: _payload_of_shared(x) for i, x in enumerate(shared) if is_shared(x)}
        changing = [None if i in frozen else self.to_host(x) for i, x in enumerate(shared)]
        broadcast = Payload.of((changing, sizes), "a broadcast value")
        submissions = []
        for shard, *parts in zip(shards, *(_parts(source, shards) for source in sources)):
            transient = [part for part, source in zip(parts, sources) if isinstance(source, PerClient)]
            task = Task(self._local, graphs.digest, shard, columns, tuple(frozen))
            data = [part for part, source in zip(parts, sources) if not is_lazy(source)]
            load = shard.stop - shard.start + sum(map(sys.getsizeof, data))
            payloads = graphs, broadcast, *parts, *frozen.values()
            submissions.append(Submission(task, payloads, (broadcast, *transient), load))
        return submissions


def _payload_of_shared(array: np.ndarray) -> Payload:
    """It is made and hashed once. It holds the array's memory, but must let the array itself go."""
    if id(array) not in _shared_payloads:
        _shared_payloads[id(array)] = SharedPayload(
            *Payload.of(np.asarray(array.base), "a frozen weight").frames
        )
        weakref.finalize(array, _shared_payloads.pop, id(array), None)
    return _shared_payloads[id(array)]


def _parts(source: Cohort | PerClient, shards: Sequence[CohortShard]) -> list[Payload]:
    if is_lazy(source):
        return [Payload.of(part_of(source, shards[0]), "a lazy cohort")] * len(shards)
    return [Payload.of(part_of(source, shard), "the clients' values") for shard in shards]
