"""Copies between arrays that are contiguous along different axes, a square of registers at a time."""

import functools
from collections.abc import Sequence

import attrs

from fedtypes.runtime.cpu.codegen.loop_nest import LoopNest, LoopNestWriter, Position, VectorSlice, estimate
from fedtypes.runtime.cpu.codegen.writer import Index, Value, Writer, index
from fedtypes.runtime.cpu.native.target import Target

_SOURCE, _TARGET = 0, 1
_NARROWEST = 4
_WHOLE_VECTORS = 16  # A run of a multiple of this many elements wastes no lane on any machine.
_STRIP = 32  # The source rows that are read side by side, so that whole cache lines are written.

Run = tuple[int, ...]  # Axes that together are contiguous in one array, the innermost first.


def _run(nest: LoopNest, array: int, taken: Sequence[int]) -> Run:
    """A short axis, such as a convolution's window, is joined with those that continue it in memory."""
    strides, run, length = nest.arrays[array].strides, list[int](), 1
    while (
        length % _WHOLE_VECTORS
        and length in strides
        and (axis := strides.index(length)) not in (*taken, *run)
    ):
        run.append(axis)
        if not isinstance(size := nest.sizes[axis], int):
            break
        length *= size
    return tuple(run)


def transposed_runs(nest: LoopNest) -> tuple[Run, Run] | None:
    """If the nest is such a copy, the runs along which it reads and writes."""
    if len(nest.steps) != 1 or len(nest.arrays) != 2 or nest.outputs[0].combine or nest.outputs[0].adds:
        return None
    if any(array.is_counter or 1 not in array.strides for array in nest.arrays):
        return None
    read = _run(nest, _SOURCE, [nest.arrays[_TARGET].strides.index(1)])
    written = _run(nest, _TARGET, read) if read else ()
    lengths = [
        functools.reduce(lambda n, axis: n * estimate(nest.sizes[axis]), run, 1) for run in (read, written)
    ]
    return (read, written) if min(lengths) >= _NARROWEST else None


def transposed_square(w: Writer, vectors: list[Value]) -> list[Value]:
    """Transposes squares of four lanes and then those squares, as shuffles within 128 bits are cheaper."""
    lanes = len(vectors)

    def exchange(distance: int, unit: int, picks: Sequence[Sequence[int]]) -> None:
        for i in (i for i in range(lanes) if not i & distance):
            pair = vectors[i], vectors[i + distance]
            for at, pattern in zip((i, i + distance), picks):
                order = [
                    base + k % unit + lanes * (k // unit) for base in range(0, lanes, unit) for k in pattern
                ]
                vectors[at] = w.shuffle(pair[0], order, pair[1])

    vectors, half = list(vectors), 1
    if lanes >= 4:
        exchange(2, 4, [(0, 4, 1, 5), (2, 6, 3, 7)])
        exchange(1, 4, [(0, 4, 1, 5), (2, 6, 3, 7)])
        half = 4
    while half < lanes:
        low = [*range(half), *range(2 * half, 3 * half)]
        exchange(half, 2 * half, [low, [k + half for k in low]])
        half *= 2
    return vectors


@attrs.frozen
class TransposeKernel:
    nest: LoopNest
    runs: tuple[Run, Run]
    target: Target
    shared: bool

    def source(self) -> str:
        w, (read, written) = LoopNestWriter(self.nest, self.target), self.runs
        lanes = min(self.target.lanes, 8 if self.target.registers < 32 else 16)
        rows, columns = (functools.reduce(w.mul, (w.sizes[axis] for axis in run)) for run in (written, read))
        outer = [axis for axis in range(len(w.sizes)) if axis not in read + written]
        strips = w.div(w.add(rows, _STRIP - 1), _STRIP)
        with (
            w.loops(outer, {}) as position,
            w.loop(*(w.share(strips) if self.shared else (0, strips))) as strip,
        ):
            bounds = w.mul(strip, _STRIP // lanes), w.mul(w.add(strip, 1), _STRIP // lanes)

            def across_strip(incoming: list[VectorSlice]) -> None:
                def square(outgoing: list[VectorSlice]) -> None:
                    self._copy_square(w, position, incoming[0], outgoing[0])

                w.sweep(written[0], lanes, 1, square, bounds, rows)

            w.sweep(read[0], lanes, 1, across_strip, None, columns)
        return w.text()

    def _copy_square(
        self, w: LoopNestWriter, outer: Position, incoming: VectorSlice, outgoing: VectorSlice
    ) -> None:
        def at(run: Run, slice_: VectorSlice, lane: int) -> Position:
            position: dict[int, Index] = dict(outer)
            rest = w.lane_position(slice_, lane)[run[0]]
            for axis in run[:-1]:
                rest, position[axis] = w.divmod(rest, estimate(self.nest.sizes[axis]))
            return {**position, run[-1]: rest}

        lanes, (read, written) = incoming.lanes, self.runs
        vectors = transposed_square(
            w, [w.load(_SOURCE, at(written, outgoing, i), incoming) for i in range(lanes)]
        )
        for i, vector in enumerate(vectors[: incoming.count if isinstance(incoming.count, int) else lanes]):
            if isinstance(incoming.count, Value):
                with w.when(w.compare("slt", index(i), incoming.count)):
                    w.store(_TARGET, at(read, incoming, i), outgoing, vector)
            else:
                w.store(_TARGET, at(read, incoming, i), outgoing, vector)
