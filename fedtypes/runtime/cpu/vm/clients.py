"""Runs a client stage on several devices, which take blocks of clients in order."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import FedtypesError
from fedtypes.core.graph.evaluator import PerClient, Runner
from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.vm import frame, threads
from fedtypes.runtime.cpu.vm.memory import Memory, address_of, copy_from
from fedtypes.runtime.cpu.vm.prefetcher import Column, Feed, Window
from fedtypes.runtime.cpu.vm.program import ClientProgram

_IN_ORDER = np.arange(p.MAX_BLOCKS)
_SORTED_PER_DEVICE = 5


def block_size(clients: int) -> int:
    """It depends on the cohort alone, and so does the tree in which the blocks' sums are merged."""
    return max(1, -(-clients // p.MAX_BLOCKS))


@attrs.frozen
class Share:
    """The clients from `start` to `stop` of a cohort: all of them, or a subtree of its blocks."""

    start: int
    stop: int
    block_size: int


class Accumulators:
    """A schedule, with the accumulators that it points at. Both serve one round after another."""

    def __init__(self) -> None:
        self.schedule = np.zeros(p.SCHEDULE_WORDS, np.int64)
        self.memory: list[Memory] = []


class _Abandoned(BaseException):
    """The round has failed elsewhere."""


class Round:
    def __init__(
        self,
        compiled: ClientProgram,
        inputs: Sequence[Any],
        columns: Sequence[Column],
        share: Share,
        run_graph: Runner,
    ) -> None:
        self.compiled, self.inputs, self.share, self.run_graph = compiled, inputs, share, run_graph
        self.feed = Feed(columns, compiled.row_types)
        self.everyone = None if compiled.needs_objects else self.feed.all_at_once()
        count = share.stop - share.start
        self.stacks = [np.empty((count, *x.shape), x.dtype) for x in compiled.stacked if x is not None]
        self.lists: list[list[Any]] = [[None] * count for x in compiled.stacked if x is None]
        try:
            self.accumulators = compiled.idle_accumulators.pop()
        except IndexError:
            self.accumulators = Accumulators()
        self.blocks = -(-count // share.block_size)
        schedule = self.accumulators.schedule
        schedule[: p.ORDER], schedule[p.ORDER : p.ADDRESSES] = 0, _IN_ORDER
        schedule[p.BLOCKS : p.RESULT] = self.blocks, share.block_size, share.start, share.stop, share.stop
        self.errors: list[tuple[float, BaseException]] = []
        self.last_wanted = share.stop

    def run(self, devices: int, team_size: int) -> tuple[list[np.ndarray], list[PerClient]]:
        """The merged accumulator, and the values that the clients keep."""
        team_size = team_size if self.compiled.program.can_share else 1
        if devices > team_size:
            self._start_long_clients_first(devices // team_size)
        frame.driver_function("drive")  # Compiles it before the devices start.
        try:
            others = [
                threads.start(devices, self._work, team_size, limit=devices - 1)
                for _ in range(min(devices // team_size, self.blocks) - 1)
            ]
            self._work(team_size)
            for other in others:
                if not other.cancel():
                    other.result()
        except BaseException:
            self._give_up_after(-1)
            raise
        if self.errors:
            raise min(self.errors, key=lambda failure: failure[0])[1]
        schedule = self.accumulators.schedule
        base = int(schedule[p.ADDRESSES + schedule[p.RESULT]])
        state = [
            copy_from(base + at, x.shape, x.dtype)
            for x, at in zip(self.compiled.state, self.compiled.offsets)
        ]
        for memory in self.accumulators.memory:
            memory.check_guards()
        self.compiled.idle_accumulators.append(self.accumulators)
        stacks, lists = iter(self.stacks), iter(self.lists)
        kept: list[Any] = [next(lists) if x is None else next(stacks) for x in self.compiled.stacked]
        return state, list(map(PerClient, kept))

    def _start_long_clients_first(self, devices: int) -> None:
        """Lets the devices finish together. Only the last blocks are sorted, to keep few sums waiting."""
        if self.everyone is not None and self.everyone.records and self.share.block_size == 1:
            last = range(max(0, self.blocks - _SORTED_PER_DEVICE * devices), self.blocks)
            records = self.everyone.records[self.share.start :]
            order = sorted(last, key=lambda block: -records[block].words[p.LENGTH])
            self.accumulators.schedule[p.ORDER + last.start : p.ORDER + last.stop] = order

    def _give_up_after(self, position: int) -> None:
        """Earlier clients go on, so that the error raised is the first in the cohort's order."""
        self.last_wanted = min(self.last_wanted, position)
        self.accumulators.schedule[p.LAST_WANTED] = self.last_wanted

    def _work(self, team_size: int) -> None:
        try:
            with threads.team(team_size) as team:
                frame.run(self.compiled.program, _Device(self), team)
        except _Abandoned:
            pass
        except Exception as error:
            position = error.client if isinstance(error, FedtypesError) else None
            self.errors.append((math.inf if position is None else position, error))
            self._give_up_after(-1 if position is None else position)


class _Device:
    """The job of a `ClientProgram` on one device."""

    def __init__(self, whole: Round) -> None:
        self.round, self.run_graph = whole, whole.run_graph
        self.cursor, self.window = np.zeros(p.CURSOR_WORDS, np.int64), whole.everyone
        self.inputs = [*whole.inputs, whole.accumulators.schedule, self.cursor, *whole.stacks]
        if self.window is not None:
            self._show(self.window)

    def _show(self, window: Window) -> None:
        self.window = window
        self.cursor[p.TABLE : p.TABLE_STOP + 1] = address_of(window.table), window.start, window.stop

    def check_wanted(self) -> None:
        if self.cursor.item(p.FIRST) > self.round.last_wanted:
            raise _Abandoned

    def add_accumulator(self, index: int) -> list[Any]:
        compiled, accumulators = self.round.compiled, self.round.accumulators
        accumulators.memory.append(memory := Memory(compiled.offsets[-1], compiled.program.options.guarded))
        accumulators.schedule[p.ADDRESSES + index] = memory.address
        return []

    def fetch(self, position: int, stop: int) -> list[Any]:
        self.window = None  # The last clients' data is freed before the next ones' is made.
        self._show(self.round.feed.fetch(position, stop))
        return []

    def objects(self, position: int, wanted: Sequence[int]) -> list[Any]:
        assert self.window is not None
        return [self.window.leaves[position - self.window.start][i] for i in wanted]

    def keep(self, position: int, values: Sequence[Any]) -> list[Any]:
        for kept, value in zip(self.round.lists, values):
            kept[position - self.round.share.start] = value
        return []
