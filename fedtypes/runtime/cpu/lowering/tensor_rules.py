"""How each tensor primitive becomes views, loops and calls."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Node
from fedtypes.core.tensor.primitives.layout import with_size
from fedtypes.runtime.cpu.ir import views
from fedtypes.runtime.cpu.ir.statements import Fence, Tensor
from fedtypes.runtime.cpu.ir.views import Buffer, View, views_of
from fedtypes.runtime.cpu.lowering.contraction import contract
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.fallbacks import fail_if
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, as_scalar, buffer_of, in_buffer, view_of
from fedtypes.runtime.cpu.lowering.winograd import TRANSFORM, lower_transform
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm.memory import as_native

Rule = Callable[..., Any]  # From the emitter, the node, the inputs and the params, to the results.
RULES: dict[str, Rule] = {"contract": contract, TRANSFORM.name: lower_transform}
_MOST_CELLS_UNROLLED = 9


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _result(node: Node, *, in_parts: bool = False) -> Tensor:
    return allocate(node.outputs[0].type.dtype, node.outputs[0].type.shape, in_parts=in_parts)


def _largest(values: Sequence[Dim]) -> Dim:
    return functools.reduce(dims.maximum, [0, *values])


def _require(e: Emitter, node: Node, inputs: Sequence[Tensor], violations: Sequence[Dim]) -> None:
    """Raises if any of `violations` is positive. Until then, nothing may read the inputs."""
    worst = _largest([size for size in violations if not dims.never_negative(-size)])
    if worst != 0:
        fail_if(e, worst, node, inputs)
        read = views_of(x.expression for x in inputs)
        e.add(Fence(frozenset(view.buffer for view in read if view.buffer is not None)))


def _bounds_violations(whole: Shape, starts: Shape, counts: Shape, steps: Sequence[int]) -> list[Dim]:
    """Sizes of which one is positive if the slice is out of bounds."""
    violations = [-count for count in counts]
    for size, start, count, step in zip(whole, starts, counts, steps):
        low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        violations += [
            dims.minimum(count, excess)
            for excess in (-low, high - size + 1)
            if not dims.never_negative(-excess)
        ]
    return violations


@_rule("constant")
def _constant(e: Emitter, node: Node, *, value: np.ndarray) -> Tensor:
    dtype = node.outputs[0].type.dtype
    return in_buffer(Buffer(dtype, constant=as_native(value, dtype)), value.shape)


@_rule("size")
def _size(e: Emitter, node: Node, *, size: Dim) -> Tensor:
    return as_scalar(size)


@_rule("iota")
def _iota(e: Emitter, node: Node, *, size: Dim, dtype: np.dtype[Any]) -> Tensor:
    _require(e, node, [], [-size])
    counter = Tensor((size,), View(None, dtype if dtype.kind in "iu" else WORD, 0, ((size, 1),)))
    return counter if dtype.kind in "iu" else e.apply("cast", dtype, (size,), counter)


@_rule("identity", "stop_gradient")
def _identity(e: Emitter, node: Node, x: Tensor) -> Tensor:
    return x


@_rule("reshape", "ravel", "ensure_shape")
def _reshape(e: Emitter, node: Node, x: Tensor, **params: Any) -> Tensor:
    shape = node.outputs[0].type.shape
    pairs = zip(x.shape, shape) if node.op.name == "ensure_shape" else [(x.count, dims.product(shape))]
    gaps = [a - b for a, b in pairs if a != b]
    x = e.contiguous(x) if gaps else x
    _require(e, node, [x], [*gaps, *(-size for size in (*gaps, *shape))])
    return in_buffer(buffer_of(x), shape, view_of(x).offset) if gaps else Tensor(shape, x.expression)


@_rule("broadcast")
def _broadcast(e: Emitter, node: Node, x: Tensor, *, shape: Shape) -> Tensor:
    _require(e, node, [x], [-size for size in shape])
    return e.move(e.repeatable(x), shape, lambda view: views.stretched(view, x.shape, shape))


def transpose(e: Emitter, x: Tensor, axes: Sequence[int]) -> Tensor:
    return e.move(x, tuple(x.shape[i] for i in axes), lambda view: views.transposed(view, x.shape, axes))


RULES["transpose"] = lambda e, node, x, *, axes: transpose(e, x, axes)


def region(e: Emitter, x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """A slice along one axis, whose bounds are not checked."""
    shape, starts = with_size(x.shape, axis, count), with_size((0,) * len(x.shape), axis, start)
    return e.move(x, shape, lambda view: views.sliced(view, x.shape, starts, shape, (1,) * len(shape)))


@_rule("slice")
def _slice(e: Emitter, node: Node, x: Tensor, *, starts: Shape, shape: Shape, steps: Any) -> Tensor:
    _require(e, node, [x], _bounds_violations(x.shape, starts, shape, steps))
    return e.move(x, shape, lambda view: views.sliced(view, x.shape, starts, shape, steps))


@_rule("split")
def _split(e: Emitter, node: Node, x: Tensor, *, axis: int, sizes: Shape) -> list[Tensor]:
    _require(e, node, [x], [-size for size in sizes])
    starts = itertools.accumulate(sizes, initial=0)
    return [region(e, x, axis % len(x.shape), start, size) for start, size in zip(starts, sizes)]


@_rule("concatenate")
def _concatenate(e: Emitter, node: Node, *parts: Tensor, axis: int) -> Tensor:
    result, axis = _result(node, in_parts=True), axis % len(parts[0].shape)
    for start, part in zip(itertools.accumulate((part.shape[axis] for part in parts), initial=0), parts):
        e.store(view_of(region(e, result, axis, start, part.shape[axis])), part)
    return result


@_rule("embed")
def _embed(
    e: Emitter, node: Node, x: Tensor, fill: Tensor, *, starts: Shape, shape: Shape, steps: Any
) -> Tensor:
    _require(
        e, node, [x, fill], [*_bounds_violations(shape, starts, x.shape, steps), *(-size for size in shape)]
    )
    result = e.copy(e.repeated(fill, shape))
    e.store(views.sliced(view_of(result), shape, starts, x.shape, steps), x)
    return result


@_rule("windows")
def _windows(e: Emitter, node: Node, x: Tensor, *, sizes: Shape, steps: Any) -> Tensor:
    shape = node.outputs[0].type.shape
    return e.move(e.repeatable(x), shape, lambda view: views.windowed(view, x.shape, shape[1:], sizes, steps))


@_rule("overlap_add")
def _overlap_add(e: Emitter, node: Node, x: Tensor, *, shape: Shape, sizes: Any, steps: Any) -> Tensor:
    rank, counts = len(sizes), x.shape[1:]
    if sizes == steps and all(
        count * size == length for count, size, length in zip(counts, sizes, shape[1:])
    ):
        order = [0, *(axis for i in range(rank) for axis in (1 + i, 1 + rank + i)), 2 * rank + 1]
        return Tensor(shape, transpose(e, x, order).expression)
    result = e.copy(e.zeros(x.expression.dtype, shape))
    overlaps = any(size > step for size, step in zip(sizes, steps))
    e.store(views.windowed(view_of(result), shape, counts, sizes, steps), x, adds=overlaps)
    return result


def _reduce_to(e: Emitter, x: Tensor, kind: str, shape: Shape) -> Tensor:
    if shape == x.shape:
        return x
    result = e.allocate_like(x, shape)
    if not views.has_axes(view_of(result), shape):
        result = allocate(x.expression.dtype, shape)
    e.store(views.stretched(view_of(result), shape, x.shape), x, kind)
    return result


RULES["reduce"] = lambda e, node, x, *, kind, axes: _reduce_to(e, x, kind, node.outputs[0].type.shape)


@_rule("max_window")
def _max_window(e: Emitter, node: Node, x: Tensor) -> Tensor:
    shape, cell = node.outputs[0].type.shape, (*x.shape[:3], 1, 1, x.shape[5])
    rows, columns = node.inputs[0].type.shape[3:5]
    if rows * columns > _MOST_CELLS_UNROLLED:
        return Tensor(shape, _reduce_to(e, x, "max", cell).expression)
    cells = [region(e, region(e, x, 3, i, 1), 4, j, 1) for i in range(rows) for j in range(columns)]
    return Tensor(
        shape,
        functools.reduce(lambda a, b: e.apply("maximum", x.expression.dtype, cell, a, b), cells).expression,
    )


def _kernel(name: str, dtype: np.dtype[Any]) -> ScalarKernel:
    return ScalarKernel("irregular", name, np.dtype(np.uint8) if dtype.kind == "b" else dtype)


@_rule("check_index")
def _check_index(e: Emitter, node: Node, index: Tensor, *, size: Dim, wrap: bool, **_: Any) -> Tensor:
    result, index = _result(node), e.contiguous(index)
    kernel = _kernel("check_index", index.expression.dtype)
    fail_if(
        e, e.call(kernel, view_of(result), view_of(index), index.count, size, int(wrap)), node, [index], index
    )
    return result


def _index_operands(table: Tensor, index: Tensor) -> tuple[View | Dim, ...]:
    return view_of(index), index.count, table.shape[0], dims.product(table.shape[1:])


@_rule("gather")
def _gather(e: Emitter, node: Node, x: Tensor, index: Tensor) -> Tensor:
    result, x, index = _result(node), e.contiguous(x), e.contiguous(index)
    kernel = _kernel("gather", np.dtype(f"u{x.expression.dtype.itemsize}"))
    fail_if(
        e, e.call(kernel, view_of(result), view_of(x), *_index_operands(x, index)), node, [x, index], index
    )
    return result


@_rule("scatter")
def _scatter(e: Emitter, node: Node, x: Tensor, index: Tensor, updates: Tensor, *, add: bool) -> Tensor:
    result, index, updates = e.copy(x), e.contiguous(index), e.contiguous(updates)
    status = e.call(
        _kernel("scatter", x.expression.dtype),
        view_of(result),
        view_of(updates),
        *_index_operands(x, index),
        int(add),
    )
    fail_if(e, status, node, [result, index, updates], index)
    return result


@_rule("cumsum", "argsort")
def _along_last_axis(e: Emitter, node: Node, x: Tensor) -> Tensor:
    result, x = _result(node), e.contiguous(x)
    scratch = [view_of(allocate(WORD, x.shape[-1:]))] if node.op.name == "argsort" else []
    kernel = _kernel(node.op.name, x.expression.dtype)
    e.call(kernel, view_of(result), view_of(x), dims.product(x.shape[:-1]), x.shape[-1], *scratch)
    return result


@_rule("check")
def _check(e: Emitter, node: Node, holds: Tensor, **params: Any) -> list[Tensor]:
    holds = e.shared(holds)
    fail_if(e, 1 - e.truth(holds), node, [holds], holds)
    return []
