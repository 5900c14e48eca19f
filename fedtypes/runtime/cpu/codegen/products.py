"""The loops of a matrix product, which cover its result with the tiles that `microkernels` computes.

Small factors are read where they lie, since packing them would cost more than the product. A large right
factor is read from panels, or streamed. The order of a sum depends neither on the tiles' shape nor on how a
mesh shares them.
"""

import functools
import math
from collections.abc import Callable

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import (
    LoopNest,
    Position,
    VectorSlice,
    estimate,
)
from fedtypes.runtime.cpu.codegen.microkernels import STREAMED_ROWS, MicrokernelWriter
from fedtypes.runtime.cpu.codegen.panels import PanelLayout, Panels
from fedtypes.runtime.cpu.codegen.tiling import B, Tiling, heights_used
from fedtypes.runtime.cpu.codegen.writer import Index, Variable, element_of, index
from fedtypes.runtime.cpu.ir.statements import Packing
from fedtypes.runtime.cpu.native.target import Target

_Tile = Callable[[list[Position], list[VectorSlice]], None]
PANEL_BLOCK_BYTES = 3 << 16  # The panels that are packed at a time. They stay in the second-level cache.
_DISTANT_BYTES = 1 << 21  # A factor of this size does not stay there from one product to the next.


@attrs.frozen
class ProductKernel:
    """With `packing`, the last operand is the workspace."""

    nest: LoopNest
    tiling: Tiling
    target: Target
    packing: Packing | None = None

    def source(self) -> str:
        writer = _ProductWriter(self.nest, self.tiling, self.target)
        if self.packing is None:
            writer.in_place()
        elif self.packing is Packing.STREAMED:
            writer.streamed()
        else:
            writer.packed(self.packing)
        return writer.text()


def panel_layout(nest: LoopNest, tiling: Tiling) -> PanelLayout:
    assert tiling.column is not None
    batch = tuple(axis for axis in tiling.outer if nest.arrays[B].strides[axis] != 0)
    return PanelLayout(B, batch, tiling.column, tiling.summed, tiling.lanes, tiling.width)


class _ProductWriter(MicrokernelWriter):
    """`in_place`, `streamed` and `packed` each write a whole kernel."""

    def own_panels(self) -> tuple[Index, Index] | None:
        """This part's panels, if the columns are what a mesh splits."""
        tiling = self.tiling
        if tiling.column is None or tiling.shared != tiling.column:
            return None
        return self.shared_groups(self.sizes[tiling.column], tiling.lanes * tiling.width)

    def in_place(self) -> None:
        with self.loops(self.tiling.outer, {}, self.tiling.shared) as at:
            self.matrix(
                at,
                self.own_panels(),
                self.tiling.rows_outside,
                self.dots if self.tiling.dot else self.outer_products,
            )

    def streamed(self) -> None:
        """For few rows. Each block of the factor's rows meets all tiles, so the factor is read once."""
        tiling, workspace = self.tiling, self.operand_after_sizes()
        assert tiling.column is not None
        (depth,), lanes = self.summed, tiling.lanes
        padded = self.mul(self.div(self.add(self.sizes[tiling.column], lanes - 1), lanes), lanes)
        with (
            self.loops(tiling.outer, {}, tiling.shared) as at,
            self.loop(0, self.sizes[depth], STREAMED_ROWS) as start,
        ):
            tile = functools.partial(self.partial_outer_products, workspace, padded, start)
            self.matrix(at, self.own_panels(), False, tile)

    def packed(self, packing: Packing) -> None:
        """Each block of panels meets all rows before the next is read, so it is fetched from afar once."""
        layout, address = panel_layout(self.nest, self.tiling), self.operand_after_sizes()
        self.panels = panels = Panels(self, layout, address)
        elements = math.prod(estimate(self.nest.sizes[axis]) for axis in (layout.column, *layout.summed))
        is_distant = packing is Packing.AHEAD and elements * self.dtype.itemsize >= _DISTANT_BYTES
        self.has_distant_panels = is_distant and not self.tiling.rows_outside
        fitting = self.div(PANEL_BLOCK_BYTES // self.dtype.itemsize, self.max(panels.size, 1))
        step, others = self.max(fitting, 1), [x for x in self.tiling.outer if x not in layout.batch]
        if packing is Packing.IN_BLOCKS:
            own = self.mul(self.part, self.max(panels.size, PANEL_BLOCK_BYTES // self.dtype.itemsize))
            panels.address = self.offset(address, element_of(self.dtype), own)
        first, stop = self.own_panels() or (0, panels.count)
        with (
            self.loops(layout.batch, {}, self.tiling.shared) as matrix,
            self.loop(first, stop, step) as start,
        ):
            bounds = start, self.min(self.add(start, step), stop)
            if packing is Packing.IN_BLOCKS:
                panels.first = start
                panels.pack(matrix, bounds)
            else:
                panels.select(matrix)
            with self.loops(others, matrix, self.tiling.shared) as at:
                self.matrix(
                    at, bounds, packing is Packing.IN_BLOCKS or self.tiling.rows_outside, self.outer_products
                )

    def matrix(
        self, at: Position, bounds: tuple[Index, Index] | None, rows_outside: bool, tile: _Tile
    ) -> None:
        """Covers one matrix with tiles, as far as the panels within `bounds` go."""
        tiling = self.tiling

        def panels(body: Callable[[list[VectorSlice]], None]) -> None:
            self.sweep(tiling.column, tiling.lanes, tiling.width, body, bounds)

        if rows_outside:
            self.tiles(at, lambda rows: panels(lambda slices: tile(rows, slices)))
        else:
            panels(lambda slices: self.tiles(at, lambda rows: tile(rows, slices)))

    def tiles(self, outer: Position, body: Callable[[list[Position]], None]) -> None:
        """Covers the rows with tiles. Each height has code of its own."""
        axis, tallest, shared = self.row, self.tiling.tallest, self.tiling.shared == self.row
        if axis is None:
            body([outer])
            return
        size = self.sizes[axis]
        needed = set(heights_used(size, tallest)) if isinstance(size, int) else set()
        if shared or not isinstance(size, int):
            needed |= {h for h in range(1, tallest + 1) if h == tallest or h % 2 == 0 or h < 8}
        heights = sorted(needed, reverse=True)
        start, stop = self.share(size) if shared else (0, size)
        cursor = Variable(self, index(start))
        with self.until(cursor, stop) as first:
            remaining = self.binary("sub", index(stop), first)
            half = self.intrinsic("smin", self.binary("lshr", index(self.add(remaining, 1)), 1), tallest)
            wanted = self.select(self.compare("sle", remaining, tallest), remaining, half)
            for height, taller in zip(heights, [math.inf, *heights]):
                fits = self.compare("sge", wanted, height)
                with self.when(
                    fits
                    if taller > tallest
                    else self.binary("and", fits, self.compare("slt", wanted, taller))
                ):
                    body([{**outer, axis: self.add(first, i)} for i in range(height)])
                    cursor.set(index(self.add(first, height)))
