"""Packs a product's right factor into panels: runs of columns as wide as a tile, each stored row after row.

A tile then reads its panel front to back, whatever strides the factor has.
"""

import functools
from collections.abc import Sequence

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import LoopNest, LoopNestWriter, Position, VectorSlice
from fedtypes.runtime.cpu.codegen.transposition import transposed_square
from fedtypes.runtime.cpu.codegen.writer import Index, Value, element_of, index
from fedtypes.runtime.cpu.native.target import Target

_ROWS_AHEAD = 12  # How far packing prefetches. Rows lie too far apart for the processor to foresee them.


@attrs.frozen
class PanelLayout:
    """The factor is the nest's `array`. Each index of the axes `batch` has a matrix of its own."""

    array: int
    batch: tuple[int, ...]
    column: int
    summed: tuple[int, ...]
    lanes: int
    width: int


class Panels:
    """The panels of one matrix, from the panel `first` on, at `address`."""

    def __init__(self, w: LoopNestWriter, layout: PanelLayout, address: Value) -> None:
        self.w, self.layout, self.address = w, layout, address
        self.first: Index = 0
        self.columns, self.dtype = layout.lanes * layout.width, w.nest.arrays[layout.array].dtype
        self.size = functools.reduce(w.mul, [self.columns, *(w.sizes[axis] for axis in layout.summed)])
        self.count = w.div(w.add(w.sizes[layout.column], self.columns - 1), self.columns)
        self._start, self._element = address, element_of(self.dtype)

    def select(self, matrix: Position) -> None:
        """Moves to the panels of one matrix, where those of all lie one after another."""
        distance = self.w.mul(self.w.flat_index(self.layout.batch, matrix), self.w.mul(self.count, self.size))
        self.address = self.w.offset(self._start, self._element, distance)

    def starts(self, slices: Sequence[VectorSlice]) -> list[Value]:
        """Where the first row has each of these vectors, which follow one another in one panel."""
        w = self.w
        panel, lane = w.divmod(slices[0].start, self.columns)
        distance = w.add(w.mul(w.add(panel, w.mul(self.first, -1)), self.size), lane)
        first = w.offset(self.address, self._element, distance)
        return [w.offset(first, self._element, i * self.layout.lanes) for i in range(len(slices))]

    def at(self, start: Value, depth: Position) -> Value:
        return self.w.offset(
            start, self._element, self.w.mul(self.w.flat_index(self.layout.summed, depth), self.columns)
        )

    def load(self, start: Value, depth: Position) -> Value:
        like = Value(self._element, self.layout.lanes, "")
        return self.w.emit(like, f"load {like.type}, {self.at(start, depth)}, align {self.dtype.itemsize}")

    def _store(self, start: Value, depth: Position, value: Value) -> None:
        self.w.line(f"store {value}, {self.at(start, depth)}, align {self.dtype.itemsize}")

    def pack(self, matrix: Position, bounds: tuple[Index, Index] | None) -> None:
        """Copies the panels within `bounds`. Lanes past the last column hold anything."""
        w, layout = self.w, self.layout
        if w.strides[layout.array][layout.column] != 1 and w.strides[layout.array][layout.summed[-1]] == 1:
            w.sweep(
                layout.column, layout.lanes, layout.width, functools.partial(self._transpose, matrix), bounds
            )
            return
        with w.loops(layout.summed, matrix) as row:
            w.sweep(layout.column, layout.lanes, layout.width, functools.partial(self._copy, row), bounds)

    def _copy(self, row: Position, slices: list[VectorSlice]) -> None:
        w, layout = self.w, self.layout
        ahead = {**row, layout.summed[-1]: w.add(row[layout.summed[-1]], _ROWS_AHEAD)}
        for start, slice_ in zip(self.starts(slices), slices):
            w.prefetch(w.address(layout.array, {**ahead, layout.column: slice_.start}))
            self._store(start, row, w.load(layout.array, row, slice_))

    def _transpose(self, matrix: Position, slices: list[VectorSlice]) -> None:
        w, layout, last = self.w, self.layout, self.layout.summed[-1]
        with w.loops(layout.summed[:-1], matrix) as outer:

            def squares(rows: list[VectorSlice]) -> None:
                (run,) = rows
                for start, slice_ in zip(self.starts(slices), slices):
                    columns = [{**outer, **w.lane_position(slice_, i)} for i in range(layout.lanes)]
                    vectors = transposed_square(w, [w.load(layout.array, column, run) for column in columns])
                    for i, vector in enumerate(vectors[: run.count if isinstance(run.count, int) else None]):
                        row = {**outer, last: w.add(run.start, i)}
                        if isinstance(run.count, Value):
                            with w.when(w.compare("slt", index(i), run.count)):
                                self._store(start, row, vector)
                        else:
                            self._store(start, row, vector)

            w.sweep(last, layout.lanes, 1, squares)


@attrs.frozen
class PackKernel:
    """Packs all of a factor, for a product that runs many times. Its last operand is the panels' memory."""

    nest: LoopNest
    layout: PanelLayout
    target: Target

    def source(self) -> str:
        w = LoopNestWriter(self.nest, self.target)
        panels = Panels(w, self.layout, w.operand_after_sizes())
        with w.loops(self.layout.batch, {}) as matrix:
            panels.select(matrix)
            panels.pack(matrix, None)
        return w.text()
