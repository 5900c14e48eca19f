"""Runs a client stage on several devices, which take blocks of clients in order."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesError
from fedtypes.core.graph.evaluator import PerClient, Runner
from fedtypes.core.heap import trim_heap
from fedtypes.runtime.backend import Column
from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.vm import frame, threads
from fedtypes.runtime.cpu.vm.memory import Memory, address_of
from fedtypes.runtime.cpu.vm.prefetcher import Prefetcher, Window
from fedtypes.runtime.cpu.vm.program import ClientProgram
from fedtypes.runtime.reduction_tree import MAX_BLOCKS, CohortShard, PartialAggregate

_IN_ORDER = np.arange(MAX_BLOCKS)
_SORTED_PER_DEVICE = 5  # How many of the last blocks are sorted by length, for each device.
_LARGEST_REUSED = 8 << 20  # In bytes.


class Accumulators:
    """A schedule, with the accumulators that it points at."""

    def __init__(self) -> None:
        self.schedule = np.zeros(abi.SCHEDULE_WORDS, np.int64)
        self.memory: dict[int, Memory] = {}


class _Cancelled(BaseException):
    """The round has failed elsewhere."""


class Round:
    """One run of a client stage on a shard of the cohort."""

    def __init__(
        self,
        compiled: ClientProgram,
        inputs: Sequence[Any],
        columns: Sequence[Column],
        shard: CohortShard,
        run_graph: Runner,
    ) -> None:
        self.compiled, self.inputs, self.shard, self.run_graph = compiled, inputs, shard, run_graph
        self.prefetcher = Prefetcher(columns, compiled.row_types)
        self.all_clients = None if compiled.needs_objects else self.prefetcher.all_at_once()
        count = shard.stop - shard.start
        self._reuses_accumulators = compiled.offsets[-1] <= _LARGEST_REUSED
        self.stacks = [np.empty((count, *x.shape), x.dtype) for x in compiled.stacked if x is not None]
        self.lists: list[list[Any]] = [[None] * count for x in compiled.stacked if x is None]
        try:
            self.accumulators = compiled.idle_accumulators.pop()
        except IndexError:
            self.accumulators = Accumulators()
        if not self._reuses_accumulators:
            trim_heap()  # The state before the last has been freed, and they cannot take its place.
        self.blocks = -(-count // shard.block_size)
        schedule = self.accumulators.schedule
        schedule[: abi.ORDER], schedule[abi.ORDER : abi.ADDRESSES] = 0, _IN_ORDER
        schedule[abi.BLOCKS : abi.RESULT] = self.blocks, shard.block_size, shard.start, shard.stop, shard.stop
        self.errors: list[tuple[float, BaseException]] = []
        self.last_wanted = shard.stop
        self._groups, self._groups_lock = list[threads.Group](), threading.Lock()

    def run(self, devices: int, mesh_size: int) -> PartialAggregate:
        """The merged accumulator, and the values that the clients keep."""
        program = self.compiled.program
        mesh_size = mesh_size if program.can_share else 1
        if devices > mesh_size:
            self._start_long_clients_first(devices // mesh_size)
        frame.interpreter_function("interpret")  # Compiles it before the devices start.
        if program.can_share and not program.options.is_mesh:
            frame.interpreter_function("assist")
            count, work = min(devices, self.blocks * program.options.threads), self._work_and_then_help
        else:
            count, work = (
                min(devices // mesh_size, self.blocks),
                functools.partial(self._work_on_mesh, mesh_size),
            )
        try:
            others = [threads.start(devices, work, limit=devices - 1) for _ in range(count - 1)]
            work()
            for other in others:
                if not other.cancel():
                    threads.result(other)
        except BaseException:
            self._cancel_after(-1)
            raise
        if self.errors:
            raise min(self.errors, key=lambda failure: failure[0])[1]
        stacks, lists = iter(self.stacks), iter(self.lists)
        kept: list[Any] = [next(lists) if x is None else next(stacks) for x in self.compiled.stacked]
        return self._take_total(), list(map(PerClient, kept))

    def _take_total(self) -> list[np.ndarray]:
        """Small accumulators serve the next round too. Large ones make room for the server's work."""
        compiled, accumulators = self.compiled, self.accumulators
        for memory in accumulators.memory.values():
            memory.check_guards()
        memory = accumulators.memory[accumulators.schedule.item(abi.RESULT)]
        total = [memory.view(at, x.shape, x.dtype) for x, at in zip(compiled.state, compiled.offsets)]
        if self._reuses_accumulators:
            total = [leaf.copy() for leaf in total]
            compiled.idle_accumulators.append(accumulators)
        else:
            accumulators.memory.clear()
            trim_heap()
        return total

    def _start_long_clients_first(self, devices: int) -> None:
        """Lets the devices finish together. Only the last blocks are sorted, to keep few sums waiting."""
        if self.all_clients is not None and self.all_clients.descriptors and self.shard.block_size == 1:
            last = range(max(0, self.blocks - _SORTED_PER_DEVICE * devices), self.blocks)
            descriptors = self.all_clients.descriptors[self.shard.start :]
            order = sorted(last, key=lambda block: -descriptors[block].words[abi.LENGTH])
            self.accumulators.schedule[abi.ORDER + last.start : abi.ORDER + last.stop] = order

    def _cancel_after(self, position: int) -> None:
        """Earlier clients go on, so that the error raised is the first in the cohort's order."""
        self.last_wanted = min(self.last_wanted, position)
        self.accumulators.schedule[abi.LAST_WANTED] = self.last_wanted

    def _work_on_mesh(self, size: int) -> None:
        with threads.group(size) as slots:
            self._work(slots)

    def _work_and_then_help(self) -> None:
        """A device that finds no more clients joins one that is still at work."""
        own = threads.Group(self.compiled.program.options.threads)
        try:
            with self._groups_lock:
                self._groups.append(own)
            self._work(own.address)
        finally:
            with self._groups_lock:
                self._groups = [group for group in self._groups if group is not own]
            own.dismiss()
        while True:
            with self._groups_lock:
                other = min(self._groups, key=lambda group: group.size, default=None)
                if other is None or other.size == other.capacity:
                    return
                part = other.admit()
            other.serve(part, most_tasks=1)

    def _work(self, slots: int) -> None:
        try:
            frame.run(self.compiled.program, _Device(self), slots)
        except _Cancelled:
            pass
        except Exception as error:
            position = error.client if isinstance(error, FedtypesError) else None
            self.errors.append((math.inf if position is None else position, error))
            self._cancel_after(-1 if position is None else position)


