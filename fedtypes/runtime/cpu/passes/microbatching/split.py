"""Runs a region of consecutive loops on one microbatch after another, where a row's activations are large.

What passes between the loops then stays in the cache, and a mesh's devices each take whole microbatches
without waiting for one another. A sum over the batch becomes a sum for each microbatch, and then a sum of
those. Microbatches depend on sizes alone, so the bits do not depend on the mesh.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.codegen.kernel_spec import kernel_spec
from fedtypes.runtime.cpu.ir.analysis import estimate_bytes
from fedtypes.runtime.cpu.ir.statements import (
    Loop,
    Microbatches,
    Statement,
    Store,
    loops_in,
    only_computes,
    with_blocks,
)
from fedtypes.runtime.cpu.ir.views import Buffer, View, whole
from fedtypes.runtime.cpu.passes.microbatching.batch_axis import (
    Batch,
    Loops,
    Microbatch,
    follow_rows,
    sums_of,
)
from fedtypes.runtime.cpu.passes.microbatching.cost import LARGE_ROW, row_bytes
from fedtypes.runtime.cpu.passes.microbatching.regions import Admission, Region, Zone
from fedtypes.runtime.passes.estimates import estimate_size


def microbatch(block: Sequence[Statement], outside: frozenset[Buffer] = frozenset()) -> list[Statement]:
    """`outside` has the buffers that statements outside the block use."""
    admissions, uses = list(map(Admission, _find_batches(block))), _count_uses(block)
    done, pending = list[Statement](), collections.deque(block)
    rejected: set[tuple[int, Statement]] = set()  # Each is inside a region that was found to gain nothing.
    while pending:
        regions = []
        for i, admission in enumerate(admissions):
            if (i, pending[0]) not in rejected and admission.demand(pending[0]) is not None:
                if (region := Region(admission, pending)).most_rows():
                    regions.append(region)
                else:
                    rejected.update((i, statement) for statement in region.statements(Zone.INSIDE))
        if not regions:
            statement = pending.popleft()
            done.append(
                _within(statement, outside.union(b for b in _used_by([statement]) if uses[b] > 1))
                if statement.blocks
                else statement
            )
            continue
        region = max(regions, key=lambda region: len(region.splits))
        before, inside, after = map(region.statements, Zone)
        uses.subtract(_count_uses(pending.popleft() for _ in range(region.length)))
        uses.update(_count_uses([*before, *after]))
        private = frozenset(buffer for buffer in _used_by(inside) - outside if not uses[buffer])
        most_rows = region.most_rows() or 1
        made = _microbatched(region, most_rows, _scratch(region.batch, most_rows, private))
        uses.update(_count_uses(made))
        pending.extendleft(reversed([*before, *made, *after]))
    return done


def _used_by(statements: Iterable[Statement]) -> frozenset[Buffer]:
    return frozenset().union(*(s.reads | s.writes for s in statements))


def _count_uses(statements: Iterable[Statement]) -> collections.Counter[Buffer]:
    return collections.Counter(buffer for s in statements for buffer in s.reads | s.writes)


def _within(statement: Statement, outside: frozenset[Buffer]) -> Statement:
    def microbatched(inner: Sequence[Statement]) -> list[Statement]:
        others = (other for sibling in statement.blocks if sibling is not inner for other in sibling)
        return microbatch(inner, outside | _used_by(others))

    has_product = any(loop.contraction for loop in loops_in([statement]))
    return with_blocks(statement, microbatched) if has_product else statement


def _find_batches(block: Sequence[Statement]) -> Iterator[Batch]:
    """Tries the first axis of each product, and the first of its sum, as the rows of a batch.

    Where some of those have unknown sizes, the others are most likely the axes of weights.
    """
    loops, tried = Loops.of(tuple(filter(only_computes, block))), set[tuple[Loop, Dim]]()
    seeds = [(loop, *axis) for loop in loops.order if loop.contraction for axis in _leading_axes(loop)]
    total = estimate_bytes(loops.users)
    for loop, passes, size in [seed for seed in seeds if not isinstance(seed[2], int)] or seeds:
        if (loop, size) not in tried and total >= LARGE_ROW * estimate_size(size):
            batch = follow_rows(loops, loop, passes, size)
            tried.update((found, size) for found in batch.splits)
            if row_bytes(batch.strides, size) >= LARGE_ROW:
                yield batch


def _leading_axes(loop: Loop) -> Iterator[tuple[Dim, Dim]]:
    """The size of each, after that of the axes before it. A batch counts without what has merged with it."""
    spec = kernel_spec(loop)
    assert spec is not None
    for axis in sorted({0, len(spec.sizes) - spec.summed} - {len(spec.sizes)}):
        size = spec.sizes[axis]
        merged = 1 if isinstance(size, int) else math.gcd(*(factor for _, factor in dims.terms(size)))
        yield dims.product(spec.sizes[:axis]), size // merged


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
    return [
        Microbatches(size, count, index, first, rows, most_rows, frozenset(scratch.values()), (body,)),
        *totals,
    ]
