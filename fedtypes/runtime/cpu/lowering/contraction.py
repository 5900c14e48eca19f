"""Lowers a product, copying a factor only if no kernel could read it where it lies."""

import contextlib

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Node
from fedtypes.core.tensor.primitives.products import contract_groups
from fedtypes.runtime.cpu.ir import views
from fedtypes.runtime.cpu.ir.statements import Contraction, Loop, Store, Tensor
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, NotStrided, View
from fedtypes.runtime.cpu.lowering.emitter import Emitter, fits_one_loop
from fedtypes.runtime.cpu.lowering.layouts import Domain, order_of, row_stride
from fedtypes.runtime.cpu.lowering.tensors import view_of
from fedtypes.runtime.passes.estimates import estimate_size

# The least depth at which the dot kernel repays its final horizontal add.
_DEEP = 48
# With this many rows, a transposed copy of the right factor costs less than that.
_TALL = 64
_NARROW, _LONG = 12, 128
_PAGE = 1024  # In floats.
LEAST_PACKED_BYTES = 1 << 16


def is_narrow(rows: Dim, columns: Dim) -> bool:
    """Whether vectors should run down a matrix's columns, as its rows would fill too little of them."""
    return isinstance(rows, int) and isinstance(columns, int) and rows >= _LONG and 1 < columns <= _NARROW


def _arranged(e: Emitter, x: Tensor, shape: Shape, swap: bool = False) -> Tensor:
    """`x` as a batch of matrices, which are transposed if `swap`."""
    order = (0, 2, 1) if swap else (0, 1, 2)
    new = tuple(shape[i] for i in order)
    return e.move(
        Tensor(shape, e.in_memory(x).expression), new, lambda view: views.transposed(view, shape, order)
    )


def _is_contiguous_along(x: Tensor, axis: int) -> bool:
    with contextlib.suppress(NotStrided):
        modes = views.by_axis(view_of(x), x.shape)[axis]
        return bool(modes) and modes[-1][1] == 1
    return False


def _over_terms(left: Tensor, right: Tensor) -> tuple[View, View]:
    """Both factors over [batch, rows, columns, depth], from [batch, rows or columns, depth]."""
    (batch, rows, depth), columns = left.shape, right.shape[1]
    domain = (batch, rows, columns, depth)
    return (
        views.stretched(view_of(left), (batch, rows, 1, depth), domain),
        views.stretched(view_of(right), (batch, 1, columns, depth), domain),
    )


def _copied(e: Emitter, x: Tensor, axis: int) -> Tensor:
    """A factor that is contiguous along `axis`."""
    if axis == 2:
        return e.contiguous(x)
    swapped = e.contiguous(_arranged(e, x, x.shape, swap=True))
    return _arranged(e, swapped, swapped.shape, swap=True)


def contract(e: Emitter, node: Node, a: Tensor, b: Tensor, *, batch: int, summed: int) -> Tensor:
    count, rows, depth, columns = map(dims.product, contract_groups(a.shape, b.shape, batch, summed))
    left, right = _arranged(e, a, (count, rows, depth)), _arranged(e, b, (count, depth, columns), swap=True)
    if columns == 1:
        left, right, rows, columns = right, left, columns, rows
    # A narrow result is computed as its transpose, to fill the vectors. A loop keeps narrow weights so.
    as_transpose = count == 1 and is_narrow(rows, columns) and view_of(left).modes[0] == (rows, 1)
    is_transposed = _is_contiguous_along(right, 2) and not _is_contiguous_along(right, 1)
    is_deep = estimate_size(depth) >= _DEEP and estimate_size(rows) < _TALL
    suits_dot = not as_transpose and (rows == 1 or is_deep or is_narrow(depth, columns))
    dot = columns == 1 or (suits_dot and is_transposed)
    # The packing pass transposes a large factor block by block, which takes no memory for a copy.
    is_packed = (
        is_transposed and estimate_size(right.count) * right.expression.dtype.itemsize >= LEAST_PACKED_BYTES
    )
    along = 2 if dot else 1
    if not _is_contiguous_along(left, 2) and (dot or _is_scattered(left, 2)):
        left = _copied(e, left, 2)
    elif _is_scattered(left, 1):
        left = _copied(e, left, 1)
    if not (as_transpose or _is_contiguous_along(right, along) or (is_packed and not dot)):
        right = _copied(e, right, along)
    if not fits_one_loop(_over_terms(left, right)):
        left, right, as_transpose = _copied(e, left, 2), _copied(e, right, along), False
    factors, type_ = _over_terms(left, right), node.outputs[0].type
    if depth == 1:
        return e.apply("multiply", type_.dtype, type_.shape, *(Tensor(type_.shape, view) for view in factors))
    if not as_transpose:
        return Tensor(type_.shape, _emit_product(e, Contraction(*factors, depth, dot), count * rows, columns))
    swapped = _emit_product(e, Contraction(*_over_terms(right, left), depth, dot), columns, rows)
    return Tensor(type_.shape, views.transposed(swapped, (columns, rows), (1, 0)))


def _is_scattered(left: Tensor, axis: int) -> bool:
    """Whether an axis lies out of order, as an NHWC image does when it is flattened as NCHW."""
    with contextlib.suppress(NotStrided):
        strides = [stride for _, stride in views.by_axis(view_of(left), left.shape)[axis]]
        return 1 in strides[:-1]
    return False


def _emit_product(e: Emitter, product: Contraction, rows: Dim, columns: Dim) -> View:
    """Emits the loop, and gives the result. Its `rows`, those of all matrices, lie as the left factor's."""
    left, right, dtype = product.left, product.right, product.left.dtype
    # These two tell the loops over rows from those over columns, and both from those of the sum.
    by_row = View(None, dtype, 0, ((rows, 1), (columns * product.depth, 0)))
    by_element = View(None, dtype, 0, ((rows * columns, 1), (product.depth, 0)))
    domain = Domain.of([by_row, by_element, left, right])
    outer, kept = (sum(stride != 0 for stride in domain.strides[view]) for view in (by_row, by_element))
    order = (*order_of(domain.strides[left][:outer]), *range(outer, len(domain.sizes)))
    strides: list[Dim] = [0] * kept
    size: Dim = 1
    for axis in reversed(order[:kept]):
        # The matrices of a batch are often read side by side, and must not lie a large power of two apart.
        is_batch = domain.strides[left][axis] != 0 and domain.strides[right][axis] != 0
        strides[axis] = (
            row_stride(size, dtype) if is_batch and isinstance(size, int) and size % _PAGE == 0 else size
        )
        size = strides[axis] * domain.sizes[axis]
    result = View(Buffer(dtype, size), dtype, 0, tuple(zip(domain.sizes, strides)))
    target = attrs.evolve(result, modes=tuple((domain.sizes[axis], strides[axis]) for axis in order[:kept]))
    product = attrs.evolve(product, left=domain.reordered(left, order), right=domain.reordered(right, order))
    e.add(Loop(rows * columns, (Store(target, Apply("product", dtype)),), (e.span,), product))
    return result
