"""How a product is cut into tiles. The arrays 0 and 1 of its nest are the factors, A and B."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import Extent, LoopNest, estimate, lanes_for
from fedtypes.runtime.cpu.ir.statements import Packing
from fedtypes.runtime.cpu.native.target import Target

A, B = 0, 1
CACHE_LINE = 64
_TALLEST = 12
_MANY_ROWS = 240
_ENOUGH = 8  # Steps along an axis, to fill tiles or to share out.
_CACHED_BYTES = 1 << 15  # An array of this size fills the first-level cache.
_SHALLOW = 32  # With fewer terms, a tile spends much of its time on its stores.
_DEEP, _FAR_BYTES = 96, 256  # So many terms, so far apart, repay a prefetch of each.


@attrs.frozen
class Tiling:
    """A tile is up to `tallest` rows by `width` vectors of `lanes` columns.

    Attributes:
        row, column: The axes along which only A, and only B, moves. The other axes are `outer` or `summed`.
        stacked: A short axis that is unrolled into tiles that would otherwise be too low to be fast.
        dot: Vectors run along the sum, for factors that are both contiguous there.
        rows_outside: The order of the loops. The factor that is read again for each tile is the smaller.
        shared: The axis that a mesh splits.
        far_terms: B is read where it lies, and each term of a sum comes from another place beyond the cache.
    """

    row: int | None
    column: int | None
    stacked: int | None
    outer: tuple[int, ...]
    summed: tuple[int, ...]
    dot: bool
    tallest: int
    width: int
    lanes: int
    rows_outside: bool
    shared: int | None
    far_terms: bool


def vector_lanes(nest: LoopNest, target: Target) -> int:
    return max(2, min(target.lanes, target.lanes * 4 // nest.arrays[A].dtype.itemsize))


def has_large_result(nest: LoopNest, summed: int) -> bool:
    """Whether the result is most likely not in the cache."""
    count = math.prod(map(estimate, nest.sizes[: len(nest.sizes) - summed]))
    return count * nest.arrays[A].dtype.itemsize >= _CACHED_BYTES


def _has_far_terms(nest: LoopNest) -> bool:
    terms, step = (
        estimate(nest.sizes[-1]),
        estimate(nest.arrays[B].strides[-1]) * nest.arrays[B].dtype.itemsize,
    )
    return terms >= _DEEP and step >= _FAR_BYTES and terms * step >= 2 * _CACHED_BYTES


def tile(
    nest: LoopNest,
    summed: int,
    dot: bool,
    target: Target,
    shareable: Sequence[int] = (),
    packing: Packing | None = None,
) -> Tiling:
    """The last `summed` axes are summed. A mesh splits one of the axes `shareable`."""
    kept = range(len(nest.sizes) - summed)
    a, b = nest.arrays[A].strides, nest.arrays[B].strides
    column = next((axis for axis in reversed(kept) if a[axis] == 0 and (b[axis] == 1 or dot)), None)
    if column is None and packing is not None:
        column = next(axis for axis in reversed(kept) if a[axis] == 0)
    candidates = [axis for axis in reversed(kept) if b[axis] == 0 and axis != column]
    row = max(candidates, key=lambda axis: _merit_as_rows(nest, axis, column), default=None)
    outer = tuple(axis for axis in kept if axis not in (row, column))
    rows, columns = (1 if axis is None else nest.sizes[axis] for axis in (row, column))
    lanes = lanes_for(columns, vector_lanes(nest, target))
    vectors = -(-estimate(columns) // lanes)

    # Columns come before rows, so that a weight's forward pass and its update keep it in the same caches.
    choices = [axis for axis in outer if estimate(nest.sizes[axis]) >= _ENOUGH]
    preferred = column if vectors >= 4 else row if estimate(rows) >= _ENOUGH else None
    choices += [axis for axis in (preferred, *outer, row, column) if axis is not None]
    if packing is Packing.IN_BLOCKS and vectors >= 4 and column is not None:
        choices.insert(0, column)  # Each thread then packs only its own panels.
    if len(shareable) < len(kept):  # Shards, or overlapping tiles, whose sums depend on where they are cut.
        choices = list(outer)
    shared = next((axis for axis in choices if axis in shareable), None)
    is_tall = packing is Packing.IN_BLOCKS and not isinstance(rows, int)
    depth, itemsize = tuple(range(len(kept), len(nest.sizes))), nest.arrays[B].dtype.itemsize
    terms = math.prod(estimate(nest.sizes[axis]) for axis in depth)
    in_place = not dot and packing is None and column is not None and summed > 0
    far_terms = in_place and _has_far_terms(nest)
    is_shallow = in_place and terms < _SHALLOW and has_large_result(nest, summed)
    if dot:
        width, lanes = 1, min(lanes, 8 if row is None else 4)
        tallest = min(6, (target.registers - 1) // (lanes + 1))
    else:
        parts = 2 if shared is not None and shared == column and packing in (None, Packing.STREAMED) else 1
        traffic = _Traffic(is_shallow, lanes * itemsize if far_terms else 0)
        tallest, width = _best_shape(
            _MANY_ROWS if is_tall else rows, vectors, target.registers, parts, traffic
        )
    # While B stays in the cache, a result that costs more than its sums is best written front to back.
    is_b_cached = 2 * terms * estimate(columns) * itemsize <= _CACHED_BYTES
    rows_outside = estimate(rows) > estimate(columns) or (is_shallow and is_b_cached)
    stacked = None
    if not dot and packing is None and summed > 1 and isinstance(rows, int) and rows * width < _ENOUGH:
        room = range((target.registers - 2 - width) // (rows * width) + 1)
        stacked = next((a for a in candidates if a not in (row, shared) and nest.sizes[a] in room), None)
    outer = tuple(axis for axis in outer if axis != stacked)
    return Tiling(
        row, column, stacked, outer, depth, dot, tallest, width, lanes, rows_outside, shared, far_terms
    )


def _merit_as_rows(nest: LoopNest, axis: int, column: int | None) -> tuple[int, bool]:
    """Rows should be many, and not overlap in the output, where each would wait for the one before."""
    stride = nest.arrays[nest.outputs[0].array].strides[axis]
    is_apart = column is None or estimate(stride) >= estimate(nest.sizes[column])
    return min(estimate(nest.sizes[axis]), _ENOUGH), is_apart


def heights_used(rows: int, tallest: int) -> list[int]:
    """The heights of the last tiles. The last two share their rows, since a low tile is a slow one."""
    used, remaining = [], rows if rows < 2 * tallest else 2 * tallest + rows % tallest
    while remaining:
        used.append(remaining if remaining <= tallest else min(tallest, (remaining + 1) // 2))
        remaining -= used[-1]
    return used


@attrs.frozen
class _Traffic:
    """What a tile pays for memory, beyond its loads from the cache.

    Attributes:
        is_shallow: Its stores count, and those to one row cost less than those to several.
        far_bytes: The size of a vector, if those of B come from beyond the cache, in whole lines.
    """

    is_shallow: bool = False
    far_bytes: int = 0

    def cost(self, height: int, width: int) -> float:
        return 0.2 * height * self.is_shallow + 2 * math.ceil(width * self.far_bytes / CACHE_LINE)


def _cycles(rows: Extent, panels: Sequence[int], tallest: int, traffic: _Traffic) -> float:
    """For one row and one step of the sum. A batch of unknown size is tried at several."""
    counts = [rows] if isinstance(rows, int) else [max(1, rows.estimate * n // 16) for n in (4, 10, 20, 32)]
    total = 0.0
    for count, (panel, times) in itertools.product(counts, collections.Counter(panels).items()):
        heights = heights_used(count, tallest)
        # Two products in a cycle, four cycles from one product to the next, and a little for each load.
        costs = (max(h * panel, 8) + 0.3 * (h + 2 * panel) + traffic.cost(h, panel) for h in heights)
        total += times * sum(costs) / sum(heights)
    return total / len(counts) / 2


def _panels(vectors: int, width: int, parts: int = 1) -> list[int]:
    """The vectors in each panel of the last part, which has the most."""
    return [width] * -(-(vectors // width) // parts) + [vectors % width] * (vectors % width > 0)


def _most_vectors(registers: int) -> int:
    return registers // 6 + 1


def widest_panel(target: Target) -> int:
    """The most columns that a tile can have."""
    return _most_vectors(target.registers) * target.lanes


@functools.lru_cache(4096)
def _best_shape(rows: Extent, vectors: int, registers: int, parts: int, traffic: _Traffic) -> tuple[int, int]:
    widths = range(1, min(vectors, _most_vectors(registers)) + 1)
    shapes = [(min(_TALLEST, (registers - 1 - width) // width), width) for width in widths]
    return min(shapes, key=lambda shape: _cycles(rows, _panels(vectors, shape[1], parts), shape[0], traffic))


def cost(nest: LoopNest, tiling: Tiling) -> float:
    """Roughly the cycles for one element of the result and one step of its sum."""
    rows, columns = (1 if axis is None else nest.sizes[axis] for axis in (tiling.row, tiling.column))
    panels = _panels(-(-estimate(columns) // tiling.lanes), tiling.width)
    return _cycles(rows, panels, tiling.tallest, _Traffic()) / estimate(columns)
