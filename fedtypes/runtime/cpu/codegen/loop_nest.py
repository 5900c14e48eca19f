"""What vector kernels share: a nest of loops over strided arrays, and the expression at its heart."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.runtime.cpu.codegen import elementwise
from fedtypes.runtime.cpu.codegen.writer import Index, Value, Writer, element_of, index, suffix, vector
from fedtypes.runtime.cpu.native.target import Target


@attrs.frozen
class Unknown:
    """A size or stride that arrives as an operand, after those of the arrays."""

    position: int
    estimate: int


Extent = int | Unknown


def estimate(extent: Extent) -> int:
    return extent if isinstance(extent, int) else extent.estimate


def is_at_most(factors: Sequence[Extent], limit: int) -> bool:
    """Whether their product is known, and within the limit."""
    return all(isinstance(x, int) for x in factors) and math.prod(map(estimate, factors)) <= limit


@attrs.frozen
class Access:
    """An array, with its stride in elements on each axis. A counter has no memory: it is its position."""

    dtype: np.dtype[Any]
    strides: tuple[Extent, ...]
    is_counter: bool = False


@attrs.frozen
class Step:
    """`function` of earlier steps. "load" reads the array `args[0]`, and "product" is a product's result."""

    function: str
    dtype: np.dtype[Any]
    args: tuple[int, ...]


@attrs.frozen
class Output:
    """Stores a step. `combine` reduces it over the axes of stride 0; with `adds` it joins what is there."""

    array: int
    step: int
    combine: str | None = None
    adds: bool = False


@attrs.frozen
class LoopNest:
    sizes: tuple[Extent, ...]
    arrays: tuple[Access, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]


@attrs.frozen
class VectorSlice:
    """A vector along `axis` from `start`. `count` is the number of its lanes in use, if not all are."""

    axis: int | None
    start: Index
    lanes: int
    count: Index | None = None


Position = Mapping[int, Index]


def lanes_for(size: Extent, most: int) -> int:
    return min(most, 1 << (size - 1).bit_length()) if isinstance(size, int) else most


