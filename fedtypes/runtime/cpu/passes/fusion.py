"""Merges loops over the same elements, so that what passes between them stays in registers."""

from collections.abc import Iterator, Sequence

from fedtypes.runtime.cpu.codegen import tiling
from fedtypes.runtime.cpu.codegen.elementwise import COSTLY
from fedtypes.runtime.cpu.codegen.kernel_spec import KernelSpec, kernel_spec
from fedtypes.runtime.cpu.codegen.loops import axis_cost, vector_axis
from fedtypes.runtime.cpu.codegen.transposition import transposed_runs
from fedtypes.runtime.cpu.ir.statements import Block, Loop, Statement, Store, with_blocks
from fedtypes.runtime.cpu.ir.views import Apply, replace_views
from fedtypes.runtime.cpu.native.target import Target

_SEARCH_WINDOW = 200  # How many statements back a partner is sought.
_MOST_ARRAYS, _MOST_TERMS = 28, 120
_MOST_EPILOGUE_TERMS = 28  # A product's tile repeats them for each of its registers.
_TRANSPOSITION_COST = 0.5  # In the units of `axis_cost`.
_REFERENCE = Target(lanes=16, registers=32, fused=True, masks=True)  # All machines fuse as for this one.


def fuse(block: Block) -> list[Statement]:
    done: list[Statement] = []
    for statement in block:
        done.append(with_blocks(statement, fuse))
        position: int | None = len(done) - 1
        while position is not None:
            position = _merge_backwards(done, position)
    return done


def _merge_backwards(done: list[Statement], position: int) -> int | None:
    """Merges the statement at `position` with an earlier one, if it can, and says where the result is."""
    later = done[position]
    if not isinstance(later, Loop) or later.commit:
        return None
    for index, earlier in _partners(done, position, later):
        if not _has_room(earlier, later):
            continue
        between = done[index + 1 : position]
        # Sinking the earlier one is preferred: an update then follows all readers of the old weights.
        sinks = _may_cross(earlier, between)
        hoists = (
            not sinks
            and _may_cross(later, between)
            and not any(later.symbols.intersection(s.binds) for s in between)
        )
        if (sinks or hoists) and (merged := _merged(earlier, later)) is not None:
            done[position if sinks else index] = merged
            del done[index if sinks else position]
            return position - 1 if sinks else index
    return None


def _partners(done: Sequence[Statement], position: int, later: Loop) -> Iterator[tuple[int, Loop]]:
    """First the loops that make what it reads, and then those that read the same."""
    count, reads, others = later.count, later.reads, []
    for i in range(position - 1, max(-1, position - _SEARCH_WINDOW), -1):
        if isinstance(loop := done[i], Loop) and loop.count == count and not loop.commit:
            if not reads.isdisjoint(loop.writes):
                yield i, loop
            elif not loop.contraction:
                others.append((i, loop))
    if later.contraction:
        return
    shared = {view for view in later.loads if view.buffer is not None and not view.is_uniform}
    for i, loop in others:
        # Buffers are quicker to compare than views.
        if count == 1 or (not reads.isdisjoint(loop.reads) and not shared.isdisjoint(loop.loads)):
            yield i, loop


def _has_room(earlier: Loop, later: Loop) -> bool:
    """Rules out a full loop before the costlier checks, which a long run of like loops would repeat."""
    new = len(later.reads - earlier.reads - earlier.writes - later.writes - later.factor_buffers)
    return len(earlier.loads) + new + len(earlier.stores) + len(later.stores) <= _MOST_ARRAYS


def _may_cross(loop: Loop, others: Sequence[Statement]) -> bool:
    writes, guarded = loop.writes, loop.reads.union(x for x in loop.writes if not x.in_parts)
    return all(writes.isdisjoint(other.reads) and guarded.isdisjoint(other.writes) for other in others)


def _merged(earlier: Loop, later: Loop) -> Loop | None:
    stores, factors = earlier.stores + later.stores, earlier.contraction or later.contraction
    patterns = {tuple((size, stride == 0) for size, stride in s.target.modes) for s in stores if s.combine}
    if len(patterns) > 1 or (factors and patterns) or any(store.adds for store in earlier.stores):
        return None
    if any(store.adds for store in later.stores) and not earlier.contraction:
        return None
    if (
        (earlier.contraction and later.contraction)
        or earlier.writes & later.factor_buffers
        or later.writes & earlier.reads
    ):
        return None
    if any(not buffer.in_parts for buffer in earlier.writes & later.writes):
        return None
    made = {store.target: store.value for store in earlier.stores if store.combine is None}
    if any(view.buffer in earlier.writes and view not in made for view in later.loads):
        return None
    values = replace_views([store.value for store in later.stores], lambda view: made.get(view, view))
    stores = (*earlier.stores, *(Store(s.target, x, s.combine, s.adds) for s, x in zip(later.stores, values)))
    spans = later.spans + earlier.spans if later.contraction else earlier.spans + later.spans
    merged = Loop(later.count, stores, spans, factors)
    return merged if _is_profitable(merged, earlier, later) else None


def _is_profitable(merged: Loop, earlier: Loop, later: Loop) -> bool:
    if len(merged.loads) + len(merged.stores) > _MOST_ARRAYS or len(merged.terms) > _MOST_TERMS:
        return False
    if (spec := kernel_spec(merged)) is None:
        return False
    if merged.contraction is None:
        return _cost(merged) <= 1.2 * (_cost(earlier) + _cost(later))
    if len(merged.terms) > _MOST_EPILOGUE_TERMS or any(
        isinstance(t, Apply) and t.function in COSTLY for t in merged.terms
    ):
        return False
    nest, tiles = spec.nest, _tiling(merged, spec)
    is_strided = tiles.column is not None and any(
        a.strides[tiles.column] not in (0, 1) for a in nest.arrays[2:]
    )
    # Accumulating in the epilogue saves a pass over a whole array, which is worth smaller tiles.
    allowance = 1.4 if any(store.adds for store in merged.stores) else 1.1
    return not is_strided and _cost(merged) <= allowance * _cost(earlier if earlier.contraction else later)


def _tiling(loop: Loop, spec: KernelSpec) -> tiling.Tiling:
    return tiling.tile(spec.nest, spec.summed, bool(loop.contraction and loop.contraction.dot), _REFERENCE)


def _cost(loop: Loop) -> float:
    spec = kernel_spec(loop)
    assert spec is not None
    if loop.contraction:
        return tiling.cost(spec.nest, _tiling(loop, spec))
    if transposed_runs(spec.nest):
        return _TRANSPOSITION_COST
    axis = vector_axis(spec.nest, _REFERENCE.lanes)
    return 1 if axis is None else axis_cost(spec.nest, axis, _REFERENCE.lanes)
