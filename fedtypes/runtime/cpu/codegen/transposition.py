"""Copies between arrays that are contiguous along different axes, a square of registers at a time."""

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import LoopNest, LoopNestWriter, Position, VectorSlice, estimate
from fedtypes.runtime.cpu.codegen.writer import Value, index
from fedtypes.runtime.cpu.native.target import Target

_SOURCE, _TARGET = 0, 1
_NARROWEST = 4


def transposed_axes(nest: LoopNest) -> tuple[int, int] | None:
    """If the nest is such a copy, the axes along which it reads and writes."""
    if len(nest.steps) != 1 or len(nest.arrays) != 2 or nest.outputs[0].combine or nest.outputs[0].adds:
        return None
    if any(array.is_counter or 1 not in array.strides for array in nest.arrays):
        return None
    read, written = (array.strides.index(1) for array in nest.arrays)
    is_wide = min(estimate(nest.sizes[read]), estimate(nest.sizes[written])) >= _NARROWEST
    return (read, written) if read != written and is_wide else None


@attrs.frozen
class TransposeKernel:
    nest: LoopNest
    axes: tuple[int, int]
    target: Target
    shared: bool

    def source(self) -> str:
        w, (read, written), lanes = LoopNestWriter(self.nest, self.target), self.axes, self.target.lanes
        with w.loops([axis for axis in range(len(self.nest.sizes)) if axis not in self.axes], {}) as position:

            def strip(outgoing: list[VectorSlice]) -> None:
                w.sweep(read, lanes, 1, lambda incoming: _copy_square(w, position, incoming[0], outgoing[0]))

            w.sweep(written, lanes, 1, strip, self.shared)
        return w.text()


def _copy_square(w: LoopNestWriter, outer: Position, incoming: VectorSlice, outgoing: VectorSlice) -> None:
    lanes = incoming.lanes
    vectors = [w.load(_SOURCE, {**outer, **w.lane_position(outgoing, i)}, incoming) for i in range(lanes)]
    # Interleaving the two halves of the list, as often as a lane's number has bits, transposes it.
    for _ in range(lanes.bit_length() - 1):
        vectors = [
            w.shuffle(a, [start + i // 2 + lanes * (i % 2) for i in range(lanes)], b)
            for a, b in zip(vectors, vectors[lanes // 2 :])
            for start in (0, lanes // 2)
        ]
    for i, vector in enumerate(vectors[: incoming.count if isinstance(incoming.count, int) else lanes]):
        position = {**outer, **w.lane_position(incoming, i)}
        if isinstance(incoming.count, Value):
            with w.when(w.compare("slt", index(i), incoming.count)):
                w.store(_TARGET, position, outgoing, vector)
        else:
            w.store(_TARGET, position, outgoing, vector)
