"""Rewrites of a graph before it is lowered. None depends on a rate, a bound or a seed."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.data import primitives as sequences
from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import emit, needed_nodes, new_scope
from fedtypes.core.graph.nodes import Graph, Node, Var, public_type
from fedtypes.core.graph.replay import inline, rebuild
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.control import SCAN
from fedtypes.core.tensor.primitives.gathers import SCATTER
from fedtypes.runtime.cpu.codegen.kernel_spec import estimate_size
from fedtypes.runtime.passes.scan_hoisting import hoist_from_scan

_SPARSE = 4  # The rows of a table for each index, from which its update counts as sparse.


def simplify(graph: Graph) -> Graph:
    """The result has the same params."""
    made: dict[Var, Node] = {}

    def rule(node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
        if node.op.name == "identity":
            return inputs
        params = {name: simplify(x) if isinstance(x, Graph) else x for name, x in params.items()}
        if node.op is SCAN:
            return hoist_from_scan(inputs, **params)
        if node.op.name in ("add", "subtract") and (sparse := _sparse_update(node.op.name, inputs, made)):
            return sparse
        while node.op is sequences.REDUCE and (source := _made_by("sequence_map", inputs[0], made)):
            inputs, params["body"] = _absorb_map(
                list(source.inputs), source.params["body"], inputs[1:], params["body"]
            )
        outputs = emit(node.op, inputs, **params)
        made.update(dict.fromkeys(outputs, Node(node.op, tuple(inputs), outputs, params, node.span)))
        return outputs

    return _share_duplicates(rebuild(graph, rule))


def _made_by(name: str, var: Var, made: Mapping[Var, Node]) -> Node | None:
    node = made.get(var)
    return node if node is not None and node.op.name == name else None


def _is_zeros(var: Var, made: Mapping[Var, Node]) -> bool:
    while node := _made_by("broadcast", var, made) or _made_by("reshape", var, made):
        var = node.inputs[0]
    constant = _made_by("constant", var, made)
    return constant is not None and not var.type.shape and constant.params["value"] == 0


def _sparse_update(name: str, inputs: Sequence[Var], made: Mapping[Var, Node]) -> Sequence[Var]:
    """`table - rate * gradient` as a scatter, if the gradient is one, as an embedding's is."""
    table, step = inputs
    scaled = _made_by("multiply", step, made)
    if scaled is None or table.type != step.type or table.type.dtype.kind != "f":
        return ()
    rate, gradient = sorted(scaled.inputs, key=lambda var: len(var.type.shape))
    scatter = _made_by("scatter", gradient, made)
    if (
        scatter is None
        or rate.type.shape
        or not scatter.params["add"]
        or not _is_zeros(scatter.inputs[0], made)
    ):
        return ()
    _, index, rows = scatter.inputs
    if estimate_size(table.type.shape[0]) < _SPARSE * estimate_size(dims.product(index.type.shape)):
        return ()
    change = TracedArray(rate) * TracedArray(rows)
    return emit(SCATTER, [table, index, (change if name == "add" else -change).variable], add=True)


def _share_duplicates(graph: Graph) -> Graph:
    first: dict[Any, tuple[Var, ...]] = {}
    alias: dict[Var, Var] = {}
    kept = []
    for node in graph.nodes:
        node = attrs.evolve(node, inputs=tuple(alias.get(var, var) for var in node.inputs))
        if (
            node.op.name in ("reduce", "check_index", "ensure_shape", "reshape", "contract")
            or node.op.elementwise
        ):
            outputs = first.setdefault((node.op, node.inputs, tuple(node.params.items())), node.outputs)
            if outputs is not node.outputs:
                alias.update(zip(node.outputs, outputs))
                continue
        kept.append(node)
    outputs = tuple(alias.get(var, var) for var in graph.outputs)
    return attrs.evolve(graph, nodes=needed_nodes(kept, outputs), outputs=outputs)


def _absorb_map(
    map_inputs: list[Var], mapping: Graph, rest: list[Var], body: Graph
) -> tuple[list[Var], Graph]:
    """A reduction over a mapped sequence, as one over its source."""
    source, carries = map_inputs[0], len(body.outputs)
    with new_scope() as scope:
        state = [scope.param(var.type) for var in rest[:carries]]
        element = [
            scope.declare(public_type(p.type))
            for p in mapping.params[: len(sequences.columns_of(source.type))]
        ]
        step = scope.finish(
            inline(body, [*state, *inline(mapping, element + map_inputs[1:]), *rest[carries:]])
        )
    return [source, *rest[:carries], *step.captured], step.graph
