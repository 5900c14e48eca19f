"""Moves the part of a dataset's pipeline that a gradient passes through into the loops that read it.

A dataset that depends on the argument is rewritten as a function of each element of one that does not. A
`take` after a `map`, for instance, is that `map` after the `take`. So no sequence needs a cotangent.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.data import primitives, regrouping_ops, scan
from fedtypes.core.data.loops import LOOPS, Loop
from fedtypes.core.data.primitives import is_sequence
from fedtypes.core.graph.builder import build_graph, emit, innermost_scope, new_scope, share_captures
from fedtypes.core.graph.nodes import Graph, Node, Op, Var
from fedtypes.core.graph.replay import inline
from fedtypes.core.tensor.array import SIZE, TracedArray
from fedtypes.core.tensor.backward import Flags, carries_gradient, is_float
from fedtypes.core.tensor.batching import batch_graph
from fedtypes.core.tensor.control import COND
from fedtypes.core.tensor.operands import lift
from fedtypes.core.tensor.primitives.elementwise import STOP_GRADIENT
from fedtypes.core.tensor.primitives.gathers import GATHER
from fedtypes.core.tensor.primitives.layout import ensure_shape

Element = Sequence[Var]
_CHOOSING = (primitives.REPEAT, primitives.SHUFFLE, primitives.SKIP, primitives.TAKE)  # They read no element.
_NUMBERING = (regrouping_ops.ENUMERATE, regrouping_ops.EPOCHS)  # They put a number in front of each.
MOVABLE = (*_CHOOSING, *_NUMBERING, primitives.FILTER, primitives.MAP, primitives.REORDER)


@attrs.frozen
class _Mapped:
    """A sequence whose elements are `function` of those of `source`, which is free of the argument."""

    source: Var
    function: Callable[[Element], Element] = list


def fuse_pipelines(graph: Graph, active: Flags) -> Graph:
    """`graph` with the steps that depend on the `active` params inside its loops, wherever they can be."""
    if not any(is_sequence(var) for node in graph.walk() for var in node.outputs):
        return graph
    fusion = _Fusion()

    def fused(*args: Var) -> list[Var]:
        fusion.active.update(var for var, flag in zip(args, active) if flag)
        return inline(graph, args, fusion.rule)

    result = build_graph([var.type for var in graph.params], fused).graph
    return result if fusion.mapped else graph


class _Fusion:
    def __init__(self) -> None:
        self.active: set[Var] = set()  # What may depend on the argument.
        self.mapped: dict[Var, _Mapped] = {}

    def rule(self, node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
        op = node.op
        if op is STOP_GRADIENT or self.active.isdisjoint(inputs):
            return emit(op, inputs, **params)
        if op in LOOPS:
            outputs = self._loop(Loop.of(op, inputs, params))
        elif op is COND:
            outputs = self._cond(inputs, params)
        elif op is scan.POSITIONS and inputs[0] in self.mapped:
            outputs = emit(op, [self.mapped[inputs[0]].source])
        else:  # The step is also emitted as it is, for readers that are not loops.
            outputs = emit(op, inputs, **params)
            if any(map(is_sequence, outputs)) and (found := self._step(op, inputs, params)):
                self.mapped[outputs[0]] = found
        self.active.update(filter(carries_gradient, outputs))
        return outputs

    def _as_mapped(self, sequence: Var) -> _Mapped | None:
        """None if it depends on the argument in a way that cannot be moved."""
        return self.mapped.get(sequence, None if sequence in self.active else _Mapped(sequence))

    def _loop(self, loop: Loop) -> tuple[Var, ...]:
        mapped = self.mapped.get(loop.source) if loop.source else None

        def element(leaves: list[Var]) -> Element:
            self.active.update(var for var in innermost_scope().params if var not in leaves)
            return mapped.function(leaves) if mapped else leaves

        return loop.reading(mapped.source if mapped else loop.source, element, self.rule).emit()

    def _cond(self, inputs: list[Var], branches: dict[str, Graph]) -> tuple[Var, ...]:
        def traced(graph: Graph) -> Any:
            return build_graph([], lambda: inline(graph, inputs[1:], self.rule))

        graphs, captured = share_captures(*map(traced, branches.values()))
        return emit(COND, [inputs[0], *captured], **dict(zip(branches, graphs)))

    def _step(self, op: Op, inputs: list[Var], params: dict[str, Any]) -> _Mapped | None:
        """The result of one step of a pipeline, if it is a function of each element of some sequence."""
        if op is primitives.SLICES:
            return _rows(inputs)
        if op is regrouping_ops.ZIP:
            parts = list(filter(None, map(self._as_mapped, inputs)))
            return _zipped(parts) if len(parts) == len(inputs) else None
        if not is_sequence(inputs[0]) or (before := self._as_mapped(inputs[0])) is None:
            return None
        rest = inputs[1:]

        def applied(element: Element) -> Element:
            return inline(params["body"], [*before.function(element), *rest], self.rule)

        def moved(function: Callable[[Element], Element]) -> _Mapped:
            return _Mapped(emit(op, [before.source, *rest], **params)[0], function)

        if op is primitives.MAP:
            return _Mapped(before.source, applied)
        if op is primitives.REORDER:
            return _Mapped(
                before.source, lambda x: list(map(before.function(x).__getitem__, params["order"]))
            )
        if op is primitives.FILTER:
            return _Mapped(_filtered(before.source, applied), before.function)
        if op in _CHOOSING:
            return moved(before.function)
        if op in _NUMBERING:
            return moved(lambda x: [x[0], *before.function(x[1:])])
        if op is primitives.BATCH and _has_fixed_shapes(before.source):
            return moved(lambda x: self._batched(before, x))
        return None

    def _batched(self, rows: _Mapped, batch: Element) -> Element:
        batch = _of_one_length(batch)
        types = [attrs.evolve(var.type, shape=var.type.shape[1:]) for var in batch]
        one = build_graph(types, lambda *row: rows.function(row))
        mapped = [True] * len(batch) + [False] * len(one.captured)
        many = batch_graph(one.graph, batch[0].type.shape[0], mapped, [True] * len(one.graph.outputs))
        return inline(many, [*batch, *one.captured], self.rule)


def _has_fixed_shapes(sequence: Var) -> bool:
    shapes = [column.shape for column in primitives.columns_of(sequence.type)]
    return bool(shapes) and all(shape is not None and None not in shape for shape in shapes)


def _of_one_length(arrays: Sequence[Var]) -> list[Var]:
    """The same arrays, with one symbol for their first size."""
    length = arrays[0].type.shape[0]
    return [ensure_shape(TracedArray(var), (length, *var.type.shape[1:])).variable for var in arrays]


def _rows(columns: Sequence[Var]) -> _Mapped:
    """The rows of arrays, as a function of a range of indices."""
    tables, length = _of_one_length(columns), columns[0].type.shape[0]
    start, step = (lift(np.int64(x)).variable for x in (0, 1))
    (numbers,) = emit(primitives.RANGE, [start, *emit(SIZE, [], size=length), step])
    return _Mapped(numbers, lambda index: [emit(GATHER, [table, *index])[0] for table in tables])


def _zipped(parts: Sequence[_Mapped]) -> _Mapped:
    def function(element: Element) -> Element:
        leaves = iter(element)
        own = ([next(leaves) for _ in primitives.columns_of(part.source.type)] for part in parts)
        return [var for part, x in zip(parts, own) for var in part.function(x)]

    return _Mapped(emit(regrouping_ops.ZIP, [part.source for part in parts])[0], function)


def _filtered(source: Var, predicate: Callable[[Element], Element]) -> Var:
    """Filters `source`. A predicate has no gradient, so the outer values that it reads are held constant."""
    with new_scope() as scope:
        test = scope.finish(predicate([scope.declare(x) for x in primitives.columns_of(source.type)]))
    outer = [emit(STOP_GRADIENT, [var])[0] if is_float(var) else var for var in test.captured]
    return emit(primitives.FILTER, [source, *outer], body=test.graph)[0]
