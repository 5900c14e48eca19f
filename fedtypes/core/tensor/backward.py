"""Reverse-mode differentiation of a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.graph.builder import attributed_to, build_graph, emit
from fedtypes.core.graph.nodes import Graph, Node, Op, Shaped, Var
from fedtypes.core.graph.replay import inline
from fedtypes.core.spans import Span
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.primitives.effects import OPAQUE
from fedtypes.core.tensor.primitives.elementwise import STOP_GRADIENT
from fedtypes.core.tensor.primitives.layout import zeros_as
from fedtypes.core.types import SequenceType
from fedtypes.core.types.leaves import tensor_types

Flags = Sequence[bool]
Cotangents = Sequence[Var | None]  # None stands for zeros.
PullBack = Callable[[Cotangents], Cotangents]
LinearizeRule = Callable[..., tuple[Sequence[Var], PullBack]]

IDENTITY = Op("identity", lambda x: x, lambda x: x, lambda g, out, x: [g])

# Rules as `Op.linearize` has them, for ops whose backward pass is made of ops that are defined after them.
RULES: dict[Op, LinearizeRule] = {}


def is_float(var: Var) -> bool:
    """Whether `var` is an array of floats, which alone have cotangents."""
    return isinstance(var.type, Shaped) and var.type.dtype.kind == "f"


def or_zeros(cotangents: Cotangents, primals: Sequence[Var]) -> list[Var]:
    """Writes out the zeros. What is not a float has no cotangent, and stands for itself."""
    return [
        found or (zeros_as(TracedArray(var)).variable if is_float(var) else var)
        for found, var in zip(cotangents, primals)
    ]


def carries_gradient(var: Var) -> bool:
    """A sequence of floats has no cotangent, but counts, so that a gradient through one is never lost."""
    if isinstance(var.type, SequenceType):
        return any(column.dtype.kind == "f" for column in tensor_types(var.type.element))
    return is_float(var)


def _flagged(variables: Sequence[Var], flags: Flags) -> set[Var]:
    return {var for var, flag in zip(variables, flags, strict=True) if flag and carries_gradient(var)}


def downstream(graph: Graph, params: Flags) -> set[Var]:
    """The variables that change smoothly with the flagged params."""
    found = _flagged(graph.params, params)
    for node in graph.nodes:
        if node.op is not STOP_GRADIENT and not found.isdisjoint(node.inputs):
            found.update(filter(carries_gradient, node.outputs))
    return found


def upstream(graph: Graph, outputs: Flags) -> set[Var]:
    """The variables that the flagged outputs change smoothly with."""
    found = _flagged(graph.outputs, outputs)
    for node in reversed(graph.nodes):
        if node.op is not STOP_GRADIENT and not found.isdisjoint(node.outputs):
            found.update(filter(carries_gradient, node.inputs))
    return found


def linearize(graph: Graph, args: Sequence[Var], active: Flags, wanted: Flags) -> tuple[list[Var], PullBack]:
    """Inlines `graph`, and gives its outputs and their pull-back.

    That emits the cotangents of the `active` args, given those of the `wanted` outputs.
    """
    # One variable may be passed twice and be active once, so each active argument gets a name of its own.
    args = [_alias(var) if flag else var for var, flag in zip(args, active)]
    on_path = downstream(graph, active) & upstream(graph, wanted)
    depends = _flagged(args, active)  # The copies of the variables on the path.
    tape: list[tuple[Sequence[Var], Sequence[Var], PullBack, Span | None]] = []

    def record(node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
        needed = [var in on_path for var in node.outputs]
        if not any(needed):
            return emit(node.op, inputs, **params)
        if rule := RULES.get(node.op, node.op.linearize):
            outputs, pull_back = rule(inputs, [v in depends for v in inputs], needed, **params)
        elif node.op.gradient is None and node.op.expand is not None:
            expansion = build_graph([v.type for v in inputs], lambda *own: expand(node.op, own, params)).graph
            outputs, pull_back = linearize(expansion, inputs, [v in depends for v in inputs], needed)
        else:
            outputs = emit(node.op, inputs, **params)
            pull_back = _by_gradient_rule(node, inputs, outputs, params)
        depends.update(_flagged(outputs, needed))
        tape.append((inputs, outputs, pull_back, node.span))
        return list(outputs)

    results = inline(graph, args, record)

    def pull_back_graph(seeds: Cotangents) -> Cotangents:
        totals: dict[Var, Var] = {}

        def add(variables: Sequence[Var], cotangents: Cotangents) -> None:
            for var, found in zip(variables, cotangents, strict=True):
                if found is not None and var in depends:
                    known = totals.get(var)
                    totals[var] = (TracedArray(known) + TracedArray(found)).variable if known else found

        add(results, seeds)
        for inputs, outputs, pull_back, span in reversed(tape):
            cotangents = [totals.get(var) for var in outputs]
            if any(cotangents):
                with attributed_to(span):
                    add(inputs, pull_back(cotangents))
        return [totals.get(var) for var in args]

    return results, pull_back_graph


def expand(op: Op, inputs: Sequence[Var], params: Mapping[str, Any]) -> list[Var]:
    """Emits the expansion of `op` in its place."""
    assert op.expand is not None
    results = op.expand(*map(TracedArray, inputs), **params)
    return [result.variable for result in (results if op.multiple else [results])]


def _alias(var: Var) -> Var:
    return emit(IDENTITY, [var])[0] if is_float(var) else var


def _by_gradient_rule(node: Node, inputs: Sequence[Var], outputs: Sequence[Var], params: Any) -> PullBack:
    def pull_back(cotangents: Cotangents) -> Cotangents:
        if node.op.gradient is None:
            name = f"the opaque code of `{params['code'].name}`" if node.op is OPAQUE else f"`{node.op.name}`"
            instead = "write it in NumPy" if node.op is OPAQUE else "loop with `ft.ops.scan`"
            raise FedtypesTypeError(
                f"{name} has no gradient",
                Code.GRADIENT,
                hint=f"{instead}, or wrap the result in `ft.ops.stop_gradient`",
                span=node.span,
            )
        gs = [var and TracedArray(var) for var in cotangents]
        outs = [TracedArray(var) for var in outputs]
        leading = (gs, outs) if node.op.multiple else (gs[0], outs[0])
        found = node.op.gradient(*leading, *map(TracedArray, inputs), **params)
        return [None if cotangent is None else cotangent.variable for cotangent in found]

    return pull_back
