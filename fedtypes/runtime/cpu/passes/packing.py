"""Packs the large factors of products, so that tiles read them front to back and from the cache.

Packing repays itself only over many rows. Where their number is unknown, the program keeps both forms of the
product, and each step takes the one that suits its real batch.
"""

from collections.abc import Iterator

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.codegen import tiling
from fedtypes.runtime.cpu.codegen.kernel_spec import KernelSpec, kernel_spec
from fedtypes.runtime.cpu.codegen.loop_nest import Access, Extent, LoopNest, Unknown
from fedtypes.runtime.cpu.codegen.microkernels import STREAMED_ROWS
from fedtypes.runtime.cpu.codegen.panels import PackKernel, PanelLayout
from fedtypes.runtime.cpu.codegen.products import PANEL_BLOCK_BYTES, panel_layout
from fedtypes.runtime.cpu.ir.statements import (
    Block,
    Branch,
    Contraction,
    Loop,
    Microbatches,
    Packing,
    Repeat,
    ScalarCall,
    Statement,
    copy_loop,
    only_computes,
    walk,
    with_blocks,
)
from fedtypes.runtime.cpu.ir.views import Buffer, Mode, View, whole
from fedtypes.runtime.cpu.lowering.contraction import LEAST_PACKED_BYTES
from fedtypes.runtime.cpu.lowering.layouts import dense_strides, row_stride
from fedtypes.runtime.cpu.vm.program import Options
from fedtypes.runtime.passes.estimates import estimate_size

_LEAST_ROWS, _LEAST_DEPTH = 32, 64  # A smaller product does not repay packing.
_PANEL_ROW = 192  # In bytes. A factor with rows this close together is as good as a panel.
_CACHED_BYTES = 1 << 18  # In a scan, a smaller factor stays in the cache from step to step as it lies.
_STREAMED_BYTES, _DEEPEST_STREAMED = 1 << 20, 1 << 16  # The sums of more blocks than that would drift.
# Rows this many bytes apart crowd into few sets of the cache. So many columns repay a copy that avoids that.
_WIDE_STRIDE, _LEAST_COLUMNS = 512, 128


def pack_factors(block: Block, options: Options) -> list[Statement]:
    return list(_Packer(options).block(block))


