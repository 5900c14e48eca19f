"""Multiplies both axes of small square tiles by one known matrix, in registers.

The nest is that of a product with the matrix's Kronecker square, whose memory this kernel never reads.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import (
    LoopNest,
    LoopNestWriter,
    Position,
    VectorSlice,
    estimate,
    lanes_for,
)
from fedtypes.runtime.cpu.codegen.tiling import A, B
from fedtypes.runtime.cpu.codegen.writer import Value, Writer
from fedtypes.runtime.cpu.native.target import Target


def outer_axes(nest: LoopNest) -> list[int]:
    """Those from tile to tile. Vectors run along the last."""
    return [axis for axis, stride in enumerate(nest.arrays[A].strides) if stride == 0]


def _combination(w: Writer, coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    (scale, total), *rest = sorted(
        ((c, x) for c, x in zip(coefficients, values) if c), key=lambda t: t[0] != 1
    )
    total = total if scale == 1 else w.binary("fmul", total, scale)
    for scale, x in rest:
        total = w.binary("fadd", total, x) if scale == 1 else w.intrinsic("fmuladd", x, scale, total)
    return total


@attrs.frozen
class TransformKernel:
    nest: LoopNest
    summed: int
    matrix: tuple[tuple[float, ...], ...]
    target: Target
    shared: int | None

    def source(self) -> str:
        w, (*outer, along) = LoopNestWriter(self.nest, self.target), outer_axes(self.nest)
        lanes = lanes_for(self.nest.sizes[along], self.target.lanes)
        with w.loops(outer, {}, self.shared) as position:
            w.sweep(along, lanes, 1, functools.partial(self._tile, w, position))
        return w.text()

    def _cells(self, axes: Sequence[int]) -> Iterator[Position]:
        """Every position along some axes, in the order of the Kronecker square's rows or columns."""
        ordered = sorted(axes, key=lambda axis: -estimate(self.nest.arrays[A].strides[axis]))
        for cell in itertools.product(*(range(estimate(self.nest.sizes[axis])) for axis in ordered)):
            yield dict(zip(ordered, cell))

    def _tile(self, w: LoopNestWriter, outer: Position, slices: list[VectorSlice]) -> None:
        (slice_,), first_summed = slices, len(self.nest.sizes) - self.summed
        inputs = self._cells(range(first_summed, len(self.nest.sizes)))
        outputs = list(self._cells([x for x in range(first_summed) if x not in outer_axes(self.nest)]))
        halfway = []
        for _ in self.matrix[0]:
            row = [w.load(B, {**outer, **next(inputs)}, slice_) for _ in self.matrix[0]]
            halfway.append([_combination(w, coefficients, row) for coefficients in self.matrix])
        for j, column in enumerate(zip(*halfway)):
            for i, coefficients in enumerate(self.matrix):
                at = {**outer, **outputs[i * len(self.matrix) + j]}
                w.store_outputs(at, slice_, w.evaluate(at, slice_, _combination(w, coefficients, column)))
