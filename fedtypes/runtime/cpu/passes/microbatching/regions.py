"""Chooses the statements of a block that gain from running on one microbatch after another."""

import enum
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.codegen.kernel_spec import kernel_spec
from fedtypes.runtime.cpu.ir.statements import Branch, Loop, Repeat, Statement, Store, loops_in, walk
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, replace_views, whole
from fedtypes.runtime.cpu.passes.microbatching.batch_axis import Batch, Loops, LoopSplit, follow_rows, sums_of
from fedtypes.runtime.passes.estimates import estimate_size

# In bytes. They are the same on every machine, since they decide the order of sums.
_LARGE_ROW, _MICROBATCH, _CACHED_WEIGHT = 1 << 14, 1 << 20, 1 << 19
# A convolution uses each weight this often for one row, or more. A dense layer needs a tile of rows instead.
_MANY_USES, _ROWS_FOR_DENSE = 16, 12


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


class Region:
    """A block's statements, sorted into those that run before, inside and after a loop over microbatches.

    Attributes:
        splits: The batch axis of each loop inside.
        sums: The buffers that are complete only after the last microbatch.
    """

    def __init__(self, batch: Batch, block: Sequence[Statement]) -> None:
        self.batch = batch
        self.splits: dict[Loop, LoopSplit] = {}
        self.sums: set[Buffer] = set()
        self._zones: dict[Statement, Zone] = {}
        self._inside, self._after = _Accesses(), _Accesses()
        self._has_late_effect = False
        self._late_symbols: set[Symbol] = set()  # They are bound or checked after the microbatches.
        self._loose: set[Loop] = set()  # They follow the inside, but take nothing from it.
        for statement in block:
            self._place(statement)
        self._sink_unneeded()

    def statements(self, zone: Zone) -> list[Statement]:
        return [statement for statement, own in self._zones.items() if own is zone]

    def _place(self, statement: Statement) -> None:
        follows_inside = self._inside.conflict_with(statement)
        if isinstance(statement, Loop) and self.splits and not (statement.contraction or follows_inside):
            self._loose.add(statement)
        if self._may_join(statement) and self._try_to_join(statement):
            return
        if follows_inside or self._must_wait(statement):
            self._delay(statement)
        else:
            self._zones[statement] = Zone.BEFORE

    def _delay(self, statement: Statement) -> None:
        self._zones[statement] = Zone.AFTER
        self._after.add(statement)
        self._has_late_effect |= not _only_computes(statement)
        self._late_symbols.update(statement.binds)
        if isinstance(statement, Branch):
            self._late_symbols |= dims.symbols(statement.condition)

    def _sink_unneeded(self) -> None:
        """Moves loops that the region does not need to after it, so that their outputs are not all live."""
        needed = _Accesses()
        for statement in reversed([s for s, zone in self._zones.items() if zone is not Zone.AFTER]):
            if (
                isinstance(statement, Loop)
                and statement in self._loose
                and not needed.conflict_with(statement)
            ):
                self._zones[statement] = Zone.AFTER
                self.splits.pop(statement, None)
                self.sums -= statement.writes
            else:
                needed.add(statement)

    def _may_join(self, statement: Statement) -> bool:
        if not _only_computes(statement):
            return False
        for loop in loops_in([statement]):
            if (split := self.batch.splits.get(loop)) is None or (
                loop is not statement and sums_of(loop, split)
            ):
                return False
            if not _pays(loop, split, self.batch.size):
                return False
        return True

    def _try_to_join(self, statement: Statement) -> bool:
        splits, epilogue = {loop: self.batch.splits[loop] for loop in loops_in([statement])}, None
        if isinstance(statement, Loop) and (split := splits[statement]).in_depth:
            statement, epilogue = _apart_from_epilogue(statement)
            splits = {statement: split}
        if self._must_wait(statement):
            return False
        self._zones[statement] = Zone.INSIDE
        self._inside.add(statement)
        self.splits |= splits
        self.sums.update(buffer for loop, split in splits.items() for buffer in sums_of(loop, split))
        if epilogue is not None:
            self._delay(epilogue)
        return True

    def _must_wait(self, statement: Statement) -> bool:
        if self._after.conflict_with(statement) or not self.sums.isdisjoint(
            statement.reads | statement.writes
        ):
            return True
        if not _only_computes(statement):
            return self._has_late_effect
        used = (inner.symbols for inner in walk([statement]) if isinstance(inner, Loop | Repeat))
        return bool(self._late_symbols) and not all(map(self._late_symbols.isdisjoint, used))

    def most_rows(self) -> int | None:
        """The rows in a microbatch, or None if microbatches would gain nothing."""
        size = self.batch.size
        axes = [(view, axis) for split in self.splits.values() for view, axis in split.axes.items()]
        strides = {view.buffer: axis.stride for view, axis in axes if view.buffer and axis.stride != 0}
        row = _row_bytes(strides, size)
        weights = [_weight(loop, split, size) for loop, split in self.splits.items() if loop.contraction]
        if row < _LARGE_ROW or not weights:
            return None
        least = 1 if all(is_repaid for _, is_repaid in weights) else _ROWS_FOR_DENSE
        # Each microbatch keeps its own sums until the end, and they should not outgrow its activations.
        sums = sum(map(_bytes, self.sums))
        rows = max(least, max(_MICROBATCH, sums, *(2 * weight for weight, _ in weights)) // row)
        return None if dims.never_negative(rows - size) else rows


class RegionFinder:
    """Finds regions in a block, and then in the parts that are left of it."""

    def __init__(self, block: Sequence[Statement]) -> None:
        self._batches = list(_batches(block))
        # For a batch and those of its loops that a part has. Other loops seldom change a region's length.
        self._lengths: dict[tuple[int, frozenset[Loop]], int] = {}

    def longest(self, part: Sequence[Statement]) -> tuple[Region, int] | None:
        """The region with the most loops, and the most rows that one of its microbatches should have."""
        loops = frozenset(loops_in(filter(_only_computes, part)))
        keys = [(i, loops.intersection(batch.splits)) for i, batch in enumerate(self._batches)]
        keys = [(i, own) for i, own in keys if any(loop.contraction for loop in own)]
        for key in keys:
            if key not in self._lengths:
                region = Region(self._batches[key[0]], part)
                self._lengths[key] = len(region.splits) if region.most_rows() else 0
        for i, _ in sorted(filter(self._lengths.get, keys), key=self._lengths.__getitem__, reverse=True):
            if most_rows := (region := Region(self._batches[i], part)).most_rows():
                return region, most_rows
        return None


def _batches(block: Sequence[Statement]) -> Iterator[Batch]:
    """Tries the first axis of each product, and the first of its sum, as the rows of a batch."""
    loops, tried = Loops.of(tuple(filter(_only_computes, block))), set[tuple[Loop, Dim]]()
    total = sum(map(_bytes, loops.users))
    for loop in (loop for loop in loops.order if loop.contraction):
        spec = kernel_spec(loop)
        assert spec is not None
        sizes = spec.sizes
        for axis in sorted({0, len(sizes) - spec.summed} - {len(sizes)}):
            if (loop, sizes[axis]) not in tried and total >= _LARGE_ROW * estimate_size(sizes[axis]):
                batch = follow_rows(loops, loop, dims.product(sizes[:axis]), sizes[axis])
                tried.update((found, batch.size) for found in batch.splits)
                if _row_bytes(batch.strides, batch.size) >= _LARGE_ROW and any(
                    found.contraction and _pays(found, split, batch.size)
                    for found, split in batch.splits.items()
                ):
                    yield batch


def _row_bytes(strides: Mapping[Buffer, Dim], size: Dim) -> int:
    """What one of `size` rows takes in these buffers."""
    return sum(
        estimate_size(stride if buffer.size is None else buffer.size // size) * buffer.dtype.itemsize
        for buffer, stride in strides.items()
    )


def _bytes(buffer: Buffer) -> int:
    return 0 if buffer.size is None else estimate_size(buffer.size) * buffer.dtype.itemsize


def _only_computes(statement: Statement) -> bool:
    """Whether it can neither fail, nor bind a symbol, nor call Python."""
    if isinstance(statement, Repeat):
        return all(map(_only_computes, statement.blocks[0]))
    return isinstance(statement, Loop)


def _pays(loop: Loop, split: LoopSplit, size: Dim) -> bool:
    """Whether it costs little to go through the loop's weight once for each microbatch."""
    weight, is_repaid = _weight(loop, split, size)
    return is_repaid or (not split.in_depth and weight <= _CACHED_WEIGHT)


def _weight(loop: Loop, split: LoopSplit, size: Dim) -> tuple[int, bool]:
    """The bytes that a product reads or writes again for each microbatch, and whether one row repays that."""
    if loop.contraction is None:
        return 0, True
    shared = [
        view for view in (loop.contraction.left, loop.contraction.right) if split.axes[view].stride == 0
    ]
    counts = [dims.product(count for count, stride in view.modes if stride != 0) for view in shared]
    elements = estimate_size(loop.count if split.in_depth else sum(counts))
    work = estimate_size(loop.count * loop.contraction.depth // size)
    return elements * loop.contraction.left.dtype.itemsize, work >= _MANY_USES * elements


def _apart_from_epilogue(loop: Loop) -> tuple[Loop, Loop]:
    """The product alone, and what follows from it."""
    assert loop.contraction is not None
    total = whole(Buffer(loop.contraction.left.dtype, loop.count), loop.count)
    values = replace_views([store.value for store in loop.stores], lambda view: view, product=total)
    stores = tuple(attrs.evolve(store, value=value) for store, value in zip(loop.stores, values))
    alone = attrs.evolve(loop, stores=(Store(total, Apply("product", total.dtype)),))
    return alone, Loop(loop.count, stores, loop.spans)
