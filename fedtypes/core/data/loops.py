"""One view of the three loops that carry a state: `scan`, `sequence_reduce` and `sequence_scan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from fedtypes.core.data import primitives, scan
from fedtypes.core.graph.builder import Scope, copy_node, emit, new_scope
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Graph, Op, Var
from fedtypes.core.graph.replay import Rule, inline
from fedtypes.core.tensor import control

T = TypeVar("T")
LOOPS = (control.SCAN, primitives.REDUCE, scan.SCAN)


@attrs.frozen
class Loop:
    """The body takes the state, an element of `source`, a row of each stack, and the outer values.

    It gives the next state, and then rows to stack.

    Attributes:
        source: The sequence, or None for a loop over arrays alone.
        length: The number of steps, or None if it has no name yet.
    """

    source: Var | None
    state: Sequence[Var]
    stacks: Sequence[Var]
    outer: Sequence[Var]
    body: Graph
    length: Dim | None = None
    reverse: bool = False

    @staticmethod
    def of(op: Op, inputs: Sequence[Var], params: Mapping[str, Any]) -> Loop:
        source, rest = (None, inputs) if op is control.SCAN else (inputs[0], inputs[1:])
        carries = params.get("carries", len(params["body"].outputs))
        own = carries + params.get("sliced", 0)
        parts = rest[:carries], rest[carries:own], rest[own:]
        return Loop(source, *parts, params["body"], params.get("length"), params.get("reverse", False))

    def for_params(self, per_input: Sequence[T]) -> list[T]:
        """From an item for each input of the node to one for each param of the body."""
        if self.source is None:
            return list(per_input)
        stop, width = 1 + len(self.state), len(primitives.columns_of(self.source.type))
        return [*per_input[1:stop], *[per_input[0]] * width, *per_input[stop:]]

    def declare(self, scope: Scope) -> tuple[list[Var], list[Var], list[Var]]:
        """Adds the params of a step to `scope`, and gives the state, the element and the rows."""
        columns = [] if self.source is None else primitives.columns_of(self.source.type)
        return (
            [scope.param(var.type) for var in self.state],
            [scope.declare(column) for column in columns],
            [scope.param(attrs.evolve(var.type, shape=var.type.shape[1:])) for var in self.stacks],
        )

    def reading(
        self, source: Var | None, function: Callable[[list[Var]], Sequence[Var]], rule: Rule = copy_node
    ) -> Loop:
        """The same loop, whose elements are `function` of those of `source`. `rule` copies the body."""
        loop = attrs.evolve(self, source=source)
        with new_scope() as scope:
            state, element, rows = loop.declare(scope)
            step = scope.finish(inline(self.body, [*state, *function(element), *rows, *self.outer], rule))
        return attrs.evolve(loop, outer=step.captured, body=step.graph)

    def emit(self) -> tuple[Var, ...]:
        """The last state and the new stacks. A loop that can do without its length is a `sequence_reduce`."""
        inputs = [*([self.source] if self.source else []), *self.state, *self.stacks, *self.outer]
        if self.source and not (self.stacks or self.reverse or len(self.body.outputs) > len(self.state)):
            return emit(primitives.REDUCE, inputs, body=self.body)
        length = emit(scan.POSITIONS, inputs[:1])[0].type.shape[0] if self.length is None else self.length
        counts = {"carries": len(self.state), "sliced": len(self.stacks), "length": length}
        op = scan.SCAN if self.source else control.SCAN
        return emit(op, inputs, body=self.body, reverse=self.reverse, **counts)
