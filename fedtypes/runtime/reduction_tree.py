"""Joins the outcomes of a cohort's consecutive parts, in the tree that the devices use for its blocks."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph.evaluator import PerClient, Sizes
from fedtypes.core.graph.evaluator import Runner as RunGraph
from fedtypes.runtime.planner.stages import ClientStage

Outcome = tuple[list[Any], list[PerClient]]  # An accumulator, and the values that the clients keep.


def combined(
    parts: Iterable[Outcome], stage: ClientStage, shared: Sequence[Any], sizes: Sizes, run_graph: RunGraph
) -> Outcome:
    """All parts but the last have the same power of two of blocks. One accumulator waits at each level."""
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
    return waiting[0], [_joined([part.values for part in column]) for column in zip(*kept)]


def _joined(parts: Sequence[Any]) -> PerClient:
    values: Any = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]
    return PerClient(values)
