"""Matrix products in tiles of registers, over operands that are read where they lie.

A client's batches are so small that packing operands, as BLAS does, would cost more than the product.
The arrays 0 and 1 of the nest are the factors, and its last axes are summed. Each sum runs in one fixed
order, so the result depends neither on the tiling nor on how the output is shared out.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import attrs

from fedtypes.runtime.kernels.nest import Extent, Nest, NestWriter, Piece, Position, estimate, lanes_for
from fedtypes.runtime.kernels.target import Target
from fedtypes.runtime.kernels.writer import Index, Value, Variable, element_of, index, vector

_A, _B = 0, 1
_TALLEST = 12
_LONG_ROW = 256


@attrs.frozen
class ProductKernel:
    """With `dot`, vectors run along the sum, for factors that are both contiguous there."""

    nest: Nest
    summed: int
    dot: bool
    target: Target
    shared: bool

    def source(self) -> str:
        writer = _ProductWriter(self.nest, self.target)
        writer.write(self)
        return writer.text()


def _next_height(remaining: int, tallest: int, heights: Sequence[int]) -> int:
    """The last two tiles share what remains, since a low tile leaves the processor waiting."""
    wanted = (
        tallest if remaining >= 2 * tallest else remaining if remaining <= tallest else (remaining + 1) // 2
    )
    return max(height for height in heights if height <= wanted)


def _heights_used(rows: int, tallest: int) -> list[int]:
    used, remaining = [], rows if rows < 2 * tallest else 2 * tallest + rows % tallest
    while remaining:
        used.append(_next_height(remaining, tallest, range(1, tallest + 1)))
        remaining -= used[-1]
    return used


def _tile_shape(rows: Extent, vectors: int, registers: int) -> tuple[int, int]:
    """The rows and the vectors of the tile that takes the fewest cycles."""

    def tallest(width: int) -> int:
        return min(_TALLEST, (registers - 1 - width) // width)

    def cycles(width: int) -> float:
        panels = [width] * (vectors // width) + [vectors % width] * (vectors % width > 0)
        # A batch of unknown size is tried at several.
        counts = (
            [rows] if isinstance(rows, int) else [max(1, rows.estimate * n // 16) for n in (4, 10, 20, 32)]
        )
        total = 0.0
        for count, panel in itertools.product(counts, panels):
            heights = _heights_used(count, tallest(width))
            # Two products or two loads in a cycle, and four cycles from one product to the next.
            total += sum(max(h * panel, 8) + 0.3 * (h + 2 * panel) for h in heights) / sum(heights)
        return total

    width = min(range(1, min(vectors, registers // 6 + 1) + 1), key=cycles)
    return tallest(width), width


class _ProductWriter(NestWriter):
    def write(self, kernel: ProductKernel) -> None:
        nest, dtype = self.nest, self.nest.arrays[_A].dtype
        kept = range(len(nest.sizes) - kernel.summed)
        self.summed = list(range(len(kept), len(nest.sizes)))
        self.element, self.is_float = element_of(dtype), dtype.kind == "f"
        self.lanes = max(2, min(self.target.lanes, self.target.lanes * 4 // dtype.itemsize))
        a, b = (nest.arrays[i].strides for i in (_A, _B))
        self.column = next(
            (axis for axis in reversed(kept) if a[axis] == 0 and (b[axis] == 1 or kernel.dot)), None
        )
        rows = [axis for axis in reversed(kept) if b[axis] == 0 and axis != self.column]
        self.row = max(rows, key=lambda axis: min(estimate(nest.sizes[axis]), _TALLEST), default=None)
        row_count, column_count = (
            1 if axis is None else nest.sizes[axis] for axis in (self.row, self.column)
        )
        if kernel.dot:
            width, lanes, tile = (
                1,
                lanes_for(column_count, min(self.lanes, 4 if self.row is not None else 8)),
                self.dots,
            )
            self.tallest = min(6, (self.target.registers - 1 - lanes) // lanes)
        else:
            lanes, tile = lanes_for(column_count, self.lanes), self.outer_products
            self.tallest, width = _tile_shape(
                row_count, -(-estimate(column_count) // lanes), self.target.registers
            )

        outer = [axis for axis in kept if axis not in (self.row, self.column)]
        # The factor that is read again for each tile should be the smaller one.
        rows_outside = estimate(row_count) > estimate(column_count)
        split = next((axis for axis in outer if estimate(nest.sizes[axis]) >= 8), None)
        split = split if split is not None else self.row if rows_outside else self.column
        split = (outer[0] if split is None else split) if kernel.shared else None

        def panels(body: Callable[[list[Piece]], None]) -> None:
            self.sweep(self.column, lanes, width, body, split is not None and split == self.column)

        def tiles(position: Position, body: Callable[[list[Position]], None]) -> None:
            self.tiles(position, body, split is not None and split == self.row)

        with self.loops(outer, {}, split) as at:
            if rows_outside:
                tiles(at, lambda rows: panels(lambda pieces: tile(rows, pieces)))
            else:
                panels(lambda pieces: tiles(at, lambda rows: tile(rows, pieces)))

    def tiles(self, outer: Position, body: Callable[[list[Position]], None], shared: bool) -> None:
        """Covers the rows with tiles. Each height has code of its own."""
        axis, tallest = self.row, self.tallest
        if axis is None:
            body([outer])
            return
        size = self.sizes[axis]
        if isinstance(size, int) and not shared:
            heights = sorted(set(_heights_used(size, tallest)), reverse=True)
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
        if self.is_float and self.target.fused:
            total.set(self.intrinsic("fma", a, b, total.get()))
        else:
            total.set(self.combine("add", _A, total.get(), self.combine("multiply", _A, a, b)))

    def zeros(self, lanes: int) -> Variable:
        return Variable(self, vector(self.element, [0] * lanes))

    def finish(self, results: Sequence[tuple[Position, Piece, Value]]) -> None:
        """Part of a vector is stored last, since a load of the next row would overlap it and wait for it."""
        waiting = []
        for row, piece, product in results:
            values = self.evaluate(row, piece, product)
            if piece.count is None:
                self.store_outputs(row, piece, values)
            else:
                waiting.append((row, piece, values))
        for row, piece, values in waiting:
            self.store_outputs(row, piece, values)

    def prefetch_next_rows(self, rows: list[Position], depth: Position, step: int) -> None:
        """Asks for the next tile's rows of A, or the next batch's, as this tile reads its own.

        A client's data comes from main memory, in streams too short for the processor to notice.
        """
        a, size = self.nest.arrays[_A], self.nest.sizes[self.summed[0]]
        if self.row is None or len(self.summed) > 1 or estimate(size) < _LONG_ROW:
            return
        if a.strides[-1] == 1 and a.strides[self.row] == size:
            after = {**rows[-1], self.row: self.add(rows[-1][self.row], 1)}
            ahead = self.address(_A, {**after, self.summed[0]: self.mul(depth[self.summed[0]], len(rows))})
            for byte in range(0, len(rows) * step * a.dtype.itemsize, 64):
                self.prefetch(self.offset(ahead, "i8", byte))

    def outer_products(self, rows: list[Position], pieces: list[Piece]) -> None:
        """Each step of the sum multiplies a vector of B's columns by one element of each of A's rows."""
        totals = [[self.zeros(piece.lanes) for piece in pieces] for _ in rows]
        with self.loops(self.summed, {}) as depth:
            self.prefetch_next_rows(rows, depth, 1)
            columns = [self.load(_B, {**rows[0], **depth}, piece) for piece in pieces]
            for row, own in zip(rows, totals):
                factor = self.splat(self.scalar(_A, {**row, **depth}), pieces[0].lanes)
                for column, total in zip(columns, own):
                    self.multiply_add(total, factor, column)
        self.finish(
            [(row, piece, t.get()) for row, own in zip(rows, totals) for piece, t in zip(pieces, own)]
        )

    def dots(self, rows: list[Position], pieces: list[Piece]) -> None:
        """Each pair of a row and a column has a vector of partial sums, whose lanes are added at the end."""
        (piece,) = pieces
        columns = [self.column_at(piece, lane) for lane in range(piece.lanes)]
        totals = [[self.zeros(self.lanes) for _ in columns] for _ in rows]
        with self.loops(self.summed[:-1], {}) as depth:

            def step(parts: list[Piece]) -> None:
                self.prefetch_next_rows(rows, {**depth, self.summed[-1]: parts[0].start}, self.lanes)
                loaded = [self.factor(_B, {**rows[0], **column, **depth}, parts[0]) for column in columns]
                for row, own in zip(rows, totals):
                    factor = self.factor(_A, {**row, **depth}, parts[0])
                    for column, total in zip(loaded, own):
                        self.multiply_add(total, factor, column)

            self.sweep(self.summed[-1], self.lanes, 1, step)
        self.finish([(row, piece, self.lane_sums([t.get() for t in own])) for row, own in zip(rows, totals)])

    def factor(self, array: int, position: Position, piece: Piece) -> Value:
        value = self.load(array, position, piece)
        return value if piece.count is None else self.select(self.mask(piece), value, 0)

    def column_at(self, piece: Piece, lane: int) -> dict[int, Index]:
        """Lanes past the end repeat the last column."""
        if piece.axis is None:
            return {}
        if isinstance(piece.count, Value):
            return {
                piece.axis: self.add(
                    piece.start, self.intrinsic("smin", index(self.add(piece.count, -1)), lane)
                )
            }
        return {piece.axis: self.add(piece.start, min(lane, (piece.count or piece.lanes) - 1))}

    def lane_sums(self, vectors: list[Value]) -> Value:
        """One vector that holds the sum of the lanes of each, by adding neighbours."""

        def pairs(a: Value, b: Value | None) -> Value:
            count = (a.lanes or 1) * (1 if b is None else 2)
            return self.combine("add", _A, *(self.shuffle(a, range(i, count, 2), b) for i in (0, 1)))

        wanted = len(vectors)
        while len(vectors) > 1:
            vectors = [pairs(a, b) for a, b in zip(vectors[::2], vectors[1::2])]
        total = vectors[0]
        while total.lanes != wanted:
            total = pairs(total, None)
        return total
