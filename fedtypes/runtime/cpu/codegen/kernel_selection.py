"""Chooses the kernel for a `Loop`."""

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.codegen import tiling
from fedtypes.runtime.cpu.codegen.kernel_spec import KernelSpec, kernel_spec
from fedtypes.runtime.cpu.codegen.loops import LoopKernel, shared_axis
from fedtypes.runtime.cpu.codegen.products import ProductKernel
from fedtypes.runtime.cpu.codegen.transposition import TransposeKernel, transposed_axes
from fedtypes.runtime.cpu.ir.statements import Loop
from fedtypes.runtime.cpu.ir.views import View
from fedtypes.runtime.cpu.native.loader import Kernel
from fedtypes.runtime.cpu.vm.program import Options

# The least work that repays waking other threads, in elements and in multiplications.
_SHARED_LOOP, _SHARED_PRODUCT = 1 << 14, 1 << 17


@attrs.frozen
class Selection:
    """A kernel and its operands. `surplus` is its work minus the threshold for using several threads."""

    kernel: Kernel
    operands: tuple[View | Dim, ...]
    surplus: Dim


def _shareable_axes(loop: Loop, spec: KernelSpec) -> range:
    """The axes along which two parts never add to the same element. Shards are split as they lie."""
    for store in (store for store in loop.stores if store.adds and not store.target.is_contiguous):
        (size, stride), *inner = store.target.modes
        reach = sum((count - 1) * step for count, step in inner)
        is_first_axis = spec.sizes[0] == size
        return range(is_first_axis and dims.never_negative(stride - reach - 1))
    kept = range(len(spec.sizes) - spec.summed)
    for view, array in zip(spec.operands, spec.nest.arrays):
        if isinstance(view, View) and view.buffer and view.buffer.shard in array.strides[: len(kept)]:
            axis = array.strides.index(view.buffer.shard)
            return range(axis, axis + 1)
    return kept


def select_kernel(loop: Loop, options: Options) -> Selection:
    spec, target = kernel_spec(loop), options.target
    assert spec is not None
    surplus = (
        loop.count * loop.contraction.depth - _SHARED_PRODUCT
        if loop.contraction
        else loop.count - _SHARED_LOOP
    )
    is_large = options.threads > 1 and not dims.never_negative(-surplus)
    nest, shareable = spec.nest, _shareable_axes(loop, spec) if is_large else range(0)
    kernel: Kernel
    if loop.contraction:
        tiles = tiling.tile(nest, spec.summed, loop.contraction.dot, target, shareable)
        kernel, is_shared = ProductKernel(nest, tiles, target), tiles.shared is not None
    elif axes := transposed_axes(nest):
        kernel, is_shared = TransposeKernel(nest, axes, target, is_large), is_large
    else:
        axis = shared_axis(nest, target.lanes, shareable)
        kernel, is_shared = LoopKernel(nest, target, axis), axis is not None
    return Selection(kernel, spec.operands, surplus if is_shared else 0)
