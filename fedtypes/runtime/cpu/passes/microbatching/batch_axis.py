"""Traces a batch axis through a block's loops, and restricts those loops to some of its rows.

It goes by addresses, not by ops. A buffer has the axis if its layout is `[any, rows, stride]`. A loop
can be split along it if each of its views either stays within the current row or is the same for all rows.
"""

import collections
from collections.abc import Iterable, Mapping

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.ir.statements import Block, Loop, Repeat, Store, loops_in, walk
from fedtypes.runtime.cpu.ir.views import Buffer, Mode, NotStrided, View, by_axis, replace_views


@attrs.frozen
class AxisSplit:
    """A view's modes: those `outside` the rows, the `stride` from row to row, and those `inside` one."""

    outside: tuple[Mode, ...]
    stride: Dim
    inside: tuple[Mode, ...]


@attrs.frozen
class LoopSplit:
    """The batch axis in each view of a loop. If `in_depth`, the product of the loop sums over it."""

    axes: Mapping[View, AxisSplit]
    in_depth: bool


@attrs.frozen
class Batch:
    """A batch axis of `size` rows: its stride in each buffer that has it, and its place in each loop."""

    size: Dim
    strides: Mapping[Buffer, Dim]
    splits: Mapping[Loop, LoopSplit]


def sums_of(loop: Loop, split: LoopSplit) -> list[Buffer]:
    """The buffers to which all rows contribute."""
    targets = [
        store.target for store in loop.stores if split.in_depth or split.axes[store.target].stride == 0
    ]
    return [target.buffer for target in targets if target.buffer is not None]


@attrs.frozen
class Loops:
    """What `follow_rows` looks up about a block: the users of each buffer, and each index's last value."""

    order: Mapping[Loop, int]
    users: Mapping[Buffer, list[Loop]]
    last_steps: Mapping[Symbol, Dim]

    @staticmethod
    def of(block: Block) -> "Loops":
        order, users = {loop: i for i, loop in enumerate(loops_in(block))}, collections.defaultdict(list)
        for loop in order:
            for buffer in loop.reads | loop.writes:
                users[buffer].append(loop)
        return Loops(order, users, {s.index: s.count - 1 for s in walk(block) if isinstance(s, Repeat)})


def follow_rows(loops: Loops, seed: Loop, passes: Dim, size: Dim) -> Batch:
    """Assumes that `seed` iterates as `[passes, size, ...]`, and follows that axis from buffer to buffer."""
    strides: dict[Buffer, Dim] = {}
    splits: dict[Loop, LoopSplit] = {}
    pending = {seed}
    while pending:
        pending.remove(loop := min(pending, key=loops.order.__getitem__))
        outer = passes if loop is seed else _outer_count(loop, size, strides)
        if (
            outer is None
            or not (split := _split_loop(loop, outer, size))
            or not _agrees(split, strides, strict=False)
        ):
            continue
        splits[loop] = split
        for view, axis in split.axes.items():
            if view.buffer is not None and view.buffer not in strides and axis.stride != 0:
                strides[view.buffer] = axis.stride
                pending.update(user for user in loops.users[view.buffer] if user not in splits)
    sound = {
        loop: split
        for loop, split in splits.items()
        if _agrees(split, strides, strict=True)
        and all(_stays_in_row(view, axis, size, loops.last_steps) for view, axis in split.axes.items())
    }
    return Batch(size, strides, sound)


def _outer_count(loop: Loop, size: Dim, strides: Mapping[Buffer, Dim]) -> Dim | None:
    """How often the loop passes over all rows, going by a buffer whose rows are known."""
    for view in loop.views:
        if view.buffer is None or view.buffer not in strides:
            continue
        outer: Dim = 1
        for count, stride in view.modes:
            in_row = dims.divide(strides[view.buffer], stride)
            passes = None if in_row is None else dims.divide(count, in_row * size)
            if passes is not None and dims.never_negative(passes):
                return outer * passes
            outer *= count
    return None


