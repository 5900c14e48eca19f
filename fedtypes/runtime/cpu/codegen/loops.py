"""Fused elementwise loops and reductions."""

import functools
from collections.abc import Sequence

import attrs

from fedtypes.core.tensor.primitives.reductions import identity_of
from fedtypes.runtime.cpu.codegen.elementwise import COSTLY
from fedtypes.runtime.cpu.codegen.loop_nest import (
    Extent,
    LoopNest,
    LoopNestWriter,
    Position,
    VectorSlice,
    estimate,
    is_at_most,
    lanes_for,
)
from fedtypes.runtime.cpu.codegen.summation import BlockedSums
from fedtypes.runtime.cpu.codegen.writer import Value, Variable, element_of, vector
from fedtypes.runtime.cpu.native.target import Target

_BLOCK = 32  # The terms that one lane adds up before it compensates. That is about as accurate as NumPy.
_WIDE = 768
_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _reduced_axes(nest: LoopNest) -> list[int]:
    strides = next((nest.arrays[o.array].strides for o in nest.outputs if o.combine), ())
    return [axis for axis, stride in enumerate(strides) if stride == 0]


def axis_cost(nest: LoopNest, axis: int, lanes: int) -> float:
    """Roughly the instructions for one element, if vectors run along `axis`."""
    size = estimate(nest.sizes[axis])
    used = lanes_for(nest.sizes[axis], lanes)
    moves = sum(1 if a.strides[axis] in (0, 1) or a.is_counter else 2 * used for a in nest.arrays)
    work = sum(16 if step.function in COSTLY else 0.5 for step in nest.steps)
    if size >= _WIDE and (reduced := _reduced_axes(nest)) and axis not in reduced:
        moves *= 8  # It runs down the columns, which no prefetcher follows when the rows are this long.
    folding = 3 * used.bit_length() * (axis in _reduced_axes(nest))
    return (-(-size // used) * (moves + work) + folding) / size


def vector_axis(nest: LoopNest, lanes: int) -> int | None:
    return min(reversed(range(len(nest.sizes))), key=lambda axis: axis_cost(nest, axis, lanes), default=None)


def shared_axis(nest: LoopNest, lanes: int, shareable: Sequence[int]) -> int | None:
    """The axis that a mesh splits. It is never a reduced one, so no sum changes its order."""
    along = vector_axis(nest, lanes)
    kept = [axis for axis in shareable if axis not in _reduced_axes(nest)]
    steps = {axis: estimate(nest.sizes[axis]) // (lanes if axis == along else 1) for axis in kept}
    return max(kept, key=lambda axis: min(steps[axis], 8), default=None)


@attrs.frozen
class LoopKernel:
    nest: LoopNest
    target: Target
    shared: int | None

    def source(self) -> str:
        writer = _LoopWriter(self.nest, self.target)
        writer.write(self.shared)
        return writer.text()


class _LoopWriter(LoopNestWriter):
    def write(self, shared: int | None) -> None:
        self.axis, reduced = vector_axis(self.nest, self.target.lanes), _reduced_axes(self.nest)
        self.reduced = [axis for axis in reduced if axis != self.axis]
        self.reductions = [output for output in self.nest.outputs if output.combine]
        self.lanes = 1 if self.axis is None else lanes_for(self.nest.sizes[self.axis], self.target.lanes)
        # Several vectors at once hide the latency of a sum, and the cost of looping over a short body.
        # Down the columns, they also take whole cache lines.
        is_short = len(self.nest.steps) <= 12 and not any(step.function in COSTLY for step in self.nest.steps)
        self.group = (2 if is_short else 1) * (2 if self.reduced or (reduced and is_short) else 1)
        if shared is not None and shared == self.axis:
            self.group = max(1, min(self.group, estimate(self.nest.sizes[shared]) // self.lanes // 2))
        outer = [axis for axis in range(len(self.sizes)) if axis != self.axis and axis not in reduced]
        with self.loops(outer, {}, shared) as position:
            if self.axis in reduced:
                self.across_lanes(position)
            else:
                body = functools.partial(self.along_lanes, position)
                is_shared = shared is not None and shared == self.axis
                bounds = (
                    self.shared_groups(self.sizes[shared or 0], self.lanes * self.group)
                    if is_shared
                    else None
                )
                self.sweep(self.axis, self.lanes, self.group, body, bounds)

    def identities(self) -> list[Value]:
        dtypes = [self.nest.arrays[output.array].dtype for output in self.reductions]
        pairs = zip(self.reductions, dtypes)
        return [vector(element_of(d), [identity_of(str(o.combine), d).item()] * self.lanes) for o, d in pairs]

    def blocks(self, totals: Sequence[Sequence[Variable]], steps: Extent) -> BlockedSums:
        """`steps` is the number of terms for each index of the other reduced axes."""
        sums = [total for own in totals for total, x in zip(own, self.reductions) if x.combine == "sum"]
        is_short = is_at_most([steps, *(self.nest.sizes[axis] for axis in self.reduced)], _BLOCK)
        return BlockedSums(self, [] if is_short else sums, _BLOCK)

    def fold(self, which: int, a: Value, b: Value) -> Value:
        output = self.reductions[which]
        return self.combine(_COMBINERS[str(output.combine)], output.array, a, b)

    def visit(
        self, position: Position, slice_: VectorSlice, totals: Sequence[Variable], masked: bool
    ) -> None:
        values = self.evaluate(position, slice_)
        self.store_outputs(position, slice_, values)
        for which, (output, total) in enumerate(zip(self.reductions, totals)):
            folded = self.fold(which, values[output.step], total.get())
            total.set(self.select(self.mask(slice_), folded, total.get()) if masked else folded)

    def along_lanes(self, outer: Position, slices: list[VectorSlice]) -> None:
        """Each lane has an output of its own."""
        totals = [[Variable(self, first) for first in self.identities()] for _ in slices]
        blocks = self.blocks(totals, 1)
        with self.loops(self.reduced, outer) as position:
            for slice_, own in zip(slices, totals):
                self.visit(position, slice_, own, masked=False)
            blocks.step()
        blocks.finish()
        for slice_, own in zip(slices, totals):
            for output, total in zip(self.reductions, own):
                self.store(output.array, outer, slice_, total.get())

    def across_lanes(self, outer: Position) -> None:
        """All lanes add to one output."""
        assert self.axis is not None
        size = self.nest.sizes[self.axis]
        group = min(self.group, -(-estimate(size) // self.lanes))
        totals = [[Variable(self, first) for first in self.identities()] for _ in range(group)]
        blocks = self.blocks(totals, -(-size // (group * self.lanes)) if isinstance(size, int) else size)
        with self.loops(self.reduced, outer) as position:

            def body(slices: list[VectorSlice]) -> None:
                for slice_, own in zip(slices, totals):
                    self.visit(position, slice_, own, masked=slice_.count is not None)
                blocks.step()

            self.sweep(self.axis, self.lanes, group, body)
        blocks.finish()
        for which, output in enumerate(self.reductions):
            total = totals[0][which].get()
            for other in totals[1:]:
                total = self.fold(which, total, other[which].get())
            while (lanes := total.lanes or 1) > 1:
                halves = self.shuffle(total, range(lanes // 2)), self.shuffle(total, range(lanes // 2, lanes))
                total = self.fold(which, *halves)
            self.store(output.array, outer, VectorSlice(None, 0, 1), total)
