"""Chooses the kernel for a `Loop`."""

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.codegen import tiling
from fedtypes.runtime.cpu.codegen.kernel_spec import Description, describe
from fedtypes.runtime.cpu.codegen.loops import LoopKernel, shared_axis
from fedtypes.runtime.cpu.codegen.products import ProductKernel
from fedtypes.runtime.cpu.codegen.transposition import TransposeKernel, transposed_axes
from fedtypes.runtime.cpu.ir.statements import Loop
from fedtypes.runtime.cpu.ir.views import View
from fedtypes.runtime.cpu.native.loader import Kernel
from fedtypes.runtime.cpu.vm.program import Options

# The least work that repays waking a team, in elements and in multiplications.
_SHARED_LOOP, _SHARED_PRODUCT = 1 << 14, 1 << 17


@attrs.frozen
class Selection:
    """A mesh splits the kernel when `surplus` is positive."""

    kernel: Kernel
    operands: tuple[View | Dim, ...]
    surplus: Dim


def _shareable_axes(loop: Loop, described: Description) -> range:
    """The axes along which two parts never add to the same element. Stripes are split as they lie."""
    for store in (store for store in loop.stores if store.adds and not store.target.is_contiguous):
        (size, stride), *inner = store.target.modes
        reach = sum((count - 1) * step for count, step in inner)
        is_first_axis = described.sizes[0] == size
        return range(is_first_axis and dims.never_negative(stride - reach - 1))
    kept = range(len(described.sizes) - described.summed)
    for view, array in zip(described.operands, described.nest.arrays):
        if isinstance(view, View) and view.buffer and view.buffer.stripe in array.strides[: len(kept)]:
            axis = array.strides.index(view.buffer.stripe)
            return range(axis, axis + 1)
    return kept


def select_kernel(loop: Loop, options: Options) -> Selection:
    described, target = describe(loop), options.target
    assert described is not None
    surplus = loop.count * loop.factors.depth - _SHARED_PRODUCT if loop.factors else loop.count - _SHARED_LOOP
    is_large = options.team > 1 and not dims.never_negative(-surplus)
    nest, shareable = described.nest, _shareable_axes(loop, described) if is_large else range(0)
    kernel: Kernel
    if loop.factors:
        tiles = tiling.tile(nest, described.summed, loop.factors.dot, target, shareable)
        kernel, is_shared = ProductKernel(nest, tiles, target), tiles.shared is not None
    elif axes := transposed_axes(nest):
        kernel, is_shared = TransposeKernel(nest, axes, target, is_large), is_large
    else:
        axis = shared_axis(nest, target.lanes, shareable)
        kernel, is_shared = LoopKernel(nest, target, axis), axis is not None
    return Selection(kernel, described.operands, surplus if is_shared else 0)
