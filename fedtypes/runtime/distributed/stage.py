"""Runs a client stage as one task for each share of the cohort, and merges their partial sums."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from fedtypes.core.graph.evaluator import COHORT_SIZE, PerClient, Sizes
from fedtypes.core.language.arguments import Cohort, CohortLeaf
from fedtypes.runtime import memo as compiled
from fedtypes.runtime.cpu.vm.clients import Share
from fedtypes.runtime.cpu.vm.prefetcher import Column
from fedtypes.runtime.distributed import shards as shares
from fedtypes.runtime.distributed.dispatch import Dispatcher, Job
from fedtypes.runtime.distributed.payloads import Parcel
from fedtypes.runtime.planner.stages import ClientStage
from fedtypes.runtime.reduction_tree import Outcome, combined
from fedtypes.runtime.runner import Runner


def run_on_workers(
    dispatcher: Dispatcher,
    local: Runner,
    stage: ClientStage,
    shared: Sequence[Any],
    own: Sequence[Column],
    sizes: Sizes,
) -> Outcome:
    threads = dispatcher.threads()
    jobs = _jobs(stage, shared, own, sizes, shares.cut(sizes[COHORT_SIZE], len(threads)))
    with contextlib.closing(dispatcher.results(jobs, threads)) as outcomes:
        return combined(outcomes, stage, shared, sizes, local.run_graph)


def _jobs(
    stage: ClientStage,
    shared: Sequence[Any],
    own: Sequence[Column],
    sizes: Sizes,
    cuts: Sequence[Share],
) -> list[Job]:
    leaves = [(x.cohort, x.index) if isinstance(x, CohortLeaf) else (x, 0) for x in own]
    sources: list[Cohort | PerClient] = list(dict.fromkeys(source for source, _ in leaves))
    columns = tuple((sources.index(source), index) for source, index in leaves)
    graphs = compiled.once(stage, Parcel, lambda: Parcel.of(stage, "the computation"))
    broadcast = Parcel.of((shared, sizes), "a broadcast value")
    jobs = []
    for share, *parts in zip(cuts, *(_parts(source, cuts) for source in sources)):
        passing = [part for part, source in zip(parts, sources) if isinstance(source, PerClient)]
        task = shares.Task(graphs.digest, share, columns)
        data = [part for part, source in zip(parts, sources) if not shares.is_lazy(source)]
        load = share.stop - share.start + sum(map(sys.getsizeof, data))
        jobs.append(Job(task, (graphs, broadcast, *parts), (broadcast, *passing), load))
    return jobs


def _parts(source: Cohort | PerClient, cuts: Sequence[Share]) -> list[Parcel]:
    if shares.is_lazy(source):
        return [Parcel.of(shares.part_of(source, cuts[0]), "a lazy cohort")] * len(cuts)
    return [Parcel.of(shares.part_of(source, share), "the clients' values") for share in cuts]
