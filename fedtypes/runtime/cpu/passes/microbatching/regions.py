"""Chooses the statements of a block that gain from running on one microbatch after another."""

import enum
from collections.abc import Iterable

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Symbol
from fedtypes.runtime.cpu.ir.analysis import estimate_bytes
from fedtypes.runtime.cpu.ir.statements import (
    Branch,
    Loop,
    Microbatches,
    Repeat,
    Statement,
    Store,
    loops_in,
    only_computes,
    walk,
)
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, replace_views, whole
from fedtypes.runtime.cpu.passes.microbatching.batch_axis import Batch, LoopSplit, sums_of
from fedtypes.runtime.cpu.passes.microbatching.cost import Demand, demand_of, pays

_LOOKAHEAD = 24  # A region ends after this many statements in a row that it cannot take.


class Zone(enum.Enum):
    """When a statement runs, as seen from the microbatches."""

    BEFORE, INSIDE, AFTER = range(3)


@attrs.define
class _Accesses:
    reads: set[Buffer] = attrs.field(factory=set)
    writes: set[Buffer] = attrs.field(factory=set)

    def add(self, statement: Statement) -> None:
        self.reads |= statement.reads
        self.writes |= statement.writes

    def conflict_with(self, statement: Statement) -> bool:
        return not (
            self.writes.isdisjoint(statement.reads)
            and self.writes.isdisjoint(statement.writes)
            and self.reads.isdisjoint(statement.writes)
        )


class Admission:
    """Tells which statements may join the microbatches of a batch. Many regions ask about the same ones."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._known: dict[Statement, Demand | None] = {}

    def demand(self, statement: Statement) -> Demand | None:
        """What the statement asks of a microbatch, if it can join."""
        if statement not in self._known:
            can_join = _can_join(self.batch, statement)
            self._known[statement] = demand_of(statement, self.batch) if can_join else None
        return self._known[statement]


class Region:
    """A block's statements, sorted into those that run before, inside and after a loop over microbatches.

    Attributes:
        length: How many of the block's first statements it has sorted.
        splits: The batch axis of each loop inside.
        sums: The buffers that are complete only after the last microbatch.
    """

    def __init__(self, admission: Admission, block: Iterable[Statement]) -> None:
        self._admission, self.batch, self.length = admission, admission.batch, 0
        self.splits: dict[Loop, LoopSplit] = {}
        self.sums: set[Buffer] = set()
        self._zones: dict[Statement, Zone] = {}
        self._inside, self._after = _Accesses(), _Accesses()
        self._has_late_effect = False
        self._late_symbols: set[Symbol] = set()  # They are bound or checked after the microbatches.
        self._independent: set[Loop] = set()  # They come after the inside begins, but take nothing from it.
        self._demands: dict[Statement, Demand] = {}
        self._demand, misses = Demand(), 0
        for statement in block:
            before = len(self.splits)
            self._place(statement)
            self.length, misses = self.length + 1, 0 if len(self.splits) > before else misses + 1
            if misses > _LOOKAHEAD:
                break
        self._sink_unneeded()

    def statements(self, zone: Zone) -> list[Statement]:
        return [statement for statement, own in self._zones.items() if own is zone]

    def _place(self, statement: Statement) -> None:
        follows_inside = self._inside.conflict_with(statement)
        if isinstance(statement, Loop) and self.splits and not follows_inside:
            self._independent.add(statement)
        demand = self._admission.demand(statement)
        if demand is not None and self._try_to_join(statement, demand):
            return
        if follows_inside or self._must_wait(statement):
            self._delay(statement)
        else:
            self._zones[statement] = Zone.BEFORE

    def _delay(self, statement: Statement) -> None:
        self._zones[statement] = Zone.AFTER
        self._after.add(statement)
        self._has_late_effect |= not only_computes(statement)
        self._late_symbols.update(statement.binds)
        if isinstance(statement, Branch):
            self._late_symbols |= dims.symbols(statement.condition)

    def _sink_unneeded(self) -> None:
        """Moves loops whose results the region does not need to after it.

        Otherwise the outputs of all independent loops would be live at once, and what a loop expands for a
        later one, as padding does, would take memory for the whole batch.
        """
        needed = _Accesses()
        for statement in reversed([s for s, zone in self._zones.items() if zone is not Zone.AFTER]):
            if (
                isinstance(statement, Loop)
                and not needed.conflict_with(statement)
                and self._may_sink(statement)
            ):
                self._zones[statement] = Zone.AFTER
                self._after.add(statement)
                self.splits.pop(statement, None)
                self.sums -= statement.writes
            else:
                needed.add(statement)

    def _may_sink(self, loop: Loop) -> bool:
        if loop in self._independent:
            return True
        is_read_later = self._zones[loop] is Zone.INSIDE and loop.writes <= self._after.reads
        return (
            is_read_later
            and not (loop.contraction and not loop.contraction.transform)
            and estimate_bytes(loop.writes) > estimate_bytes(loop.reads)
        )

    def _try_to_join(self, statement: Statement, own: Demand) -> bool:
        demand = self._demand + own
        if self.splits and not demand.is_feasible:
            return False
        splits, epilogue = {loop: self.batch.splits[loop] for loop in loops_in([statement])}, None
        if isinstance(statement, Loop) and (split := splits[statement]).in_depth:
            statement, epilogue = _split_epilogue(statement)
            splits = {statement: split}
        if self._must_wait(statement):
            return False
        self._demand, self._demands[statement] = demand, own
        self._zones[statement] = Zone.INSIDE
        self._inside.add(statement)
        self.splits |= splits
        self.sums.update(buffer for loop, split in splits.items() for buffer in sums_of(loop, split))
        if epilogue is not None:
            self._delay(epilogue)
        return True

    def _must_wait(self, statement: Statement) -> bool:
        uses_sum = not (self.sums.isdisjoint(statement.reads) and self.sums.isdisjoint(statement.writes))
        if uses_sum or self._after.conflict_with(statement):
            return True
        if not only_computes(statement):
            return self._has_late_effect
        used = (inner.symbols for inner in walk([statement]) if isinstance(inner, Loop | Repeat))
        return bool(self._late_symbols) and not all(map(self._late_symbols.isdisjoint, used))

    def most_rows(self) -> int | None:
        """The rows in a microbatch, or None if microbatches would gain nothing."""
        demand = sum(map(self._demands.__getitem__, self.statements(Zone.INSIDE)), Demand())
        is_useful = demand.is_large and (len(self.splits) > 1 or self.sums or demand.weights)
        return demand.rows if is_useful and not dims.never_negative(demand.rows - self.batch.size) else None


def _can_join(batch: Batch, statement: Statement) -> bool:
    """Whether the statement can run inside a loop over microbatches, at little cost."""
    return (
        not isinstance(statement, Microbatches)
        and only_computes(statement)
        and all(
            (split := batch.splits.get(loop)) is not None
            and (loop is statement or not sums_of(loop, split))
            and pays(loop, split, batch.size)
            for loop in loops_in([statement])
        )
    )


def _split_epilogue(loop: Loop) -> tuple[Loop, Loop]:
    """The product alone, and what follows from it."""
    assert loop.contraction is not None
    total = whole(Buffer(loop.contraction.left.dtype, loop.count), loop.count)
    values = replace_views([store.value for store in loop.stores], lambda view: view, product=total)
    stores = tuple(attrs.evolve(store, value=value) for store, value in zip(loop.stores, values))
    alone = attrs.evolve(loop, stores=(Store(total, Apply("product", total.dtype)),))
    return alone, Loop(loop.count, stores, loop.spans)