class _Device:
    """The job of a `ClientProgram` on one device."""

    def __init__(self, shared: Round) -> None:
        self.round, self.run_graph = shared, shared.run_graph
        self.cursor, self.window = np.zeros(abi.CURSOR_WORDS, np.int64), shared.all_clients
        self.inputs = [*shared.inputs, shared.accumulators.schedule, self.cursor, *shared.stacks]
        if self.window is not None:
            self._set_window(self.window)

    def _set_window(self, window: Window) -> None:
        self.window = window
        self.cursor[abi.TABLE : abi.TABLE_STOP + 1] = address_of(window.table), window.start, window.stop

    def check_cancelled(self) -> None:
        if self.cursor.item(abi.FIRST) > self.round.last_wanted:
            raise _Cancelled

    def add_accumulator(self, index: int) -> list[Any]:
        compiled, accumulators = self.round.compiled, self.round.accumulators
        accumulators.memory[index] = memory = Memory(compiled.offsets[-1], compiled.program.options.guarded)
        accumulators.schedule[abi.ADDRESSES + index] = memory.address
        return []

    def fetch(self, position: int, stop: int) -> list[Any]:
        self.window = None  # The last clients' data is freed before the next ones' is made.
        self._set_window(self.round.prefetcher.fetch(position, stop))
        return []

    def objects(self, position: int, wanted: Sequence[int]) -> list[Any]:
        assert self.window is not None
        return [self.window.leaves[position - self.window.start][i] for i in wanted]

    def keep(self, position: int, values: Sequence[Any]) -> list[Any]:
        for kept, value in zip(self.round.lists, values):
            kept[position - self.round.shard.start] = value
        return []
