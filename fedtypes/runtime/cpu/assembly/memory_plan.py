"""Puts each buffer into an arena, in which buffers whose live ranges do not overlap share memory.

Buffers of known or bounded sizes have one arena for the whole program. The others, such as the activations of
a batch, have arenas that are laid out when the data arrives, and large temporaries among them go there too.
"""

from __future__ import annotations

import collections
import math

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.assembly.liveness import live_ranges, may_overwrite, operands
from fedtypes.runtime.cpu.ir.statements import Alias, Block, Microbatches, Statement
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.cpu.native.abi import ALIGNMENT
from fedtypes.runtime.cpu.vm.allocator import lay_out
from fedtypes.runtime.cpu.vm.memory import round_up
from fedtypes.runtime.cpu.vm.program import Options
from fedtypes.runtime.passes.estimates import estimate_size

# From this many bytes for each unit of an unknown size, rounding them up wastes little.
_WIDE = 8 * ALIGNMENT
_LARGE = 1 << 16  # In bytes.


@attrs.define(eq=False)
class Arena:
    """The places of some buffers, in the order of their first uses.

    Attributes:
        unit: That of its first place.
        slot: If it is laid out at run time, which memory it takes over from earlier arenas.
    """

    unit: Dim
    slot: int | None = None
    places: list[Place] = attrs.field(factory=list)
    in_use: int = 0

    def take(self, unit: Dim, length: int) -> Place:
        self.in_use += 1
        self.places.append(place := Place(self, unit, length))
        return place

    def release(self, place: Place) -> None:
        self.in_use, place.until = self.in_use - 1, len(self.places)

    def close(self) -> Dim:
        """Gives each place its offset, where all have one unit. Returns the bytes that they take."""
        starts, size = lay_out((place.length, place.until) for place in self.places)
        for place, start in zip(self.places, starts):
            place.offset = self.unit * start
        return self.unit * size


@attrs.define(eq=False)
class Place:
    """`length` units of `unit` bytes each. They are free again for the arena's place of the index `until`."""

    arena: Arena
    unit: Dim
    length: int
    until: int = -1
    offset: Dim = 0


@attrs.frozen
class ThreadScratch:
    """The memory of microbatches that run at once. Each thread has `stride` bytes of it.

    Attributes:
        sizes: The bytes of each arena there, in order.
    """

    buffer: Buffer
    stride: Dim
    sizes: dict[Arena, Dim]


def _in_units(size: Dim) -> tuple[Dim, int]:
    """A number of bytes as a unit and a length, such that every offset is aligned."""
    # A size with a bound near its estimate, such as a microbatch's, shares the memory of the known ones.
    if (most := dims.bounds(size)[1]) <= 2 * estimate_size(size):
        return 1, max(ALIGNMENT, round_up(int(most)))
    factor = math.gcd(*(coefficient for _, coefficient in dims.terms(size)))
    if factor >= _WIDE:
        return size // factor, round_up(factor)
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, 1


def _degree(size: Dim) -> int:
    """The most unknown sizes that are multiplied in it."""

    def of(atom: dims.Atom) -> int:
        return max(_degree(atom.left), _degree(atom.right)) if isinstance(atom, dims.Call) else 1

    return max((sum(map(of, monomial)) for monomial, _ in dims.terms(size)), default=0)


def _can_hold(arena: Arena, unit: Dim) -> bool:
    """Whether the unit is known when the arena opens. A square might be huge, in a branch that never runs."""
    return unit == arena.unit or (
        dims.symbols(unit) <= dims.symbols(arena.unit) and _degree(unit) <= _degree(arena.unit)
    )


class MemoryPlan:
    """
    Attributes:
        born: For each statement, the buffers that need their addresses from there on.
        opened: For each statement, the arenas of unknown size that need memory from there on.
        static: The bytes of each arena of known size.
    """

    def __init__(self, block: Block, options: Options) -> None:
        self.places: dict[Buffer, Place] = {}
        self.born: dict[Statement, list[Buffer]] = collections.defaultdict(list)
        self.opened: dict[Statement, list[Arena]] = collections.defaultdict(list)
        self.scratch: dict[Microbatches, ThreadScratch] = {}
        self._options, self._placed = options, set[Buffer]()
        self._static, self._open = list[Arena](), list[Arena]()
        self._slots, self._free_slots = 0, list[int]()
        self._in_threads: dict[Dim, Arena] | None = None
        self._plan(block)
        self.static = {arena: estimate_size(arena.close()) for arena in self._static}

    def _plan(self, block: Block) -> None:
        for statement, (born, dead) in zip(block, live_ranges(block, self._placed)):
            donors = set(dead).difference(born)
            for buffer in born:
                free = operands(statement, buffer) & donors
                donor = next((x for x in free if may_overwrite(statement, x, buffer)), None)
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
        """A forked thread cannot return to Python, so it has an arena for each unit, laid out now."""
        self._in_threads = {}
        self._plan(statement.blocks[0])
        sizes, self._in_threads = {arena: arena.close() for arena in self._in_threads.values()}, None
        stride: Dim = sum(sizes.values())
        buffer = Buffer(np.dtype(np.uint8), self._options.threads * stride)
        self._allocate(buffer, statement)
        self.born[statement].append(buffer)
        self.scratch[statement] = ThreadScratch(buffer, stride, sizes)
        return buffer

    def _allocate(self, buffer: Buffer, statement: Statement) -> None:
        assert buffer.size is not None
        size = buffer.size * buffer.dtype.itemsize
        unit, length = _in_units(size)
        if self._in_threads is not None:
            arena = self._in_threads.setdefault(unit, Arena(unit))
        elif self._options.guarded:
            arena, unit, length = self._new_arena(size, statement), size, 1
        else:
            arena = self._find_arena(unit, length) or self._new_arena(unit, statement)
        self.places[buffer] = arena.take(unit, length)

    def _find_arena(self, unit: Dim, length: int) -> Arena | None:
        if isinstance(unit, int):
            return next(reversed(self._open if self._open and length >= _LARGE else self._static), None)
        return next((arena for arena in reversed(self._open) if _can_hold(arena, unit)), None)

    def _new_arena(self, unit: Dim, statement: Statement) -> Arena:
        if isinstance(unit, int):
            self._static.append(arena := Arena(unit))
            return arena
        self._slots += not self._free_slots
        self._open.append(arena := Arena(unit, self._free_slots.pop() if self._free_slots else self._slots))
        self.opened[statement].append(arena)
        return arena

    def _release(self, place: Place) -> None:
        arena = place.arena
        arena.release(place)
        # Its unknown size may have another value by the time of its next buffer, so it starts anew there.
        if arena.slot is not None and not arena.in_use and not self._options.guarded:
            self._open.remove(arena)
            self._free_slots.append(arena.slot)
