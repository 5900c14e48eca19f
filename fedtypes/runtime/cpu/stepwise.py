"""Runs a client stage whose accumulator fits no fixed buffer. It streams too, but Python steps through it."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from fedtypes.core.federated.primitives import as_client
from fedtypes.core.graph.evaluator import PerClient, Sizes
from fedtypes.core.language.arguments import owned
from fedtypes.runtime.backend import Column
from fedtypes.runtime.cpu.vm import threads
from fedtypes.runtime.cpu.vm.prefetcher import Prefetcher
from fedtypes.runtime.planner.stages import POSITION, ClientStage
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate, tree_reduce


def run_stepwise(
    stage: ClientStage,
    shared: Sequence[Any],
    per_client: Sequence[Column],
    sizes: Sizes,
    shard: CohortShard,
    run_graph: Callable[..., list[Any]],
    devices: int,
) -> PartialAggregate:
    prefetcher, finished = Prefetcher(per_client, [None] * len(per_client)), threading.Event()

    def check_cancelled() -> None:
        if finished.is_set():
            raise CancelledError

    def run_block(first: int) -> PartialAggregate:
        state, kept = run_graph(stage.zero, shared, sizes), []
        for position in range(first, min(first + shard.block_size, shard.stop)):
            check_cancelled()
            (leaves,) = prefetcher.fetch(position, position + 1).leaves
            with as_client(position):
                args, known = [*state, *shared, *leaves], sizes | {POSITION: position}
                results = run_graph(stage.accumulate, args, known, check_cancelled=check_cancelled)
            state = results[: len(state)]
            kept.append(list(map(owned, results[len(state) :])))  # A result may be an argument itself.
        return list(map(owned, state)), [PerClient(values) for values in zip(*kept)]

    try:
        blocks = _in_order(run_block, range(shard.start, shard.stop, shard.block_size), devices)
        return tree_reduce(blocks, stage, shared, sizes, run_graph)
    finally:
        finished.set()


def _in_order(
    run: Callable[[int], PartialAggregate], starts: range, devices: int
) -> Iterator[PartialAggregate]:
    running: collections.deque[Future[PartialAggregate]] = collections.deque()
    for first in starts:
        running.append(threads.start(devices, run, first))
        if len(running) == devices:
            yield threads.result(running.popleft())
    while running:
        yield threads.result(running.popleft())