class LoopNestWriter(Writer):
    def __init__(self, nest: LoopNest, target: Target) -> None:
        super().__init__()
        self.nest, self.target = nest, target
        extents = [*nest.sizes, *(stride for array in nest.arrays for stride in array.strides)]
        unknown = {x: self.operand(len(nest.arrays) + x.position) for x in extents if isinstance(x, Unknown)}
        self._unknowns = len(unknown)
        self.sizes: list[Index] = [x if isinstance(x, int) else unknown[x] for x in nest.sizes]
        self.strides = [[x if isinstance(x, int) else unknown[x] for x in a.strides] for a in nest.arrays]
        self._bases = [self.operand(i, "i64" if a.is_counter else "ptr") for i, a in enumerate(nest.arrays)]
        # Read here, a scalar is out of reach of the stores, and what follows from it leaves the loops.
        loaded = [step.args[0] for step in nest.steps if step.function == "load"]
        self._scalars = {i: self.scalar(i, {}) for i in loaded if all(s == 0 for s in nest.arrays[i].strides)}

    @contextlib.contextmanager
    def loops(self, axes: Sequence[int], outer: Position, shared: int | None = None) -> Iterator[Position]:
        """Loops over `axes`, and over `shared` only this part's share."""
        position = dict(outer)
        with contextlib.ExitStack() as stack:
            for axis in axes:
                bounds = self.share(self.sizes[axis]) if axis == shared else (0, self.sizes[axis])
                position[axis] = stack.enter_context(self.loop(*bounds))
            yield position

    def sweep(
        self,
        axis: int | None,
        lanes: int,
        group: int,
        body: Callable[[list[VectorSlice]], None],
        bounds: tuple[Index, Index] | None = None,
        size: Index | None = None,
    ) -> None:
        """Covers `axis` with vectors, which `body` gets `group` at a time and then as they remain.

        `bounds` selects some of those groups, of which the remainder is the last. `size` replaces the axis's.
        """
        if axis is None:
            body([VectorSlice(None, 0, 1)])
            return
        size, width = self.sizes[axis] if size is None else size, lanes * group
        groups = self.div(size, width)
        first, stop = bounds or (0, groups)
        end = self.mul(groups, width)
        if groups != 0:
            with self.loop(first, stop if bounds is None else self.min(stop, groups)) as i:
                start = self.mul(i, width)
                body([VectorSlice(axis, self.add(start, k * lanes), lanes) for k in range(group)])
        if size == end:
            return
        with contextlib.ExitStack() as stack:
            if bounds is not None:
                has_rest = (
                    self.compare("sle", index(first), index(groups)),
                    self.compare("sgt", index(stop), index(groups)),
                )
                stack.enter_context(self.when(self.binary("and", *has_rest)))
            if isinstance(size, int) and isinstance(end, int):
                starts = range(end, size, lanes)
                body([VectorSlice(axis, s, lanes, size - s if size - s < lanes else None) for s in starts])
            else:
                with self.loop(end, size, lanes) as start:
                    body([VectorSlice(axis, start, lanes, self.add(size, self.mul(start, -1)))])

    def shared_groups(self, size: Index, width: int) -> tuple[Index, Index]:
        """The bounds of this part's groups of `width`, for `sweep`."""
        return self.share(self.div(self.add(size, width - 1), width))

    def flat_index(self, axes: Sequence[int], position: Position) -> Index:
        """The number of a position, if those along `axes` are counted in row-major order."""
        total: Index = 0
        for axis in axes:
            total = self.add(self.mul(total, self.sizes[axis]), position[axis])
        return total

    def operand_after_sizes(self) -> Value:
        """A pointer that follows the arrays and the unknown sizes among the operands."""
        return self.operand(len(self.nest.arrays) + self._unknowns, "ptr")

    def _element(self, array: int) -> str:
        return "i8" if self._is_bool(array) else element_of(self.nest.arrays[array].dtype)

    def _is_bool(self, array: int) -> bool:
        return self.nest.arrays[array].dtype.kind == "b"

    def _distance(self, array: int, position: Position) -> Index:
        total: Index = 0
        for axis, at in position.items():
            total = self.add(total, self.mul(at, self.strides[array][axis]))
        return total

    def address(self, array: int, position: Position) -> Value:
        """The known part of the distance is added last, so that the elements of a tile share one pointer."""
        element, variable, known = self._element(array), dict(position), 0
        for axis, at in position.items():
            if isinstance(stride := self.strides[array][axis], int):
                variable[axis], shift = self.split(at)
                known += shift * stride
        pointer = self.offset(self._bases[array], element, self._distance(array, variable))
        return self.offset(pointer, element, known)

    def _from_memory(self, array: int, value: Value) -> Value:
        return self.compare("ne", value, 0) if self._is_bool(array) else value

    def scalar(self, array: int, position: Position) -> Value:
        access = self.nest.arrays[array]
        if access.is_counter:
            count = index(self.add(self._bases[array], self._distance(array, position)))
            return self.convert("trunc", count, element_of(access.dtype))
        element = self._element(array)
        text = f"load {element}, {self.address(array, position)}, align {access.dtype.itemsize}"
        return self._from_memory(array, self.emit(index(0), text, element))

    def mask(self, slice_: VectorSlice) -> Value:
        if not isinstance(slice_.count, Value):
            return vector("i1", [slice_.count is None or lane < slice_.count for lane in range(slice_.lanes)])
        count = self.splat(self.convert("trunc", slice_.count, "i32"), slice_.lanes)
        return self.compare("slt", vector("i32", range(slice_.lanes)), count)

    def _locate(self, array: int, position: Position, slice_: VectorSlice) -> tuple[Position, Index]:
        if slice_.axis is None:
            return position, 0
        return {**position, slice_.axis: slice_.start}, self.strides[array][slice_.axis]

    def lane_position(self, slice_: VectorSlice, lane: int) -> dict[int, Index]:
        """Where one lane of a slice is. Lanes past the end repeat the last."""
        if slice_.axis is None:
            return {}
        if isinstance(slice_.count, Value):
            last = index(self.add(slice_.count, -1))
            return {slice_.axis: self.add(slice_.start, self.intrinsic("smin", last, lane))}
        return {slice_.axis: self.add(slice_.start, min(lane, (slice_.count or slice_.lanes) - 1))}

    def _spread(self, stride: Index, lanes: int) -> Value:
        return self.binary("mul", self.splat(index(stride), lanes), vector("i64", range(lanes)))

    def load(self, array: int, position: Position, slice_: VectorSlice) -> Value:
        """Lanes that are not in use may hold anything, but are never read from memory."""
        at, stride = self._locate(array, position, slice_)
        access, element = self.nest.arrays[array], self._element(array)
        if stride == 0 or access.is_counter:
            first = self.splat(self._scalars.get(array) or self.scalar(array, at), slice_.lanes)
            return (
                self.binary("add", first, self.convert("trunc", self._spread(stride, slice_.lanes), element))
                if stride != 0
                else first
            )
        pointer, zeros = self.address(array, at), Value(element, slice_.lanes, "zeroinitializer")
        align = Value("i32", None, str(access.dtype.itemsize))
        if stride != 1:
            pointers = self.offset(pointer, element, self._spread(stride, slice_.lanes))
            name = f"llvm.masked.gather.{suffix(zeros)}.{suffix(pointers)}"
            value = self.call(name, zeros, pointers, align, self.mask(slice_), zeros)
        elif (count := self._plain_count(slice_)) is not None:
            like = Value(element, count, "")
            value = self.emit(like, f"load {like.type}, {pointer}, align {align.name}")
            value = self.shuffle(value, [min(lane, count) for lane in range(slice_.lanes)])
        else:
            value = self.call(
                f"llvm.masked.load.{suffix(zeros)}.p0", zeros, pointer, align, self.mask(slice_), zeros
            )
        return self._from_memory(array, value)

    def store(self, array: int, position: Position, slice_: VectorSlice, value: Value) -> None:
        at, stride = self._locate(array, position, slice_)
        value = self.convert("zext", value, self._element(array))
        pointer, align = (
            self.address(array, at),
            Value("i32", None, str(self.nest.arrays[array].dtype.itemsize)),
        )
        if stride != 1 and slice_.lanes > 1:
            pointers = self.offset(pointer, value.element, self._spread(stride, slice_.lanes))
            name = f"llvm.masked.scatter.{suffix(value)}.{suffix(pointers)}"
            self.call(name, None, value, pointers, align, self.mask(slice_))
        elif (count := self._plain_count(slice_)) == 1:
            # LLVM 22 aborts on some shuffles down to one lane.
            first = self.emit(index(0), f"extractelement {value}, i32 0", value.element)
            self.line(f"store {first}, {pointer}, align {align.name}")
        elif count is not None:
            self.line(f"store {self.shuffle(value, range(count))}, {pointer}, align {align.name}")
        else:
            self.call(f"llvm.masked.store.{suffix(value)}.p0", None, value, pointer, align, self.mask(slice_))

    def _plain_count(self, slice_: VectorSlice) -> int | None:
        """The lanes to move with plain loads and stores, or None if a mask serves better."""
        if not isinstance(slice_.count, int):
            return slice_.lanes if slice_.count is None else None
        return None if self.target.masks and slice_.count.bit_count() > 1 else slice_.count

    def evaluate(self, position: Position, slice_: VectorSlice, product: Value | None = None) -> list[Value]:
        """The value of each step."""
        values: list[Value] = []
        for step in self.nest.steps:
            if step.function == "load":
                values.append(self.load(step.args[0], position, slice_))
            elif step.function == "product":
                assert product is not None
                values.append(product)
            else:
                source, args = self.nest.steps[step.args[0]].dtype, [values[i] for i in step.args]
                values.append(elementwise.compute(self, step.function, source, step.dtype, args))
        return values

    def combine(self, function: str, array: int, a: Value, b: Value) -> Value:
        dtype = self.nest.arrays[array].dtype
        return elementwise.compute(self, function, dtype, dtype, [a, b])

    def store_outputs(self, position: Position, slice_: VectorSlice, values: Sequence[Value]) -> None:
        """Stores the outputs that are not reductions."""
        for output in self.nest.outputs:
            if output.combine is None:
                value = values[output.step]
                if output.adds:
                    value = self.combine(
                        "add", output.array, self.load(output.array, position, slice_), value
                    )
                self.store(output.array, position, slice_, value)
