"""The binary tree in which a cohort's partial sums are merged.

Its leaves are blocks of consecutive clients. It depends on the cohort's size alone, so sums round alike on
any number of devices or workers.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph.evaluator import PerClient, Runner, Sizes
from fedtypes.runtime.planner.stages import ClientStage

MAX_BLOCKS = 256
PartialAggregate = tuple[list[Any], list[PerClient]]  # An accumulator, and the values that clients keep.


@attrs.frozen
class CohortShard:
    """The clients from `start` to `stop`: a whole cohort, or a subtree of its blocks of `block_size`."""

    start: int
    stop: int
    block_size: int

    @staticmethod
    def whole(clients: int) -> "CohortShard":
        return CohortShard(0, clients, max(1, -(-clients // MAX_BLOCKS)))

    def split(self, least: int) -> list["CohortShard"]:
        """Its largest subtrees of equal size of which there are `least`, or else its blocks."""
        blocks_each = max(1, -(-(self.stop - self.start) // self.block_size) // least)
        step = self.block_size << (blocks_each.bit_length() - 1)
        starts = range(self.start, self.stop, step)
        return [CohortShard(start, min(start + step, self.stop), self.block_size) for start in starts]


def tree_reduce(
    parts: Iterable[PartialAggregate],
    stage: ClientStage,
    shared: Sequence[Any],
    sizes: Sizes,
    run_graph: Runner,
) -> PartialAggregate:
    """Merges the results of consecutive subtrees of equal size. One accumulator waits at each level."""
    waiting: list[list[Any]] = []
    kept: list[list[PerClient]] = []

    def merge_down_to(count: int) -> None:
        while len(waiting) > count:
            waiting[-2:] = [run_graph(stage.merge, [*waiting[-2], *waiting[-1], *shared], sizes)]

    for accumulator, values in parts:
        waiting.append(accumulator)
        kept.append(values)
        merge_down_to(len(kept).bit_count())
    merge_down_to(1)
    return waiting[0], [joined([part.values for part in column]) for column in zip(*kept)]


def joined(parts: Sequence[Any]) -> PerClient:
    """One value of consecutive groups of clients, as that of them all."""
    values: Any = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]
    return PerClient(values)
