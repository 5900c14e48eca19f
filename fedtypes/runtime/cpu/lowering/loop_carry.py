"""The state of a loop: its layout in memory, and how each step replaces it.

A weight takes its gradient's layout, so that the update can fuse with the product that makes the gradient.
For `x @ w.T`, or a kernel in PyTorch's order, that is transposed. The copy is made once, before the loop.
"""

import collections
from collections.abc import Sequence

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Graph, Shaped, Var
from fedtypes.runtime.cpu.ir.statements import Loop, Store, Tensor
from fedtypes.runtime.cpu.ir.views import Buffer, View
from fedtypes.runtime.cpu.lowering.contraction import is_narrow
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.layouts import Domain, Order, row_stride
from fedtypes.runtime.cpu.lowering.tensor_rules import transpose
from fedtypes.runtime.cpu.lowering.tensors import allocate, buffer_of, view_of
from fedtypes.runtime.cpu.native.abi import ALIGNMENT


def start_state(e: Emitter, body: Graph, first: Sequence[Tensor]) -> list[Tensor]:
    """Memory for the first params of `body`, which holds their first values."""
    group_of, weights = _elementwise_groups(body, len(first)), _right_factors(body)
    orders = _gradient_orders(body, group_of)
    weight_groups = {group_of[param] for param, _ in zip(body.params, first) if param in weights}

    def start(param: Var, x: Tensor) -> Tensor:
        group = group_of[param]
        order = orders.get(group, tuple(range(len(x.shape))))
        if group in weight_groups and len(order) == 2 and is_narrow(*(x.shape[axis] for axis in order)):
            order = order[::-1]
        inverse = tuple(map(order.index, range(len(order))))
        shape = tuple(x.shape[axis] for axis in order)
        stored = (
            _with_aligned_rows(x, shape) if group in weight_groups else allocate(x.expression.dtype, shape)
        )
        state = transpose(e, stored, inverse) if x.count != 0 else Tensor(x.shape, stored.expression)
        e.store(view_of(state), x)
        return state

    return list(map(start, body.params, first))


def _elementwise_groups(body: Graph, carries: int) -> dict[Var, Var]:
    """Each variable's representative, by union-find. A weight and its momentum should share a layout."""
    parent: dict[Var, Var] = {}

    def find(var: Var) -> Var:
        while (above := parent.setdefault(var, var)) is not var:
            parent[var] = parent[above]  # Halves the path, which keeps later searches short.
            var = above
        return var

    pairs = list(zip(body.params[:carries], body.outputs))
    pairs += [
        (x, node.outputs[0])
        for node in body.nodes
        if node.op.elementwise
        for x in node.inputs
        if _has_axes(x)
    ]
    for a, b in pairs:
        parent[find(a)] = find(b)
    return {var: find(var) for var in list(parent)}


def _has_axes(var: Var) -> bool:
    return isinstance(var.type, Shaped) and bool(var.type.shape)


def _gradient_orders(body: Graph, group_of: dict[Var, Var]) -> dict[Var, Order]:
    """The axis order of each group whose computed inputs are all transposes by the same permutation."""
    found: dict[Var, set[Order | None]] = collections.defaultdict(set)
    for node in (node for node in body.nodes if not node.op.elementwise and node.op.name != "broadcast"):
        axes = node.params["axes"] if node.op.name == "transpose" else None
        for var in filter(group_of.__contains__, node.outputs):
            found[group_of[var]].add(axes and tuple(map(axes.index, range(len(axes)))))
    return {group: order for group, orders in found.items() if len(orders) == 1 and (order := orders.pop())}


def _right_factors(graph: Graph) -> set[Var]:
    """The variables that are a product's right factor, or its transpose, here or in a scan."""
    found: set[Var] = set()
    for node in reversed(graph.nodes):
        if node.op.name == "contract":
            found.add(node.inputs[1])
        elif node.op.name == "transpose" and node.outputs[0] in found:
            found.add(node.inputs[0])
        elif node.op.name == "scan":
            inner = _right_factors(body := node.params["body"])
            found.update(var for var, param in zip(node.inputs, body.params) if param in inner)
    return found


def _with_aligned_rows(x: Tensor, shape: dims.Shape) -> Tensor:
    dtype, length = x.expression.dtype, shape[-1] if len(shape) > 1 else 0
    if not isinstance(length, int) or length * dtype.itemsize < ALIGNMENT or x.count == 0:
        return allocate(dtype, shape)
    rows, stride = dims.product(shape[:-1]), row_stride(length, dtype)
    return Tensor(shape, View(Buffer(dtype, rows * stride), dtype, 0, ((rows, stride), (length, 1))))


def commit(e: Emitter, state: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    """Makes `new` the state. All of it is computed before any of the old is overwritten."""
    commits = []
    for old, x in zip(state, new):
        if x.expression != old.expression and x.count != 0:
            own = buffer_of(old)
            staged = attrs.evolve(view_of(old), buffer=Buffer(own.dtype, own.size or x.count))
            e.store(staged, x)
            domain = Domain.of([view_of(old), staged])
            target, source = (
                domain.reordered(view, domain.best_order([staged])) for view in (view_of(old), staged)
            )
            commits.append(Loop(x.count, (Store(target, source),), (e.span,), commit=True))
    e.statements += commits
