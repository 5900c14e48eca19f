"""Gives each buffer an offset in an arena. Buffers whose live ranges do not overlap share memory.

Buffers of known or bounded sizes have one arena. Those whose sizes are multiples of one unknown size, such as
the activations of a batch, have another, whose offsets are multiples of that size too.
"""

from __future__ import annotations

import bisect
import collections
import math

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.assembly.liveness import live_ranges, may_overwrite
from fedtypes.runtime.cpu.ir.statements import Alias, Block, Loop, Microbatches, Statement
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.cpu.native.abi import ALIGNMENT
from fedtypes.runtime.cpu.vm.memory import round_up
from fedtypes.runtime.cpu.vm.program import Options
from fedtypes.runtime.passes.estimates import estimate_size

# From this many bytes for each unit of an unknown size, rounding them up wastes little.
_LEAST_ROUNDED = 8 * ALIGNMENT


@attrs.define(eq=False)
class Arena:
    """`size` units of `unit` bytes each. An arena with a `slot` takes its memory over from earlier ones."""

    unit: Dim
    slot: int | None = None
    size: int = 0
    in_use: int = 0
    _holes: list[tuple[int, int]] = attrs.field(factory=list)  # Their starts and ends, in order.

    @property
    def static_bytes(self) -> int:
        assert isinstance(self.unit, int)
        return self.unit * self.size

    def take(self, length: int) -> int:
        """The offset of the smallest hole that fits, or else of new room at the end."""
        self.in_use += 1
        if fits := [(end - start, i) for i, (start, end) in enumerate(self._holes) if end - start >= length]:
            start, end = self._holes[i := min(fits)[1]]
            self._holes[i : i + 1] = [(start + length, end)] * (start + length < end)
            return start
        start = self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.size else self.size
        self.size = start + length
        return start

    def release(self, start: int, end: int) -> None:
        self.in_use -= 1
        first = last = bisect.bisect(self._holes, (start, end))
        if first and self._holes[first - 1][1] == start:
            start = self._holes[first := first - 1][0]
        if last < len(self._holes) and self._holes[last][0] == end:
            end, last = self._holes[last][1], last + 1
        self._holes[first:last] = [(start, end)]


@attrs.frozen
class Place:
    """The units from `start` to `end` of an arena."""

    arena: Arena
    start: int
    end: int


@attrs.frozen
class ThreadScratch:
    """The memory of microbatches that run at once. Each thread has `stride` bytes of it, for the `arenas`."""

    buffer: Buffer
    stride: Dim
    arenas: tuple[Arena, ...]


def _in_units(size: Dim) -> tuple[Dim, int]:
    """A number of bytes as a unit and a length, such that every offset is aligned."""
    # A size with a bound near its estimate, such as a microbatch's, shares the memory of the known ones.
    if (most := dims.bounds(size)[1]) <= 2 * estimate_size(size):
        return 1, max(ALIGNMENT, round_up(int(most)))
    factor = math.gcd(*(coefficient for _, coefficient in dims.terms(size)))
    if factor >= _LEAST_ROUNDED:
        return size // factor, round_up(factor)
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, 1


class MemoryPlan:
    """Places the buffers of a block, in one walk over its statements.

    Attributes:
        born: For each statement, the buffers that need their addresses from there on.
        opened: For each statement, the arenas of unknown size that need memory from there on.
    """

    def __init__(self, block: Block, options: Options) -> None:
        self.places: dict[Buffer, Place] = {}
        self.born: dict[Statement, list[Buffer]] = collections.defaultdict(list)
        self.opened: dict[Statement, list[Arena]] = collections.defaultdict(list)
        self.scratch: dict[Microbatches, ThreadScratch] = {}
        self._options, self._placed, self._slots = options, set[Buffer](), 0
        self._arenas: dict[Dim, Arena] = {}
        self._free_slots: dict[int, list[int]] = collections.defaultdict(list)
        self._in_threads = False
        self._plan(block)

    def _plan(self, block: Block) -> None:
        for statement, (born, dead) in zip(block, live_ranges(block, self._placed)):
            donors = [x for x in dead if x not in born] if isinstance(statement, Loop) else []
            for buffer in born:
                donor = next((x for x in donors if may_overwrite(statement, x, buffer)), None)
                if donor is None:
                    self._allocate(buffer, statement)
                else:
                    self.places[buffer] = self.places[donor]
                    dead.remove(donor)
                    donors.remove(donor)
                self.born[statement].append(buffer)
            self._placed.update([statement.buffer] if isinstance(statement, Alias) else [], born)
            if isinstance(statement, Microbatches) and self._options.threads > 1:
                dead.append(self._plan_threads(statement))
            else:
                for inner in statement.blocks:
                    self._plan(inner)
            for buffer in dead:
                self._release(self.places[buffer])

    def _plan_threads(self, statement: Microbatches) -> Buffer:
        outer, self._arenas, self._in_threads = self._arenas, {}, True
        self._plan(statement.blocks[0])
        arenas, self._arenas, self._in_threads = tuple(self._arenas.values()), outer, False
        stride: Dim = sum(arena.unit * arena.size for arena in arenas)
        buffer = Buffer(np.dtype(np.uint8), self._options.threads * stride)
        self._allocate(buffer, statement)
        self.born[statement].append(buffer)
        self.scratch[statement] = ThreadScratch(buffer, stride, arenas)
        return buffer

    def _allocate(self, buffer: Buffer, statement: Statement) -> None:
        assert buffer.size is not None
        size = buffer.size * buffer.dtype.itemsize
        is_alone = self._options.guarded and not self._in_threads
        unit, length = (size, 1) if is_alone else _in_units(size)
        if is_alone or (arena := self._arenas.get(unit)) is None:
            arena = Arena(unit)
            self._arenas.update({} if is_alone else {unit: arena})
            if not isinstance(unit, int) and not self._in_threads:
                arena.slot = self._take_slot(unit)
                self.opened[statement].append(arena)
        start = arena.take(length)
        self.places[buffer] = Place(arena, start, start + length)

    def _take_slot(self, unit: Dim) -> int:
        if free := self._free_slots[_size_class(unit)]:
            return free.pop()
        self._slots += 1
        return self._slots

    def _release(self, place: Place) -> None:
        arena = place.arena
        arena.release(place.start, place.end)
        # Its unknown size may have another value by the time of its next buffer, so it starts anew there.
        if arena.slot is not None and not arena.in_use and not self._options.guarded:
            del self._arenas[arena.unit]
            self._free_slots[_size_class(arena.unit)].append(arena.slot)


def _size_class(unit: Dim) -> int:
    """A slot is reused only by an arena of about the same size, so that small ones do not grow large."""
    return estimate_size(unit).bit_length()