class _Packer:
    def __init__(self, options: Options) -> None:
        self.options = options
        # The outermost scan or loop over microbatches around the statement, and what will go before that.
        self.outer: Repeat | Microbatches | None = None
        self.hoisted: list[Statement] = []
        self.bound: set[Symbol] = set()  # The symbols that change within `outer`.
        self.largest: dict[Symbol, Dim] = {}  # Bounds on the sizes that change between microbatches.
        self.scratch: set[Buffer] = set()  # The temporaries of the current microbatch.

    def block(self, block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Loop):
                yield from self.loop(statement)
            elif (
                self.outer is None
                and isinstance(statement, Repeat | Microbatches)
                and only_computes(statement)
            ):
                self.outer, self.hoisted, self.bound = statement, [], _bound_by(statement)
                statement = self.nested(statement)
                self.outer = None
                yield from (*self.hoisted, statement)
            else:
                yield self.nested(statement)

    def nested(self, statement: Statement) -> Statement:
        if not isinstance(statement, Microbatches):
            return with_blocks(statement, self.block)
        self.largest, self.scratch = (
            {statement.rows: dims.minimum(statement.most_rows, statement.size)},
            set(),
        )
        body = tuple(self.block(statement.blocks[0]))
        return attrs.evolve(statement, blocks=(body,), scratch=statement.scratch | self.scratch)

    def loop(self, loop: Loop) -> list[Statement]:
        """What replaces a loop: itself, or the form of its product that suits the sizes."""
        product, spec = loop.contraction, kernel_spec(loop)
        if product is None or product.transform or spec is None or not spec.summed:
            return [loop]
        rows, columns = spec.extent(left=True, right=False), spec.extent(left=False, right=True)
        matrix_bytes = estimate_size(columns * product.depth) * product.right.dtype.itemsize
        # An unknown size is a batch, which may be far larger than its estimate.
        is_large = matrix_bytes * (1 if isinstance(product.depth * columns, int) else 4) >= LEAST_PACKED_BYTES
        must_pack = _is_transposed(spec) and not product.dot  # No other kernel reads such a factor well.
        if columns == 1 or not (must_pack or is_large):
            return [loop]
        if self.is_invariant(product) and (
            must_pack or matrix_bytes >= _CACHED_BYTES or _least(rows) >= _LEAST_ROWS
        ):
            return [loop if _is_like_a_panel(spec) else self.packed_ahead(loop, product, spec)]
        # Positive if the product has enough rows and depth to repay packing.
        surplus = dims.minimum(_surplus(rows, _LEAST_ROWS), _surplus(product.depth, _LEAST_DEPTH))
        if must_pack or dims.never_negative(surplus - 1):
            return self.packed_in_blocks(loop, product, spec)
        small = self.streamed(loop, product, spec) if _may_stream(product, spec, matrix_bytes) else loop
        if dims.never_negative(-surplus):
            return [small]
        large = self.packed_in_blocks(loop, product, spec)
        return large if large == [small] else [Branch(surplus, (tuple(large), (small,)))]

    def streamed(self, loop: Loop, product: Contraction, spec: KernelSpec) -> Loop:
        """The workspace holds the running sums. Each run of adjacent columns is padded to whole vectors."""
        layout = self.layout(spec, Packing.STREAMED)
        run = spec.sizes[layout.column]
        sums = self.temporary(product.right, loop.count // run * (run + layout.lanes))
        return attrs.evolve(loop, contraction=attrs.evolve(product, packing=Packing.STREAMED, workspace=sums))

    def is_invariant(self, product: Contraction) -> bool:
        """Whether the panels of the right factor are the same in every step of the loop around it."""
        view = product.right
        moving = (product.depth, view.offset, *(x for mode in view.modes if mode[1] != 0 for x in mode))
        return (
            self.outer is not None
            and view.buffer not in self.outer.writes
            and all(self.bound.isdisjoint(dims.symbols(size)) for size in moving)
        )

    def layout(self, spec: KernelSpec, packing: Packing) -> PanelLayout:
        return panel_layout(
            spec.nest, tiling.tile(spec.nest, spec.summed, False, self.options.target, (), packing)
        )

    def temporary(self, like: View, size: Dim) -> Buffer:
        self.scratch.add(buffer := Buffer(like.dtype, dims.substitute(size, self.largest)))
        return buffer

    def packed_in_blocks(self, loop: Loop, product: Contraction, spec: KernelSpec) -> list[Statement]:
        """The product packs its own panels, for which each thread has a part of the workspace."""
        if not _is_like_a_panel(spec):
            widest = tiling.widest_panel(self.options.target)
            each = dims.maximum(product.depth * widest, PANEL_BLOCK_BYTES // product.right.dtype.itemsize)
            panels = self.temporary(product.right, self.options.threads * each)
            product = attrs.evolve(product, dot=False, packing=Packing.IN_BLOCKS, workspace=panels)
        if not _has_crowded_left(spec):
            return [attrs.evolve(loop, contraction=product) if product.packing else loop]
        modes, size = _left_by_rows(spec, row_stride(product.depth, product.left.dtype))
        copy = View(self.temporary(product.left, size), product.left.dtype, 0, modes)
        return [
            copy_loop(copy, product.left, loop.spans),
            attrs.evolve(loop, contraction=attrs.evolve(product, left=copy)),
        ]

    def packed_ahead(self, loop: Loop, product: Contraction, spec: KernelSpec) -> Loop:
        """A call before the outer loop packs all panels."""
        layout = self.layout(spec, Packing.AHEAD)
        columns, matrices = layout.lanes * layout.width, dims.product(spec.sizes[i] for i in layout.batch)
        padded = (spec.sizes[layout.column] + columns - 1) // columns * columns
        panels = Buffer(product.right.dtype, matrices * padded * product.depth)
        nest, unknown = _right_factor_nest(spec, (*layout.batch, layout.column, *layout.summed))
        kernel = PackKernel(nest, attrs.evolve(layout, array=0), self.options.target)
        operands = (attrs.evolve(product.right, modes=()), *unknown, whole(panels, 1))
        self.hoisted.append(ScalarCall("pack", kernel, operands, 0, loop.spans[0]))
        return attrs.evolve(
            loop, contraction=attrs.evolve(product, dot=False, packing=Packing.AHEAD, workspace=panels)
        )


def _right_factor_nest(spec: KernelSpec, axes: tuple[int, ...]) -> tuple[LoopNest, list[Dim]]:
    """A nest over just the right factor, which has these `axes`, and the unknown sizes that it takes."""
    unknown: dict[Dim, Unknown] = {}

    def extents(sizes: tuple[Dim, ...]) -> tuple[Extent, ...]:
        chosen = (size if axis in axes else 1 for axis, size in enumerate(sizes))
        return tuple(
            x if isinstance(x, int) else unknown.setdefault(x, Unknown(len(unknown), 1)) for x in chosen
        )

    sizes, strides = extents(spec.sizes), extents(spec.strides[tiling.B])
    return LoopNest(sizes, (Access(spec.nest.arrays[tiling.B].dtype, strides),), (), ()), list(unknown)


def _may_stream(product: Contraction, spec: KernelSpec, matrix_bytes: int) -> bool:
    """Streaming changes the order of sums, so it must not depend on the row stride, which a mesh changes."""
    is_deep = isinstance(product.depth, int) and 2 * STREAMED_ROWS <= product.depth <= _DEEPEST_STREAMED
    return is_deep and spec.summed == 1 and not _is_transposed(spec) and matrix_bytes >= _STREAMED_BYTES


def _has_crowded_left(spec: KernelSpec) -> bool:
    """Whether to copy the left factor, whose terms lie far apart if it is a transpose, as in a gradient."""
    strides = spec.strides[tiling.A][-spec.summed :]
    return (
        isinstance(step := strides[-1], int)
        and step * spec.nest.arrays[tiling.A].dtype.itemsize >= _WIDE_STRIDE
        and estimate_size(spec.extent(left=False, right=True)) >= _LEAST_COLUMNS
        and 0 not in strides
    )


def _left_by_rows(spec: KernelSpec, row: Dim) -> tuple[tuple[Mode, ...], Dim]:
    """The modes and size of a copy of the left factor, with each sum's terms together in `row` elements."""
    kept = len(spec.sizes) - spec.summed
    moving = tuple(axis for axis in range(kept) if spec.strides[tiling.A][axis] != 0)
    outer, rows = dense_strides(spec.sizes[:kept], moving)
    inner, _ = dense_strides(spec.sizes[kept:], tuple(range(spec.summed)))
    return tuple(zip(spec.sizes, [*(row * stride for stride in outer), *inner])), rows * row


def _is_transposed(spec: KernelSpec) -> bool:
    """Whether the right factor has no contiguous columns."""
    return (0, 1) not in list(zip(*spec.strides[:2]))[: -spec.summed]


def _is_like_a_panel(spec: KernelSpec) -> bool:
    step, itemsize = spec.strides[tiling.B][-1], spec.nest.arrays[tiling.B].dtype.itemsize
    return not _is_transposed(spec) and isinstance(step, int) and 0 < step * itemsize <= _PANEL_ROW


def _bound_by(loop: Statement) -> set[Symbol]:
    inner = list(walk([loop]))
    indices = {x.index for x in inner if isinstance(x, Repeat | Microbatches)}
    return indices | {symbol for x in inner if isinstance(x, Microbatches) for symbol in (x.first, x.rows)}


def _least(size: Dim) -> int:
    """Its value for a batch of one."""
    return estimate_size(dims.substitute(size, dict.fromkeys(dims.symbols(size), 1)))


def _surplus(size: Dim, least: int) -> Dim:
    """Positive if `size` is at least `least`. It is known now if any batch but an empty one is enough."""
    return 1 if _least(size) >= least else size - least + 1
