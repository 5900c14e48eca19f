"""Chooses the kernel for a `Loop`."""

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.codegen import tiling
from fedtypes.runtime.cpu.codegen.kernel_spec import KernelSpec, kernel_spec
from fedtypes.runtime.cpu.codegen.loop_nest import LoopNest, Unknown, estimate
from fedtypes.runtime.cpu.codegen.loops import LoopKernel, shared_axis
from fedtypes.runtime.cpu.codegen.products import ProductKernel
from fedtypes.runtime.cpu.codegen.transforms import TransformKernel, outer_axes
from fedtypes.runtime.cpu.codegen.transposition import TransposeKernel, transposed_runs
from fedtypes.runtime.cpu.ir.statements import Loop
from fedtypes.runtime.cpu.ir.views import View, whole
from fedtypes.runtime.cpu.native.loader import Kernel
from fedtypes.runtime.cpu.vm.program import Options
from fedtypes.runtime.passes.estimates import estimate_size

# The least work that repays waking other threads, in elements and in multiplications.
_SHARED_LOOP, _SHARED_PRODUCT = 1 << 14, 1 << 17
_LONG = 256  # A flat loop this long gains nothing from a known size, so one kernel serves all sizes.
_WITHOUT_MESH = 32  # A factor on both, since a device that joins late has nothing in its cache.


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


def _is_static(nest: LoopNest) -> bool:
    return all(isinstance(stride, int) for array in nest.arrays for stride in array.strides)


def select_kernel(loop: Loop, options: Options) -> Selection:
    spec, target = kernel_spec(loop), options.target
    assert spec is not None
    work, least = (
        (loop.count * loop.contraction.depth, _SHARED_PRODUCT)
        if loop.contraction
        else (loop.count, _SHARED_LOOP)
    )
    surplus = work - least * (1 if options.is_mesh else _WITHOUT_MESH)
    # Without a mesh most steps run alone, so kernels that are small at a usual batch size stay as they are.
    may_be_large = (
        not dims.never_negative(-surplus) if options.is_mesh else estimate_size(work) > least * _WITHOUT_MESH
    )
    is_large = options.threads > 1 and may_be_large
    nest, shareable = spec.nest, _shareable_axes(loop, spec) if is_large else range(0)
    kernel: Kernel
    operands = spec.operands
    if (product := loop.contraction) and product.transform:
        axes = [axis for axis in outer_axes(nest)[:-1] if axis in shareable]
        axis = max(axes, key=lambda axis: min(estimate(nest.sizes[axis]), 8), default=None)
        kernel, is_shared = (
            TransformKernel(nest, spec.summed, product.transform, target, axis),
            axis is not None,
        )
    elif product:
        tiles = tiling.tile(nest, spec.summed, product.dot, target, shareable, product.packing)
        kernel, is_shared = ProductKernel(nest, tiles, target, product.packing), tiles.shared is not None
        operands += (whole(product.workspace, 1),) if product.workspace else ()
    elif runs := transposed_runs(nest):
        kernel, is_shared = TransposeKernel(nest, runs, target, is_large), is_large
    else:
        if (
            len(nest.sizes) == 1
            and isinstance(size := nest.sizes[0], int)
            and size >= _LONG
            and _is_static(nest)
        ):
            nest, operands = attrs.evolve(nest, sizes=(Unknown(0, 16 * _LONG),)), (*operands, size)
        axis = shared_axis(nest, target.lanes, shareable)
        kernel, is_shared = LoopKernel(nest, target, axis), axis is not None
    return Selection(kernel, operands, surplus if is_shared else 0)