def _split_loop(loop: Loop, outer: Dim, size: Dim) -> LoopSplit | None:
    """Splits the loop's iterations as `[outer, size, ...]`, if all its views allow that."""
    in_depth = dims.divide(loop.count, outer * size) is None
    if in_depth and (loop.contraction is None or dims.divide(outer, loop.count) is None):
        return None
    axes = {}
    for view in (
        [loop.contraction.left, loop.contraction.right] if loop.contraction and in_depth else loop.views
    ):
        inner = dims.divide(dims.product(count for count, _ in view.modes), outer * size)
        if inner is None:
            return None
        try:
            outside, rows, inside = by_axis(view, (outer, size, inner))
        except NotStrided:
            return None
        if len(rows) != 1 or not dims.never_negative(rows[0][1]):
            return None
        axes[view] = AxisSplit(tuple(outside), rows[0][1], tuple(inside))
    if loop.contraction and loop.contraction.transform and axes[loop.contraction.left].stride != 0:
        return None  # The axis lies within a Winograd tile, which its kernel transforms as a whole.
    overwrites = not in_depth and any(axes[s.target].stride == 0 and not s.combine for s in loop.stores)
    return None if overwrites else LoopSplit(axes, in_depth)


def _agrees(split: LoopSplit, strides: Mapping[Buffer, Dim], *, strict: bool) -> bool:
    """Whether the views step through rows as their buffers do. If `strict`, other buffers have no rows."""
    return all(
        strides.get(view.buffer, 0 if strict else axis.stride) == axis.stride
        for view, axis in split.axes.items()
        if view.buffer is not None
    )


def _in_passes(distance: Dim, span: Dim) -> tuple[Dim, Dim]:
    """A distance as a number of whole passes over the rows, each of `span` elements, and the rest."""
    passes: Dim = 0
    for monomial, coefficient in dims.terms(distance):
        whole = int(coefficient / span) * span if isinstance(span, int) else coefficient
        passes += dims.divide(whole * dims.product(map(dims.of, monomial)), span) or 0
    return passes, distance - passes * span


def _stays_in_row(view: View, axis: AxisSplit, size: Dim, last_steps: Mapping[Symbol, Dim]) -> bool:
    """Whether it can be proved that, in every step of the scans around it, the view meets no other row."""
    if view.buffer is None or axis.stride == 0:
        return True
    span = size * axis.stride
    start = _in_passes(view.offset, span)[1]
    low = high = dims.substitute(start, dict.fromkeys(last_steps, 0))
    moves = [(count - 1, _in_passes(stride, span)[1]) for count, stride in (*axis.outside, *axis.inside)]
    for index in dims.symbols(start) & last_steps.keys():
        step = dims.substitute(start, {index: dims.of(index) + 1}) - start
        if not last_steps.keys().isdisjoint(dims.symbols(step)):
            return False
        moves.append((last_steps[index], step))
    for count, step in moves:
        if dims.never_negative(step):
            high += count * step
        elif dims.never_negative(-step):
            low += count * step
        else:
            return False
    return dims.never_negative(low) and dims.never_negative(axis.stride - 1 - high)


@attrs.frozen
class Microbatch:
    """`count` rows from the row `first`, of a batch of `size`.

    Attributes:
        scratch: For each buffer that only the microbatch uses, a smaller one that holds just its rows.
    """

    size: Dim
    first: Dim
    count: Dim
    scratch: Mapping[Buffer, Buffer]

    def view(self, view: View, axis: AxisSplit) -> View:
        row = (self.count, axis.stride)
        if view.buffer is None or view.buffer not in self.scratch:
            offset = view.offset + self.first * axis.stride
            return View(view.buffer, view.dtype, offset, (*axis.outside, row, *axis.inside))

        def compacted(distance: Dim) -> Dim:
            passes, rest = _in_passes(distance, self.size * axis.stride)
            return passes * self.count * axis.stride + rest

        def modes(old: Iterable[Mode]) -> list[Mode]:
            return [(count, compacted(stride)) for count, stride in old]

        buffer = self.scratch[view.buffer]
        return View(
            buffer, view.dtype, compacted(view.offset), (*modes(axis.outside), row, *modes(axis.inside))
        )

    def loop(self, loop: Loop, split: LoopSplit) -> Loop:
        def narrowed(view: View) -> View:
            return self.view(view, split.axes[view]) if view in split.axes else view

        def share(total: Dim, has_rows: bool) -> Dim:
            return total // self.size * self.count if has_rows else total

        values = replace_views([store.value for store in loop.stores], narrowed)
        stores = [Store(narrowed(s.target), x, s.combine, s.adds) for s, x in zip(loop.stores, values)]
        if (product := loop.contraction) is not None:
            depth = share(product.depth, split.in_depth)
            product = attrs.evolve(
                product, left=narrowed(product.left), right=narrowed(product.right), depth=depth
            )
        return Loop(share(loop.count, not split.in_depth), tuple(stores), loop.spans, product)
