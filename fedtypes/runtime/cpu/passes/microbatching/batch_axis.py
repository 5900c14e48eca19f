"""Finds the loops that treat the rows of a batch apart, and narrows them to some of those rows.

It goes by addresses, not by ops. A buffer has rows if it lies in memory as `[any, rows, stride]`, and a loop
treats them apart if each of its views either stays within the row at work or is the same for all rows.
"""

import collections
from collections.abc import Iterable, Mapping

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.ir.statements import Block, Factors, Loop, Repeat, Store, loops_in, walk
from fedtypes.runtime.cpu.ir.views import Buffer, Mode, Tangled, View, by_axis, replace_views


@attrs.frozen
class Path:
    """A view's modes: those `outside` the rows, the `stride` from row to row, and those `inside` one."""

    outside: tuple[Mode, ...]
    stride: Dim
    inside: tuple[Mode, ...]


@attrs.frozen
class Cut:
    """Where the rows run in a loop: among its elements, or if `in_depth` among the terms of its product."""

    paths: Mapping[View, Path]
    in_depth: bool


@attrs.frozen
class Batch:
    """`size` rows, with the stride of each buffer that has them and the cut of each loop that parts them."""

    size: Dim
    strides: Mapping[Buffer, Dim]
    cuts: Mapping[Loop, Cut]


def sums_of(loop: Loop, cut: Cut) -> list[Buffer]:
    """The buffers to which all rows contribute."""
    targets = [store.target for store in loop.stores if cut.in_depth or cut.paths[store.target].stride == 0]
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
    """Takes `seed` for so many `passes` over `size` rows, and follows those from buffer to buffer."""
    strides: dict[Buffer, Dim] = {}
    cuts: dict[Loop, Cut] = {}
    pending = {seed}
    while pending:
        pending.remove(loop := min(pending, key=loops.order.__getitem__))
        outer = passes if loop is seed else _outer_count(loop, size, strides)
        if outer is None or not (cut := _cut(loop, outer, size)) or not _agrees(cut, strides, strict=False):
            continue
        cuts[loop] = cut
        for view, path in cut.paths.items():
            if view.buffer is not None and view.buffer not in strides and path.stride != 0:
                strides[view.buffer] = path.stride
                pending.update(user for user in loops.users[view.buffer] if user not in cuts)
    sound = {
        loop: cut
        for loop, cut in cuts.items()
        if _agrees(cut, strides, strict=True)
        and all(_stays_in_row(view, path, size, loops.last_steps) for view, path in cut.paths.items())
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


def _cut(loop: Loop, outer: Dim, size: Dim) -> Cut | None:
    """Takes the loop for `outer` passes over `size` rows, if all its views allow that."""
    in_depth = dims.divide(loop.count, outer * size) is None
    if in_depth and (loop.factors is None or dims.divide(outer, loop.count) is None):
        return None
    paths = {}
    for view in [loop.factors.left, loop.factors.right] if loop.factors and in_depth else loop.views:
        inner = dims.divide(dims.product(count for count, _ in view.modes), outer * size)
        if inner is None:
            return None
        try:
            outside, rows, inside = by_axis(view, (outer, size, inner))
        except Tangled:
            return None
        if len(rows) != 1 or not dims.never_negative(rows[0][1]):
            return None
        paths[view] = Path(tuple(outside), rows[0][1], tuple(inside))
    overwrites = not in_depth and any(paths[s.target].stride == 0 and not s.combine for s in loop.stores)
    return None if overwrites else Cut(paths, in_depth)


def _agrees(cut: Cut, strides: Mapping[Buffer, Dim], *, strict: bool) -> bool:
    """Whether the views step through rows as their buffers do. If `strict`, other buffers have no rows."""
    return all(
        strides.get(view.buffer, 0 if strict else path.stride) == path.stride
        for view, path in cut.paths.items()
        if view.buffer is not None
    )


def _in_passes(distance: Dim, span: Dim) -> tuple[Dim, Dim]:
    """A distance as a number of whole passes over the rows, each of `span` elements, and the rest."""
    passes: Dim = 0
    for monomial, coefficient in dims.terms(distance):
        whole = int(coefficient / span) * span if isinstance(span, int) else coefficient
        passes += dims.divide(whole * dims.product(map(dims.of, monomial)), span) or 0
    return passes, distance - passes * span


def _stays_in_row(view: View, path: Path, size: Dim, last_steps: Mapping[Symbol, Dim]) -> bool:
    """Whether it can be proved that, in every step of the scans around it, the view meets no other row."""
    if view.buffer is None or path.stride == 0:
        return True
    span = size * path.stride
    start = _in_passes(view.offset, span)[1]
    low = high = dims.substitute(start, dict.fromkeys(last_steps, 0))
    moves = [(count - 1, _in_passes(stride, span)[1]) for count, stride in (*path.outside, *path.inside)]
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
    return dims.never_negative(low) and dims.never_negative(path.stride - 1 - high)


@attrs.frozen
class Chunk:
    """`count` rows from the row `first`, of a batch of `size`.

    Attributes:
        scratch: For each buffer that only the chunk uses, a smaller one that holds just its rows.
    """

    size: Dim
    first: Dim
    count: Dim
    scratch: Mapping[Buffer, Buffer]

    def view(self, view: View, path: Path) -> View:
        row = (self.count, path.stride)
        if view.buffer is None or view.buffer not in self.scratch:
            offset = view.offset + self.first * path.stride
            return View(view.buffer, view.dtype, offset, (*path.outside, row, *path.inside))

        def closer(distance: Dim) -> Dim:
            passes, rest = _in_passes(distance, self.size * path.stride)
            return passes * self.count * path.stride + rest

        def modes(old: Iterable[Mode]) -> list[Mode]:
            return [(count, closer(stride)) for count, stride in old]

        buffer = self.scratch[view.buffer]
        return View(buffer, view.dtype, closer(view.offset), (*modes(path.outside), row, *modes(path.inside)))

    def loop(self, loop: Loop, cut: Cut) -> Loop:
        def narrowed(view: View) -> View:
            return self.view(view, cut.paths[view]) if view in cut.paths else view

        def share(total: Dim, has_rows: bool) -> Dim:
            return total // self.size * self.count if has_rows else total

        values = replace_views([store.value for store in loop.stores], narrowed)
        stores = [Store(narrowed(s.target), x, s.combine, s.adds) for s, x in zip(loop.stores, values)]
        f = loop.factors
        factors = f and Factors(narrowed(f.left), narrowed(f.right), share(f.depth, cut.in_depth), f.dot)
        return Loop(share(loop.count, not cut.in_depth), tuple(stores), loop.spans, factors)
