"""How many rows a microbatch should have.

Few rows keep the activations in the cache. But each microbatch reads a product's weight again, or writes a
partial sum of its gradient, which takes many rows to repay.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.codegen.kernel_spec import kernel_spec
from fedtypes.runtime.cpu.ir.statements import Loop, Statement, loops_in
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.cpu.lowering.layouts import footprint
from fedtypes.runtime.cpu.passes.microbatching.batch_axis import Batch, LoopSplit, sums_of
from fedtypes.runtime.passes.estimates import estimate_size

# In bytes. They are the same on every machine, since they decide the order of sums.
LARGE_ROW, _CACHE = 1 << 14, 1 << 19
_LARGEST_WEIGHT, _ALL_WEIGHTS = 4 << 20, 8 << 20  # Their packed copies live as long as the region.
# A convolution uses each weight this often for one row, or more. A dense layer needs a tile of rows instead.
_MANY_USES, _ROWS_FOR_DENSE = 16, 12
_COMPUTE_BOUND = 96  # With more multiplications for each element moved, the cache does not matter.


@attrs.frozen
class Demand:
    """What some loops ask of a microbatch.

    Attributes:
        row, total: The most bytes of one row that any of them moves, and the bytes that all move.
        least, most: Bounds on the rows, outside of which a product would lose.
        weights: The bytes that they read again, or write again, for each microbatch.
    """

    row: int = 1
    total: int = 0
    least: int = 1
    most: float = math.inf
    weights: int = 0

    def __add__(self, other: Demand) -> Demand:
        return Demand(
            max(self.row, other.row),
            self.total + other.total,
            max(self.least, other.least),
            min(self.most, other.most),
            self.weights + other.weights,
        )

    @property
    def is_feasible(self) -> bool:
        return self.least <= self.most and self.weights <= _ALL_WEIGHTS

    @property
    def is_large(self) -> bool:
        return self.total >= LARGE_ROW

    @property
    def rows(self) -> int:
        return max(self.least, _CACHE // self.row)


def row_bytes(strides: Mapping[Buffer, Dim], size: Dim) -> int:
    """What one of `size` rows takes in these buffers."""
    return sum(
        estimate_size(stride if buffer.size is None else buffer.size // size) * buffer.dtype.itemsize
        for buffer, stride in strides.items()
    )


def demand_of(statement: Statement, batch: Batch) -> Demand:
    if isinstance(statement, Loop):
        return _demand(statement, batch, is_in_scan=False)
    return sum((_demand(loop, batch, is_in_scan=True) for loop in loops_in([statement])), Demand())


def _demand(loop: Loop, batch: Batch, *, is_in_scan: bool) -> Demand:
    split = batch.splits[loop]
    moving = [view for view, axis in split.axes.items() if view.buffer and axis.stride != 0]
    strides = {view.buffer: split.axes[view].stride for view in moving if view.buffer}
    # A scan goes through all of its arrays, and a loop by itself perhaps through a small part.
    touched = sum(footprint(view) * view.dtype.itemsize for view in moving) // estimate_size(batch.size)
    stored = row_bytes(strides, batch.size)
    row = max(1, stored if is_in_scan else min(stored, touched))
    weight, is_reused = _weight(loop, split, batch.size)
    if not weight:
        # Each microbatch keeps its own sums until the end, and they should not outgrow its activations.
        sums = (estimate_size(x.size or 0) * x.dtype.itemsize for x in sums_of(loop, split))
        return Demand(row, row, max(1, sum(sums) // row))
    least = max(1 if is_reused else _ROWS_FOR_DENSE, (4 if split.in_depth else 2) * weight // row)
    return Demand(row, row, least, 2 * max(least, _CACHE // row), weight)


def pays(loop: Loop, split: LoopSplit, size: Dim) -> bool:
    """Whether the loop gains more from the cache than it loses on its weight."""
    weight, is_reused = _weight(loop, split, size)
    if weight <= _CACHE:
        return is_reused or not split.in_depth
    return is_reused and weight <= _LARGEST_WEIGHT and _intensity(loop, split) <= _COMPUTE_BOUND


def _weight(loop: Loop, split: LoopSplit, size: Dim) -> tuple[int, bool]:
    """The bytes that a product reads or writes again for each microbatch, and whether one row reuses them."""
    if (product := loop.contraction) is None or product.transform:
        return 0, True
    shared = [view for view in (product.left, product.right) if split.axes[view].stride == 0]
    counts = [dims.product(count for count, stride in view.modes if stride != 0) for view in shared]
    elements = estimate_size(loop.count if split.in_depth else sum(counts))
    work = estimate_size(loop.count * product.depth // size)
    return elements * product.left.dtype.itemsize * bool(
        shared or split.in_depth
    ), work >= _MANY_USES * elements


def _intensity(loop: Loop, split: LoopSplit) -> float:
    """The multiplications for each element of the two arrays that have the batch axis."""
    spec = kernel_spec(loop)
    assert spec is not None and loop.contraction is not None
    rows, columns = (estimate_size(spec.extent(left=x, right=not x)) for x in (True, False))
    inner = rows if split.in_depth else estimate_size(loop.contraction.depth)
    return inner * columns / (inner + columns)
