"""Runs a client stage whose accumulator fits no fixed buffer. It streams too, but Python steps through it."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from fedtypes.core.federated.primitives import as_client
from fedtypes.core.graph.evaluator import PerClient, Sizes
from fedtypes.core.language.arguments import owned
from fedtypes.runtime.cpu.vm import threads
from fedtypes.runtime.cpu.vm.clients import Share
from fedtypes.runtime.cpu.vm.prefetcher import Column, Feed
from fedtypes.runtime.planner.stages import POSITION, ClientStage
from fedtypes.runtime.reduction_tree import Outcome, combined


def run_stepwise(
    stage: ClientStage,
    shared: Sequence[Any],
    own: Sequence[Column],
    sizes: Sizes,
    share: Share,
    run_graph: Callable[..., list[Any]],
    devices: int,
) -> Outcome:
    feed, is_over = Feed(own, [None] * len(own)), threading.Event()

    def check_wanted() -> None:
        if is_over.is_set():
            raise CancelledError

    def run_block(first: int) -> Outcome:
        state, kept = run_graph(stage.start, shared, sizes), []
        for position in range(first, min(first + share.block_size, share.stop)):
            check_wanted()
            (leaves,) = feed.fetch(position, position + 1).leaves
            with as_client(position):
                args, known = [*state, *shared, *leaves], sizes | {POSITION: position}
                results = run_graph(stage.work, args, known, check_wanted=check_wanted)
            state = results[: len(state)]
            kept.append(list(map(owned, results[len(state) :])))  # A result may be an argument itself.
        return list(map(owned, state)), [PerClient(values) for values in zip(*kept)]

    try:
        blocks = _in_order(run_block, range(share.start, share.stop, share.block_size), devices)
        return combined(blocks, stage, shared, sizes, run_graph)
    finally:
        is_over.set()


def _in_order(run: Callable[[int], Outcome], firsts: range, devices: int) -> Iterator[Outcome]:
    running: collections.deque[Future[Outcome]] = collections.deque()
    for first in firsts:
        running.append(threads.start(devices, run, first))
        if len(running) == devices:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
