"""Matrix products in tiles of registers, over operands that are read where they lie.

A client's batches are so small that packing operands, as BLAS does, would cost more than the product.
Each sum runs in one fixed order, so the result depends neither on the tiling nor on how a mesh shares it.
"""

import math
from collections.abc import Callable, Sequence

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import (
    LoopNest,
    LoopNestWriter,
    Position,
    VectorSlice,
    estimate,
    is_at_most,
)
from fedtypes.runtime.cpu.codegen.summation import BlockedSums
from fedtypes.runtime.cpu.codegen.tiling import A, B, Tiling, heights_used, vector_lanes
from fedtypes.runtime.cpu.codegen.writer import Value, Variable, element_of, index, vector
from fedtypes.runtime.cpu.native.target import Target

_BLOCK = 512  # The terms that one lane adds up before it compensates. BLAS libraries use about as many.
_LONG_ROW = 256
_CACHE_LINE = 64


@attrs.frozen
class ProductKernel:
    nest: LoopNest
    tiling: Tiling
    target: Target

    def source(self) -> str:
        writer = _ProductWriter(self.nest, self.tiling, self.target)
        writer.write()
        return writer.text()


class _ProductWriter(LoopNestWriter):
    def __init__(self, nest: LoopNest, tiling: Tiling, target: Target) -> None:
        super().__init__(nest, target)
        self.tiling, self.row, self.summed = tiling, tiling.row, tiling.summed
        self.dtype, self.lanes = nest.arrays[A].dtype, vector_lanes(nest, target)

    def write(self) -> None:
        tiling = self.tiling
        tile = self.dots if tiling.dot else self.outer_products

        def panels(body: Callable[[list[VectorSlice]], None]) -> None:
            self.sweep(tiling.column, tiling.lanes, tiling.width, body, tiling.shared == tiling.column)

        with self.loops(tiling.outer, {}, tiling.shared) as at:
            if tiling.rows_outside:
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
        if isinstance(size, int) and not shared:
            heights = sorted(set(heights_used(size, tallest)), reverse=True)
        else:
            heights = [h for h in range(tallest, 0, -1) if h == tallest or h % 2 == 0 or h < 8]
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

    def multiply_add(self, total: Variable, a: Value, b: Value) -> None:
        if self.dtype.kind == "f" and self.target.fused:
            total.set(self.intrinsic("fma", a, b, total.get()))
        else:
            total.set(self.combine("add", A, total.get(), self.combine("multiply", A, a, b)))

    def zeros(self, lanes: int) -> Variable:
        return Variable(self, vector(element_of(self.dtype), [0] * lanes))

    def blocks(self, totals: Sequence[Sequence[Variable]], lanes: int) -> BlockedSums:
        """`lanes` is the number of terms that one step of the sum takes."""
        is_short = is_at_most([self.nest.sizes[axis] for axis in self.summed], 2 * _BLOCK * lanes)
        return BlockedSums(self, [] if is_short else [total for own in totals for total in own], _BLOCK)

    def finish(self, results: Sequence[tuple[Position, VectorSlice, Value]]) -> None:
        """Part of a vector is stored last, since a load of the next row would overlap it and wait for it."""
        waiting = []
        for row, slice_, product in results:
            values = self.evaluate(row, slice_, product)
            if slice_.count is None:
                self.store_outputs(row, slice_, values)
            else:
                waiting.append((row, slice_, values))
        for row, slice_, values in waiting:
            self.store_outputs(row, slice_, values)

    def prefetch_next_rows(self, rows: list[Position], depth: Position, step: int) -> None:
        """Asks for the next tile's rows of A, or the next batch's, as this tile reads its own.

        A client's data comes from main memory, in streams too short for the processor to notice.
        """
        a, size = self.nest.arrays[A], self.nest.sizes[self.summed[0]]
        if self.row is None or len(self.summed) > 1 or estimate(size) < _LONG_ROW:
            return
        if a.strides[-1] == 1 and a.strides[self.row] == size:
            after = {**rows[-1], self.row: self.add(rows[-1][self.row], 1)}
            ahead = self.address(A, {**after, self.summed[0]: self.mul(depth[self.summed[0]], len(rows))})
            for byte in range(0, len(rows) * step * a.dtype.itemsize, _CACHE_LINE):
                self.prefetch(self.offset(ahead, "i8", byte))

    def outer_products(self, rows: list[Position], slices: list[VectorSlice]) -> None:
        """Each step of the sum multiplies a vector of B's columns by one element of each of A's rows."""
        if (axis := self.tiling.stacked) is not None:
            rows = [{**row, axis: i} for i in range(estimate(self.nest.sizes[axis])) for row in rows]
        totals = [[self.zeros(slice_.lanes) for slice_ in slices] for _ in rows]
        blocks = self.blocks(totals, 1)
        with self.loops(self.summed, {}) as depth:
            self.prefetch_next_rows(rows, depth, 1)
            columns = [self.load(B, {**rows[0], **depth}, slice_) for slice_ in slices]
            for row, own in zip(rows, totals):
                factor = self.splat(self.scalar(A, {**row, **depth}), slices[0].lanes)
                for column, total in zip(columns, own):
                    self.multiply_add(total, factor, column)
            blocks.step()
        blocks.finish()
        self.finish(
            [(row, slice_, t.get()) for row, own in zip(rows, totals) for slice_, t in zip(slices, own)]
        )

    def dots(self, rows: list[Position], slices: list[VectorSlice]) -> None:
        """Each pair of a row and a column has a vector of partial sums, whose lanes are added at the end."""
        (slice_,) = slices
        used = slice_.count if isinstance(slice_.count, int) else slice_.lanes
        columns = [self.lane_position(slice_, lane) for lane in range(used)]
        totals = [[self.zeros(self.lanes) for _ in range(slice_.lanes)] for _ in rows]
        blocks = self.blocks(totals, self.lanes)
        with self.loops(self.summed[:-1], {}) as depth:

            def step(parts: list[VectorSlice]) -> None:
                self.prefetch_next_rows(rows, {**depth, self.summed[-1]: parts[0].start}, self.lanes)
                loaded = [self.factor(B, {**rows[0], **column, **depth}, parts[0]) for column in columns]
                for row, own in zip(rows, totals):
                    factor = self.factor(A, {**row, **depth}, parts[0])
                    for column, total in zip(loaded, own):
                        self.multiply_add(total, factor, column)
                blocks.step()

            self.sweep(self.summed[-1], self.lanes, 1, step)
        blocks.finish()
        self.finish([(row, slice_, self.lane_sums([t.get() for t in own])) for row, own in zip(rows, totals)])

    def factor(self, array: int, position: Position, slice_: VectorSlice) -> Value:
        value = self.load(array, position, slice_)
        return value if slice_.count is None else self.select(self.mask(slice_), value, 0)

    def lane_sums(self, vectors: list[Value]) -> Value:
        """One vector that holds the sum of the lanes of each, by adding neighbours."""

        def pairs(a: Value, b: Value | None) -> Value:
            count = (a.lanes or 1) * (1 if b is None else 2)
            return self.combine("add", A, *(self.shuffle(a, range(i, count, 2), b) for i in (0, 1)))

        wanted = len(vectors)
        while len(vectors) > 1:
            vectors = [pairs(a, b) for a, b in zip(vectors[::2], vectors[1::2])]
        total = vectors[0]
        while total.lanes != wanted:
            total = pairs(total, None)
        return total
