"""Makes a graph that works on one row work on many at once. A mapped value has a new first axis."""

import itertools
from collections.abc import Sequence, Set
from typing import Any

import attrs

from fedtypes.core.graph.builder import build_graph, emit, needed_nodes
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, op_named, symbols_of_param
from fedtypes.core.graph.replay import inline
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.backward import IDENTITY, expand
from fedtypes.core.tensor.operands import shape_error
from fedtypes.core.tensor.primitives.layout import Mapped, broadcast


def repeated(x: Array, size: Dim) -> Array:
    """A value that all rows share, as a mapped one."""
    return broadcast(x, (size, *x.dims))


def _dependents(graph: Graph, mapped: Mapped) -> set[Var]:
    found = set(itertools.compress(graph.params, mapped))
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def mapped_outputs(graph: Graph, mapped: Mapped) -> list[bool]:
    """Flags the outputs that may differ from row to row."""
    return list(map(_dependents(graph, mapped).__contains__, graph.outputs))


def batch_graph(graph: Graph, size: Dim, mapped: Mapped, results: Mapped) -> Graph:
    """`graph` for `size` rows of its `mapped` params. `results` flags the outputs that are to be mapped."""

    def batched(*args: Var) -> list[Var]:
        outputs, flags = inline_batched(graph, args, size, mapped)
        return [
            repeated(TracedArray(var), size).variable if wanted and not flag else var
            for var, flag, wanted in zip(outputs, flags, results, strict=True)
        ]

    types = [
        attrs.evolve(var.type, shape=(size, *var.type.shape)) if flag else var.type
        for var, flag in zip(graph.params, mapped, strict=True)
    ]
    return build_graph(types, batched).graph


def inline_batched(
    graph: Graph, args: Sequence[Var], size: Dim, mapped: Mapped
) -> tuple[list[Var], list[bool]]:
    """Emits `graph` for all rows of the `mapped` args. Gives its outputs, and flags the mapped ones."""
    dependents = _dependents(graph, mapped)
    if not all(
        _has_stackable_results(node) for node in graph.nodes if not dependents.isdisjoint(node.inputs)
    ):
        return _loop_over_dependents(graph, args, size, mapped, dependents)

    # `inline` follows sizes through the graph, so for each mapped value it gets a stand-in for one row.
    stacks: dict[Var, Var] = {}

    def stand_ins(variables: Sequence[Var], flags: Mapped) -> list[Var]:
        given = [Var(_row_type(var)) if flag else var for var, flag in zip(variables, flags, strict=True)]
        stacks.update(itertools.compress(zip(given, variables), flags))
        return given

    def real(variables: Sequence[Var]) -> tuple[list[Var], list[bool]]:
        return [stacks.get(var, var) for var in variables], [var in stacks for var in variables]

    def rule(node: Node, given: list[Var], params: dict[str, Any]) -> Sequence[Var]:
        inputs, flags = real(given)
        if node.op is IDENTITY:  # An alias that only the tracing of a gradient needs.
            return given
        if not any(flags):
            return emit(node.op, inputs, **params)
        return stand_ins(
            *_batch_node(attrs.evolve(node, inputs=tuple(given), params=params), inputs, size, flags)
        )

    return real(inline(graph, stand_ins(args, mapped), rule))


def _row_type(var: Var) -> Shaped:
    return Shaped(var.type.dtype, var.type.shape[1:])


def _can_stack(var: Var, common_sizes: Set[Symbol]) -> bool:
    """Whether `var` is an array whose shape follows from sizes that are the same in all rows."""
    type_ = var.type
    return isinstance(type_, Shaped) and type_.ranked and symbols_of_param(type_.shape) <= common_sizes


def _has_stackable_results(node: Node) -> bool:
    """False if it gives a dataset, or an array of a new unknown size, as an opaque function may."""
    shapes = [var.type.shape for var in node.inputs if isinstance(var.type, Shaped)]
    known = symbols_of_param((*shapes, *node.params.values()))
    return all(_can_stack(var, known) for var in node.outputs)


def _batch_node(node: Node, inputs: list[Var], size: Dim, mapped: Mapped) -> tuple[list[Var], list[bool]]:
    op, params = node.op, node.params
    if op.batch and (found := op.batch(mapped, *map(TracedArray, inputs), **params)) is not None:
        outputs = [x.variable for x in (found if op.multiple else [found])]
        # A loop or a branch may leave some of its results unmapped. They have kept their rank.
        return outputs, [_rank(new) > _rank(old) for new, old in zip(outputs, node.outputs)]
    types = [var.type for var in node.inputs]
    if op.expand:
        expansion = build_graph(types, lambda *row: expand(op, row, params)).graph
        return inline_batched(expansion, inputs, size, mapped)
    alone = build_graph(types, lambda *row: emit(op, row, **params)).graph
    return _loop(alone, inputs, size, mapped), [True] * len(node.outputs)


def _rank(var: Var) -> int:
    return len(var.type.shape) if isinstance(var.type, Shaped) else 0


def _loop(graph: Graph, args: Sequence[Var], size: Dim, mapped: Mapped) -> list[Var]:
    """Runs `graph` on one row after another, and stacks its outputs."""

    def step(*rows: Var) -> list[Var]:
        remaining = iter(rows)
        return inline(graph, [next(remaining) if flag else var for var, flag in zip(args, mapped)])

    stacks = list(itertools.compress(args, mapped))
    body = build_graph(map(_row_type, stacks), step)
    params = {"body": body.graph, "carries": 0, "sliced": len(stacks), "length": size, "reverse": False}
    scan = op_named("scan")  # Its module imports this one, for its own batching rule.
    return list(emit(scan, [*stacks, *body.captured], **params))


def _loop_over_dependents(
    graph: Graph, args: Sequence[Var], size: Dim, mapped: Mapped, dependents: set[Var]
) -> tuple[list[Var], list[bool]]:
    """Runs all of `graph` in one loop, and apart from it what the unmapped outputs need."""
    flags = [var in dependents for var in graph.outputs]
    varying = tuple(itertools.compress(graph.outputs, flags))
    if not all(_can_stack(var, graph.free_symbols) for var in varying):
        raise shape_error(
            "under `vmap`, each row must give arrays of the same shape",
            hint="if their sizes are equal, say so with `np.reshape`, or in the `returns=` of their function",
        )
    shared = tuple(var for var in graph.outputs if var not in dependents)
    nodes = needed_nodes(
        [node for node in graph.nodes if node.outputs and dependents.isdisjoint(node.inputs)], shared
    )
    once = iter(inline(attrs.evolve(graph, nodes=nodes, outputs=shared), args) if shared else ())
    stacked = iter(_loop(attrs.evolve(graph, outputs=varying), args, size, mapped))
    return [next(stacked if flag else once) for flag in flags], flags
