"""Lowers a product, copying a factor only if no kernel could read it where it lies."""

import contextlib

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Node
from fedtypes.core.tensor.primitives.products import contract_groups
from fedtypes.runtime.cpu.ir import views
from fedtypes.runtime.cpu.ir.statements import Contraction, Loop, Store, Tensor
from fedtypes.runtime.cpu.ir.views import Apply, NotStrided, View
from fedtypes.runtime.cpu.lowering.emitter import Emitter, allocate, fits_one_loop, view_of
from fedtypes.runtime.passes.estimates import estimate_size

# The least depth at which the dot kernel repays its final horizontal add.
_DEEP = 48
# With this many rows, a transposed copy of the right factor costs less than that.
_TALL = 64
_NARROW, _LONG = 12, 128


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


def contract(e: Emitter, node: Node, a: Tensor, b: Tensor, *, batch: int, summed: int) -> Tensor:
    count, rows, depth, columns = map(dims.product, contract_groups(a.shape, b.shape, batch, summed))
    left, right = _arranged(e, a, (count, rows, depth)), _arranged(e, b, (count, depth, columns), swap=True)
    if columns == 1:
        left, right, rows, columns = right, left, columns, rows
    # A narrow result is computed as its transpose, which is also how a loop keeps a narrow weight.
    is_turned = count == 1 and is_narrow(rows, columns) and view_of(left).modes[0] == (rows, 1)
    is_deep = estimate_size(depth) >= _DEEP and estimate_size(rows) < _TALL
    is_worth_it = not is_turned and (rows == 1 or is_deep or is_narrow(depth, columns))
    dot = columns == 1 or (
        is_worth_it and _is_contiguous_along(right, 2) and not _is_contiguous_along(right, 1)
    )

    def packed(x: Tensor, axis: int) -> Tensor:
        if axis == 2:
            return e.contiguous(x)
        return _arranged(
            e, e.contiguous(_arranged(e, x, x.shape, swap=True)), (count, depth, columns), swap=True
        )

    along = 2 if dot else 1
    left = left if not dot or _is_contiguous_along(left, 2) else packed(left, 2)
    right = right if is_turned or _is_contiguous_along(right, along) else packed(right, along)
    if not fits_one_loop(_over_terms(left, right)):
        left, right, is_turned = packed(left, 2), packed(right, along), False
    factors, type_ = _over_terms(left, right), node.outputs[0].type
    if depth == 1:
        return e.apply("multiply", type_.dtype, type_.shape, *(Tensor(type_.shape, view) for view in factors))
    result, product = allocate(type_.dtype, type_.shape), Apply("product", type_.dtype)
    if is_turned:
        factors = factors[1], factors[0]
        result = Tensor(result.shape, views.transposed(view_of(result), (columns, rows), (1, 0)))
    e.add(
        Loop(
            result.count, (Store(view_of(result), product),), (node.span,), Contraction(*factors, depth, dot)
        )
    )
    return result
