"""Runs a client stage window by window, and joins the windows' results."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtypes.core.data.primitives import is_sequence
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import PerClient
from fedtypes.core.language.arguments import CohortLeaf, owned
from fedtypes.core.language.sequence_value import SequenceValue
from fedtypes.runtime.backend import Column
from fedtypes.runtime.passes.estimates import ASSUMED_SIZE
from fedtypes.runtime.passes.manager import run_passes
from fedtypes.runtime.planner.stages import ClientStage
from fedtypes.runtime.profiling import KernelInfo
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate, joined
from fedtypes.runtime.xla import lanes, merging
from fedtypes.runtime.xla.buckets import Capacities
from fedtypes.runtime.xla.compilation import Function
from fedtypes.runtime.xla.devices import Devices
from fedtypes.runtime.xla.feeds import Sequences, finite, stores_of
from fedtypes.runtime.xla.layouts import Layout, Planner
from fedtypes.runtime.xla.lockstep import NO_CLIENT, NO_FAILURE, Common, Lockstep, Part
from fedtypes.runtime.xla.pipeline import PASSES, Passed, obstacle, split
from fedtypes.runtime.xla.program import Environment, GraphProgram, as_argument, to_host
from fedtypes.runtime.xla.residency import POOL_SHARE
from fedtypes.runtime.xla.windows import Fetcher

_LARGEST_WINDOW = 2**30  # In bytes, which the host holds too.


class CheckFailedError(Exception):
    """A check has failed on a device: at this client first, or else in a merge."""

    def __init__(self, position: int | None) -> None:
        self.position = position


class _Running(NamedTuple):
    """A window that the devices may still be working on."""

    layout: Layout
    first_failure: Any
    merge_failed: Any
    kept: Sequence[Any]


class CohortProgram:
    """A stage's values are numbered: the shared ones, the clients' own, and the host's sequences.

    Attributes:
        most_lanes: A limit for each device: the user's, or one that running out of memory has set.
        lanes: How many the last window had.
    """

    def __init__(self, source: ClientStage, devices: Devices, precision: str, most_lanes: int | None) -> None:
        stage: ClientStage = run_passes(PASSES, source, None)
        count, first_own = len(stage.totals), len(stage.shared)
        self._passed = Passed.of(stage.accumulate, count)
        self.parts = split(self._passed.rest, count)
        pieces = split(stage.zero), self.parts, split(stage.merge, 2 * count)
        self.obstacle = next(filter(None, map(obstacle, pieces)), None)
        if not stage.has_fixed_state or pieces[0].host.nodes or pieces[2].host.nodes:
            reason = "its state has a string, a float16 or an unknown size, or is made from a dataset"
            self.obstacle = self.obstacle or KernelInfo("an aggregation", None, reason=reason)
        if self.obstacle is not None:
            return
        graphs = [piece.device for piece in pieces]
        self._environment = Environment(source.graphs.values(), graphs, devices, precision)
        zero, accumulate, merge = (Part(piece.device, piece.inputs) for piece in pieces)
        program = Lockstep(zero, accumulate, merge, merging.plain_sums(stage), self._environment, devices)
        shardings = devices.everywhere, devices.divided
        self._function = Function(program.define, devices, in_shardings=shardings, out_shardings=shardings)
        self._merge = functools.cache(functools.partial(GraphProgram, source.merge, devices, precision))

        read = {i: var for piece in pieces for i, var in zip(piece.inputs[::-1], piece.device.params[::-1])}
        self._shared = {i: var for i, var in read.items() if i < first_own}
        kept_bytes = sum(lanes.estimate_bytes(var, ASSUMED_SIZE) for var in self.parts.device.outputs[count:])
        own = {i: var for i, var in read.items() if i >= first_own}
        self._planner = Planner(own, len(devices), merging.commutes(stage), kept_bytes)
        self._fitting_lanes = functools.cache(functools.partial(lanes.most_lanes, graphs[1], count, devices))
        self._devices, self._capacities = devices, Capacities()
        self._last: tuple[Any, list[Any], Layout] | None = None
        self.most_lanes, self.lanes = most_lanes, 0

    def run(
        self,
        shared: Sequence[Any],
        columns: Sequence[Column],
        sizes: Mapping[Symbol, int],
        shard: CohortShard,
    ) -> PartialAggregate:
        totals: list[Any] = []
        kept: list[list[Any]] = []
        running: list[_Running] = []
        try:
            for layout in self._layouts(shared, columns, sizes, shard):
                (part, first_failure), values = self._launch(layout, shared, sizes)
                totals, failed = (
                    self._merge().start([*totals, *part, *shared], sizes) if totals else (part, False)
                )
                running.append(_Running(layout, first_failure, failed, values))
                if len(running) > 1:
                    kept.append(self._finish(running.pop(0), shared))
        except CheckFailedError:
            raise
        except Exception:
            for earlier in running:  # An earlier client's error comes first.
                self._finish(earlier, shared)
            raise
        kept.append(self._finish(running.pop(), shared))
        return totals, [joined(column) if len(column) > 1 else PerClient(column[0]) for column in zip(*kept)]

    def _layouts(
        self,
        shared: Sequence[Any],
        columns: Sequence[Column],
        sizes: Mapping[Symbol, int],
        shard: CohortShard,
    ) -> Iterator[Layout]:
        """A cohort of the same datasets as the last, as in full participation, is laid out already."""
        datasets = None if self.parts.host.nodes else _only_list(columns)
        if datasets is not None and self._last is not None:
            settings, known, layout = self._last
            if settings == (shard, self.most_lanes) and _are_same(datasets, known):
                yield layout
                return
        self._last = None
        shared = [to_host(x) if i in self.parts.host_reads else x for i, x in enumerate(shared)]
        most_bytes = min(_LARGEST_WINDOW, int(POOL_SHARE * self._devices.memory) // 4)
        fetcher = Fetcher(self.parts, shared, columns, sizes, most_bytes, self._planner.kept_bytes)
        for window in fetcher.windows(shard):
            layout = self._planner.lay_out(window, lambda size: self.most_lanes or self._fitting_lanes(size))
            is_whole = len(window.clients) == shard.stop - shard.start
            if is_whole and datasets is not None and all(isinstance(x, SequenceValue) for x in datasets):
                self._last = (shard, self.most_lanes), list(datasets), layout
            yield layout

    def _launch(self, layout: Layout, shared: Sequence[Any], sizes: Mapping[Symbol, int]) -> Any:
        sequences, devices = dict(layout.sequences), self._devices
        values = {number: devices.argument(array) for number, array in layout.frozen.items()}
        for number, var in self._shared.items():
            if is_sequence(var):
                sequences[number] = Sequences([finite(shared[number])], var.type, var)
            values[number] = (
                sequences[number].spans[0] if is_sequence(var) else as_argument(var, shared[number], devices)
            )
        bounds, environment = self._environment.arguments(sizes)
        _, turns, self.lanes = layout.slots.shape
        with devices.lock:
            bounded = self._environment.counts_elements
            stores = stores_of([*sequences.values()], devices, self._capacities, bounded=bounded)
            common = Common(environment, values, dict(zip(sequences, stores)), np.int64(turns))
            return self._function((bounds,), common, layout.clients)

    def _finish(self, running: _Running, shared: Sequence[Any]) -> list[Any]:
        """Waits for a window, and gives each value that its clients keep."""
        first, window = int(running.first_failure), running.layout.window
        if first != NO_FAILURE or running.merge_failed:
            raise CheckFailedError(first if first < NO_CLIENT else None)
        passed = {i: [value] * len(window.clients) for i, value in self._passed.constants.items()}
        for i, at in self._passed.arguments.items():
            passed[i] = [to_host(shared[at])] * len(window.clients) if at < len(shared) else window.column(at)
        copies = {i: list(map(owned, values)) for i, values in passed.items()}
        return Passed.among(list(map(running.layout.in_order, running.kept)), copies)


def _only_list(columns: Sequence[Column]) -> Sequence[Any] | None:
    """The clients' values, if they are one list."""
    items = columns[0].cohort.items if len(columns) == 1 and isinstance(columns[0], CohortLeaf) else None
    return items if type(items) in (list, tuple) else None


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
