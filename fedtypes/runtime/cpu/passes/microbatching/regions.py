"""Chooses the statements of a block that gain from running on one chunk of a batch after another."""

import enum
from collections.abc import Iterator, Sequence

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.codegen.kernel_spec import describe, estimate_size
from fedtypes.runtime.cpu.ir.statements import Branch, Loop, Repeat, Statement, Store, loops_in, walk
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, replace_views, whole
from fedtypes.runtime.cpu.passes.microbatching.batch_axis import Batch, Cut, Loops, follow_rows, sums_of

# In bytes. They are the same on every machine, since they decide the order of sums.
_LARGE_ROW, _CHUNK, _CACHED_WEIGHT = 1 << 14, 1 << 20, 1 << 19
# A convolution uses each weight this often for one row, or more. A dense layer needs a tile of rows instead.
_MANY_USES, _ROWS_FOR_DENSE = 16, 12


class Zone(enum.Enum):
    """When a statement runs, as seen from the chunks."""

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


class Stretch:
    """A block's statements, sorted into zones. The first that can be chunked begins the inside.

    Attributes:
        cuts: That of each loop inside.
        sums: The buffers that are complete only after the last chunk.
    """

    def __init__(self, batch: Batch, block: Sequence[Statement]) -> None:
        self.batch = batch
        self.cuts: dict[Loop, Cut] = {}
        self.sums: set[Buffer] = set()
        self._zones: dict[Statement, Zone] = {}
        self._inside, self._after = _Accesses(), _Accesses()
        self._has_late_effect = False
        self._late_symbols: set[Symbol] = set()  # They are bound or checked after the chunks.
        self._loose: set[Loop] = set()  # They follow the inside, but take nothing from it.
        for statement in block:
            self._place(statement)
        self._put_back_what_is_not_needed_yet()

    def statements(self, zone: Zone) -> list[Statement]:
        return [statement for statement, own in self._zones.items() if own is zone]

    def _place(self, statement: Statement) -> None:
        follows_inside = self._inside.conflict_with(statement)
        if isinstance(statement, Loop) and self.cuts and not (statement.factors or follows_inside):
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

    def _put_back_what_is_not_needed_yet(self) -> None:
        """The paddings of all later layers, say, would otherwise hold memory at once."""
        needed = _Accesses()
        for statement in reversed([s for s, zone in self._zones.items() if zone is not Zone.AFTER]):
            if (
                isinstance(statement, Loop)
                and statement in self._loose
                and not needed.conflict_with(statement)
            ):
                self._zones[statement] = Zone.AFTER
                self.cuts.pop(statement, None)
                self.sums -= statement.writes
            else:
                needed.add(statement)

    def _may_join(self, statement: Statement) -> bool:
        if not _only_computes(statement):
            return False
        for loop in loops_in([statement]):
            if (cut := self.batch.cuts.get(loop)) is None or (loop is not statement and sums_of(loop, cut)):
                return False
            if not _pays(loop, cut, self.batch.size):
                return False
        return True

    def _try_to_join(self, statement: Statement) -> bool:
        cuts, epilogue = {loop: self.batch.cuts[loop] for loop in loops_in([statement])}, None
        if isinstance(statement, Loop) and (cut := cuts[statement]).in_depth:
            statement, epilogue = _apart_from_epilogue(statement)
            cuts = {statement: cut}
        if self._must_wait(statement):
            return False
        self._zones[statement] = Zone.INSIDE
        self._inside.add(statement)
        self.cuts |= cuts
        self.sums.update(buffer for loop, cut in cuts.items() for buffer in sums_of(loop, cut))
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
        """The rows in a chunk, or None if chunks would gain nothing."""
        size = self.batch.size
        paths = [(view, path) for cut in self.cuts.values() for view, path in cut.paths.items()]
        strides = {view.buffer: path.stride for view, path in paths if view.buffer and path.stride != 0}
        row = sum(
            estimate_size(stride if buffer.size is None else buffer.size // size) * buffer.dtype.itemsize
            for buffer, stride in strides.items()
        )
        weights = [_weight(loop, cut, size) for loop, cut in self.cuts.items() if loop.factors]
        if row < _LARGE_ROW or not weights:
            return None
        least = 1 if all(is_repaid for _, is_repaid in weights) else _ROWS_FOR_DENSE
        # Each chunk keeps its own sums until the end, and they should not outgrow its activations.
        sums = sum(map(_bytes, self.sums))
        rows = max(least, max(_CHUNK, sums, *(2 * weight for weight, _ in weights)) // row)
        return None if dims.never_negative(rows - size) else rows


class StretchFinder:
    """Finds stretches in a block, and then in the pieces that are left of it."""

    def __init__(self, block: Sequence[Statement]) -> None:
        self._batches = list(_batches(block))
        # For a batch and those of its loops that a piece has. Other loops seldom change a stretch's length.
        self._lengths: dict[tuple[int, frozenset[Loop]], int] = {}

    def longest(self, piece: Sequence[Statement]) -> tuple[Stretch, int] | None:
        """It comes with the most rows that a chunk should have."""
        loops = frozenset(loops_in(filter(_only_computes, piece)))
        keys = [(i, loops.intersection(batch.cuts)) for i, batch in enumerate(self._batches)]
        keys = [(i, own) for i, own in keys if any(loop.factors for loop in own)]
        for key in keys:
            if key not in self._lengths:
                stretch = Stretch(self._batches[key[0]], piece)
                self._lengths[key] = len(stretch.cuts) if stretch.most_rows() else 0
        for i, _ in sorted(filter(self._lengths.get, keys), key=self._lengths.__getitem__, reverse=True):
            if most_rows := (stretch := Stretch(self._batches[i], piece)).most_rows():
                return stretch, most_rows
        return None


def _batches(block: Sequence[Statement]) -> Iterator[Batch]:
    """Tries the first axis of each product, and the first of its sum, as the rows of a batch."""
    loops, tried = Loops.of(tuple(filter(_only_computes, block))), set[tuple[Loop, Dim]]()
    total = sum(map(_bytes, loops.users))
    for loop in (loop for loop in loops.order if loop.factors):
        described = describe(loop)
        assert described is not None
        sizes = described.sizes
        for axis in sorted({0, len(sizes) - described.summed} - {len(sizes)}):
            if (loop, sizes[axis]) not in tried and total >= _LARGE_ROW * estimate_size(sizes[axis]):
                batch = follow_rows(loops, loop, dims.product(sizes[:axis]), sizes[axis])
                tried.update((found, batch.size) for found in batch.cuts)
                if any(found.factors and _pays(found, cut, batch.size) for found, cut in batch.cuts.items()):
                    yield batch


def _bytes(buffer: Buffer) -> int:
    return 0 if buffer.size is None else estimate_size(buffer.size) * buffer.dtype.itemsize


def _only_computes(statement: Statement) -> bool:
    """Whether it can neither fail, nor bind a symbol, nor call Python."""
    if isinstance(statement, Repeat):
        return all(map(_only_computes, statement.blocks[0]))
    return isinstance(statement, Loop)


def _pays(loop: Loop, cut: Cut, size: Dim) -> bool:
    """Whether it costs little to go through the loop's weight once for each chunk."""
    weight, is_repaid = _weight(loop, cut, size)
    return is_repaid or (not cut.in_depth and weight <= _CACHED_WEIGHT)


def _weight(loop: Loop, cut: Cut, size: Dim) -> tuple[int, bool]:
    """The bytes that a product reads or writes again for each chunk, and whether one row repays that."""
    if loop.factors is None:
        return 0, True
    shared = [view for view in (loop.factors.left, loop.factors.right) if cut.paths[view].stride == 0]
    counts = [dims.product(count for count, stride in view.modes if stride != 0) for view in shared]
    elements = estimate_size(loop.count if cut.in_depth else sum(counts))
    work = estimate_size(loop.count * loop.factors.depth // size)
    return elements * loop.factors.left.dtype.itemsize, work >= _MANY_USES * elements


def _apart_from_epilogue(loop: Loop) -> tuple[Loop, Loop]:
    """The product alone, and what follows from it."""
    assert loop.factors is not None
    total = whole(Buffer(loop.factors.left.dtype, loop.count), loop.count)
    values = replace_views([store.value for store in loop.stores], lambda view: view, product=total)
    stores = tuple(attrs.evolve(store, value=value) for store, value in zip(loop.stores, values))
    alone = attrs.evolve(loop, stores=(Store(total, Apply("product", total.dtype)),))
    return alone, Loop(loop.count, stores, loop.spans)
