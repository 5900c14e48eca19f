"""Runs a region of consecutive loops on one microbatch after another, where a row's activations are large.

What passes between the loops then stays in the cache, and a mesh's devices each take whole microbatches
without waiting for one another. A sum over the batch becomes a sum for each microbatch, and then a sum of
those. Microbatches depend on sizes alone, so the bits do not depend on the mesh.
"""

from collections.abc import Mapping, Sequence

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.ir.statements import Loop, Microbatches, Statement, Store, loops_in, with_blocks
from fedtypes.runtime.cpu.ir.views import Buffer, View, whole
from fedtypes.runtime.cpu.passes.microbatching.batch_axis import Batch, Microbatch, sums_of
from fedtypes.runtime.cpu.passes.microbatching.regions import Region, RegionFinder, Zone


def microbatch(block: Sequence[Statement], outside: frozenset[Buffer] = frozenset()) -> list[Statement]:
    """`outside` has the buffers that statements outside the block use."""
    finder, done, pending = RegionFinder(block), list[Statement](), [(block, outside)]
    while pending:
        part, outside = pending.pop()
        if (found := finder.longest(part)) is None:
            done += [_within(s, part, outside) if s.blocks else s for s in part]
            continue
        region, most_rows = found
        before, inside, after = (_used_by(region.statements(zone)) for zone in Zone)
        scratch = _scratch(region.batch, most_rows, inside - outside - before - after)
        pending += [
            (region.statements(Zone.AFTER), outside | before | inside),
            (_microbatched(region, most_rows, scratch), outside | before | after),
            (region.statements(Zone.BEFORE), outside | inside | after),
        ]
    return done


def _used_by(statements: Sequence[Statement]) -> frozenset[Buffer]:
    return frozenset().union(*(s.reads for s in statements), *(s.writes for s in statements))


def _within(statement: Statement, block: Sequence[Statement], outside: frozenset[Buffer]) -> Statement:
    def microbatched(inner: Sequence[Statement]) -> list[Statement]:
        others = [other for other in block if other is not statement]
        others += [other for sibling in statement.blocks if sibling is not inner for other in sibling]
        return microbatch(inner, outside | _used_by(others))

    has_product = any(loop.contraction for loop in loops_in([statement]))
    return with_blocks(statement, microbatched) if has_product else statement


def _scratch(batch: Batch, most_rows: int, private: frozenset[Buffer]) -> dict[Buffer, Buffer]:
    """For each `private` buffer that has rows, one with room for those of a microbatch."""
    found = {}
    for buffer in private & batch.strides.keys():
        stride = batch.strides[buffer]
        if buffer.size is not None and (passes := dims.divide(buffer.size, batch.size * stride)) is not None:
            # A row of unknown size may be far larger than was assumed, so it gets no more room than it uses.
            row = passes * stride
            rows = most_rows if isinstance(row, int) else dims.minimum(most_rows, batch.size)
            found[buffer] = attrs.evolve(buffer, size=rows * row)
    return found


def _microbatch_count(size: Dim, most_rows: int) -> Dim:
    """An even number unless one is enough, so that two devices finish together."""
    needed, even = (size + most_rows - 1) // most_rows, 2 * ((size + 2 * most_rows - 1) // (2 * most_rows))
    return dims.minimum(size, dims.minimum(even, dims.maximum(1, 2 * needed - 1)))


def _microbatched(region: Region, most_rows: int, scratch: Mapping[Buffer, Buffer]) -> list[Statement]:
    """The microbatches, and the loops that add up their sums."""
    index, first, rows, size = Symbol(), Symbol(), Symbol(), region.batch.size
    count, microbatch = (
        _microbatch_count(size, most_rows),
        Microbatch(size, dims.of(first), dims.of(rows), scratch),
    )
    totals: list[Statement] = []

    def for_each_microbatch(store: Store, loop: Loop) -> Store:
        total = store.target.buffer
        assert total is not None and total.size is not None
        parts = whole(Buffer(total.dtype, count * total.size), count * total.size)
        target = View(total, total.dtype, 0, ((count, 0), (total.size, 1)))
        totals.append(Loop(count * total.size, (Store(target, parts, store.combine or "sum"),), loop.spans))
        own = attrs.evolve(store.target, buffer=parts.buffer, offset=dims.of(index) * total.size)
        return attrs.evolve(store, target=own)

    def narrowed(statement: Statement) -> Statement:
        if not isinstance(statement, Loop):
            return with_blocks(statement, lambda block: map(narrowed, block))
        split = region.splits[statement]
        loop, sums = microbatch.loop(statement, split), sums_of(statement, split)
        stores = (for_each_microbatch(s, loop) if s.target.buffer in sums else s for s in loop.stores)
        return attrs.evolve(loop, stores=tuple(stores))

    body = tuple(map(narrowed, region.statements(Zone.INSIDE)))
    return [Microbatches(size, count, index, first, rows, frozenset(scratch.values()), (body,)), *totals]
