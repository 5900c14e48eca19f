"""For a mesh, keeps each device's columns of a weight together while a loop trains it.

Where their columns alternate, a core's prefetcher takes cache lines that another is about to write. Between
cores without a common cache, this false sharing costs more than the second core gains. Only addresses change
here: a weight is left as it is if sharding it would change the order of any sum.
"""

from collections.abc import Iterator

import attrs

from fedtypes.runtime.cpu.codegen.kernel_spec import kernel_spec
from fedtypes.runtime.cpu.ir.statements import (
    Block,
    Loop,
    Microbatches,
    Repeat,
    Statement,
    Store,
    While,
    with_blocks,
    with_views,
)
from fedtypes.runtime.cpu.ir.views import Buffer, Mode, View
from fedtypes.runtime.cpu.lowering.layouts import row_stride

_LEAST_COLUMNS, _LEAST_ELEMENTS = 32, 1 << 13  # Of one shard.


class _Unsuited(Exception):
    """A statement uses the weight in a way that shards would change."""


@attrs.frozen
class _Weight:
    """A matrix whose rows are `stride` apart in `plain`, and `narrow_stride` apart in each of its shards."""

    plain: Buffer
    sharded: Buffer
    shards: int
    rows: int
    columns: int
    stride: int
    narrow_stride: int

    @property
    def whole(self) -> View:
        return View(self.plain, self.plain.dtype, 0, ((self.rows, self.stride), (self.columns, 1)))

    def view(self, view: View) -> View:
        if view.buffer is not self.plain:
            return view
        if view.offset != 0 or [stride for _, stride in view.modes].count(1) > 1:
            raise _Unsuited
        modes = tuple(new for mode in view.modes for new in self._modes(mode))
        return View(self.sharded, view.dtype, 0, modes)

    def _modes(self, mode: Mode) -> list[Mode]:
        size, stride = mode
        across: list[Mode] = [
            (self.shards, self.rows * self.narrow_stride),
            (self.columns // self.shards, 1),
        ]
        if isinstance(stride, int) and stride % self.stride == 0:
            return [(size, stride // self.stride * self.narrow_stride)]
        if mode == (self.columns, 1):
            return across
        if (mode,) == self.whole.modes:
            return [(self.rows, self.narrow_stride), *across]
        raise _Unsuited


def shard_weights(block: Block, threads: int) -> Iterator[Statement]:
    for statement in block:
        statement = with_blocks(statement, lambda inner: shard_weights(inner, threads))
        copies_back = []
        for weight in {weight.plain: weight for weight in _trained_by(statement, threads)}.values():
            try:
                statement = _with_shards(statement, weight)
            except _Unsuited:
                continue
            plain, sharded, count = weight.whole, weight.view(weight.whole), weight.rows * weight.columns
            yield Loop(count, (Store(sharded, plain),), (None,))
            copies_back.append(Loop(count, (Store(plain, sharded),), (None,)))
        yield from (statement, *copies_back)


def _trained_by(statement: Statement, threads: int) -> Iterator[_Weight]:
    """The large matrices that a product updates in place, in each step of this loop."""
    for loop in statement.blocks[-1] if threads > 1 and isinstance(statement, Repeat | While) else ():
        if not isinstance(loop, Loop) or not loop.contraction or not (spec := kernel_spec(loop)):
            continue
        count, columns = loop.count, (1, *spec.sizes)[-1 - spec.summed]
        if not isinstance(count, int) or not isinstance(columns, int) or columns % threads:
            continue
        if columns < threads * _LEAST_COLUMNS or count < threads * _LEAST_ELEMENTS:
            continue
        for target in (store.target for store in loop.stores if store.target in loop.loads):
            stride = columns if target.is_contiguous else target.modes[0][1]
            assert target.buffer is not None
            if isinstance(stride, int) and target.buffer.size == (rows := count // columns) * stride:
                narrow = row_stride(columns // threads, target.dtype)
                sharded = Buffer(target.dtype, threads * rows * narrow, shard=rows * narrow)
                weight = _Weight(target.buffer, sharded, threads, rows, columns, stride, narrow)
                if weight.whole == target:
                    yield weight


def _with_shards(statement: Statement, weight: _Weight) -> Statement:
    if weight.plain not in statement.reads | statement.writes:
        return statement
    if isinstance(statement, Loop):
        return _loop_with_shards(statement, weight)
    if isinstance(statement, Microbatches) or not statement.blocks:
        raise _Unsuited
    return with_blocks(statement, lambda block: [_with_shards(inner, weight) for inner in block])


def _loop_with_shards(loop: Loop, weight: _Weight) -> Loop:
    new = with_views(loop, weight.view)
    old_nest, new_nest = kernel_spec(loop), kernel_spec(new)
    is_summing = any(store.combine or store.adds for store in loop.stores)
    if is_summing or old_nest is None or new_nest is None or old_nest.summed != new_nest.summed:
        raise _Unsuited
    return new
