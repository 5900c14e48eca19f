"""The innermost part of a matrix product: one tile of the result, whose sums stay in registers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from fedtypes.runtime.cpu.codegen.loop_nest import (
    LoopNest,
    LoopNestWriter,
    Position,
    VectorSlice,
    estimate,
    is_at_most,
)
from fedtypes.runtime.cpu.codegen.panels import Panels
from fedtypes.runtime.cpu.codegen.summation import BlockedSums
from fedtypes.runtime.cpu.codegen.tiling import CACHE_LINE, A, B, Tiling, has_large_result, vector_lanes
from fedtypes.runtime.cpu.codegen.writer import Index, Value, Variable, element_of, index, vector
from fedtypes.runtime.cpu.native.target import Target

_BLOCK = 512  # The terms that one lane adds up before it compensates. BLAS libraries use about as many.
_LONG_ROW = 256  # In elements. Shorter rows of the left factor are not worth prefetching.
_TERMS_AHEAD = 24  # Enough to hide a read from the last cache.
STREAMED_ROWS = 48  # The rows of the right factor that a streamed product reads at a time.


class MicrokernelWriter(LoopNestWriter):
    """A tile is given as its `rows`, and the `slices` that are its columns. A and B are the factors."""

    def __init__(self, nest: LoopNest, tiling: Tiling, target: Target) -> None:
        super().__init__(nest, target)
        self.tiling, self.row, self.summed = tiling, tiling.row, tiling.summed
        self.dtype, self.lanes = nest.arrays[A].dtype, vector_lanes(nest, target)
        self.panels: Panels | None = None
        self.has_distant_panels = False
        self.has_distant_result = tiling.column is not None and has_large_result(nest, len(self.summed))

    def multiply_add(self, total: Variable, a: Value, b: Value) -> None:
        if self.dtype.kind == "f" and self.target.fused:
            total.set(self.intrinsic("fma", a, b, total.get()))
        else:
            total.set(self.combine("add", A, total.get(), self.combine("multiply", A, a, b)))

    def zeros(self, lanes: int) -> Variable:
        return Variable(self, vector(element_of(self.dtype), [0] * lanes))

    def blocks(self, totals: Sequence[Sequence[Variable]], lanes: int, run: int = 1) -> BlockedSums:
        """One step of the sum adds `run` terms to each of `lanes` partial sums."""
        is_short = is_at_most([self.nest.sizes[axis] for axis in self.summed], 2 * _BLOCK * lanes)
        return BlockedSums(
            self, [] if is_short else [total for own in totals for total in own], _BLOCK // run
        )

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
            for byte in range(0, len(rows) * step * a.dtype.itemsize, CACHE_LINE):
                self.prefetch(self.offset(ahead, "i8", byte))

    def prefetch_later_terms(self, at: Position, slices: list[VectorSlice]) -> None:
        """Asks for later rows of B, if they lie too far apart for the processor to foresee them."""
        if self.tiling.far_terms:
            depth = self.summed[-1]
            self.prefetch_columns({**at, depth: self.add(at[depth], _TERMS_AHEAD)}, slices, level=1)

    def prefetch_columns(self, at: Position, slices: list[VectorSlice], level: int) -> None:
        """Asks for a tile's columns in one row of B."""
        for slice_ in slices[:: CACHE_LINE // (self.tiling.lanes * self.dtype.itemsize) or 1]:
            self.prefetch(self.address(B, {**at, **self.lane_position(slice_, 0)}), level)

    def next_panel_prefetcher(self, rows: list[Position], starts: list[Value]) -> Callable[[Position], None]:
        """What asks for the next panel at each term. Each tile takes a share, so memory never idles."""
        if not self.has_distant_panels or self.panels is None or self.row is None:
            return lambda depth: None
        panels, count, element = self.panels, self.sizes[self.row], element_of(self.dtype)
        first = self.add(panels.size, self.div(self.mul(panels.size, rows[0][self.row]), count))
        step = self.div(self.add(count, panels.columns * len(rows) - 1), count)
        lines = -(-panels.columns * self.dtype.itemsize // CACHE_LINE)
        distances = [self.add(first, self.div(self.mul(step, line), lines)) for line in range(lines)]
        places = [self.offset(starts[0], element, distance) for distance in distances]

        def prefetch(depth: Position) -> None:
            done = self.mul(self.flat_index(self.summed, depth), step)
            for place in places:
                self.prefetch(self.offset(place, element, done), level=2)

        return prefetch

    def prefetch_outputs(self, rows: list[Position], slices: list[VectorSlice]) -> None:
        """Asks for what the end of this tile will read and write, which arrives while the sum runs."""
        column = self.tiling.column
        assert column is not None
        ends = [slices[0].start, self.add(slices[-1].start, slices[-1].lanes - 1)]
        for array, access in list(enumerate(self.nest.arrays))[B + 1 :]:
            if not access.is_counter and self.row is not None and access.strides[self.row] != 0:
                for row, end in itertools.product(rows, ends):
                    self.prefetch(self.address(array, {**row, column: end}))

    def rank_one_update(
        self, totals: list[list[Variable]], rows: list[Position], depth: Position, columns: list[Value]
    ) -> None:
        for row, own in zip(rows, totals):
            factor = self.splat(self.scalar(A, {**row, **depth}), columns[0].lanes or 1)
            for column, total in zip(columns, own):
                self.multiply_add(total, factor, column)

    @contextlib.contextmanager
    def terms(self, totals: list[list[Variable]]) -> Iterator[Position]:
        """Loops over a sum, one term at a time. The innermost loop is spared the counting of blocks."""
        *others, last = self.summed
        size = self.nest.sizes[last]
        run = estimate(size) if others and is_at_most([size], _BLOCK // 2) else 1
        blocks = self.blocks(totals, 1, run)
        if not others and blocks.is_needed:
            with blocks.loop(self.sizes[last]) as term:
                yield {last: term}
        else:
            split = len(self.summed) - (run > 1)
            with self.loops(self.summed[:split], {}) as outer:
                with self.loops(self.summed[split:], outer) as depth:
                    yield depth
                blocks.step()
        blocks.finish()

    def outer_products(self, rows: list[Position], slices: list[VectorSlice]) -> None:
        """Each step of the sum multiplies a vector of B's columns by one element of each of A's rows."""
        if (axis := self.tiling.stacked) is not None:
            rows = [{**row, axis: i} for i in range(estimate(self.nest.sizes[axis])) for row in rows]
        totals = [[self.zeros(slice_.lanes) for slice_ in slices] for _ in rows]
        starts = self.panels.starts(slices) if self.panels else []
        if self.panels or self.has_distant_result:
            self.prefetch_outputs(rows, slices)
        prefetch_next_panel = self.next_panel_prefetcher(rows, starts)
        with self.terms(totals) as depth:
            if self.panels:
                prefetch_next_panel(depth)
                columns = [self.panels.load(start, depth) for start in starts]
            else:
                self.prefetch_next_rows(rows, depth, 1)
                self.prefetch_later_terms({**rows[0], **depth}, slices)
                columns = [self.load(B, {**rows[0], **depth}, slice_) for slice_ in slices]
            self.rank_one_update(totals, rows, depth, columns)
        self.finish(
            [(row, slice_, t.get()) for row, own in zip(rows, totals) for slice_, t in zip(slices, own)]
        )

    def partial_outer_products(
        self, sums: Value, padded: Index, start: Index, rows: list[Position], slices: list[VectorSlice]
    ) -> None:
        """Adds the terms of one block, from `start`, to the running `sums`. The last block stores the result.

        `sums` has a row of `padded` elements for each row of the result.
        """
        tiling, (depth,), align = self.tiling, self.summed, self.dtype.itemsize
        stop = self.min(self.add(start, STREAMED_ROWS), self.sizes[depth])
        totals = [[self.zeros(slice_.lanes) for slice_ in slices] for _ in rows]
        with self.loop(start, stop) as k:
            self.prefetch_columns({**rows[0], depth: self.add(k, STREAMED_ROWS)}, slices, level=2)
            columns = [self.load(B, {**rows[0], depth: k}, slice_) for slice_ in slices]
            self.rank_one_update(totals, rows, {depth: k}, columns)
        axes = [axis for axis in (*tiling.outer, tiling.row) if axis is not None]
        results, is_later = [], self.compare("ne", index(start), 0)
        for row, own in zip(rows, totals):
            first = self.flat_index(axes, row)
            for slice_, total in zip(slices, own):
                distance = self.add(self.mul(first, padded), slice_.start)
                place = self.offset(sums, element_of(self.dtype), distance)
                earlier = self.emit(total.like, f"load {total.like.type}, {place}, align {align}")
                value = self.combine("add", A, self.select(is_later, earlier, 0), total.get())
                self.line(f"store {value}, {place}, align {align}")
                results.append((row, slice_, value))
        with self.when(self.compare("eq", index(stop), index(self.sizes[depth])), is_rare=True):
            self.finish(results)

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
                loaded = [self.factor(A, {**row, **depth}, parts[0]) for row in rows]
                for lane, column in enumerate(columns):
                    factor = self.factor(B, {**rows[0], **column, **depth}, parts[0])
                    for left, own in zip(loaded, totals):
                        self.multiply_add(own[lane], left, factor)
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
