"""Runs a client stage as one Dask task for each shard of the cohort, and merges their partial sums."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from fedtypes.core.graph.evaluator import PerClient, Sizes
from fedtypes.core.language.arguments import Cohort, CohortLeaf
from fedtypes.runtime.backend import Backend, Column
from fedtypes.runtime.distributed.dispatch import Dispatcher, Submission
from fedtypes.runtime.distributed.payloads import Payload
from fedtypes.runtime.distributed.shards import Task, is_lazy, part_of
from fedtypes.runtime.memo import once
from fedtypes.runtime.planner.stages import ClientStage
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate, tree_reduce

_SHARDS_PER_THREAD = 3  # At least. More would even out the load, and each costs a task and a partial sum.


class DaskBackend:
    """Sends the clients to workers, which each use a copy of `local`. All else runs on `local` here."""

    def __init__(self, local: Backend, client: Any, timeout: float) -> None:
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
        shards = shard.split(_SHARDS_PER_THREAD * len(threads))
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
        broadcast = Payload.of((list(map(self.to_host, shared)), sizes), "a broadcast value")
        submissions = []
        for shard, *parts in zip(shards, *(_parts(source, shards) for source in sources)):
            transient = [part for part, source in zip(parts, sources) if isinstance(source, PerClient)]
            task = Task(self._local, graphs.digest, shard, columns)
            data = [part for part, source in zip(parts, sources) if not is_lazy(source)]
            load = shard.stop - shard.start + sum(map(sys.getsizeof, data))
            submissions.append(Submission(task, (graphs, broadcast, *parts), (broadcast, *transient), load))
        return submissions


def _parts(source: Cohort | PerClient, shards: Sequence[CohortShard]) -> list[Payload]:
    if is_lazy(source):
        return [Payload.of(part_of(source, shards[0]), "a lazy cohort")] * len(shards)
    return [Payload.of(part_of(source, shard), "the clients' values") for shard in shards]
