"""Lowers a graph to statements, node by node. Control flow is here, and the rest in `tensor_rules`."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.scan import wrong_length
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var
from fedtypes.runtime.cpu.codegen import elementwise
from fedtypes.runtime.cpu.ir.statements import Bind, Branch, Fence, Lowered, Repeat, Tensor, While
from fedtypes.runtime.cpu.ir.views import View
from fedtypes.runtime.cpu.lowering import user_code
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.fallbacks import run_in_python
from fedtypes.runtime.cpu.lowering.loop_carry import commit, start_state
from fedtypes.runtime.cpu.lowering.pipelines.deferred import Deferred, source_of, specialized
from fedtypes.runtime.cpu.lowering.pipelines.plan import Demand, Plan, plan_pipelines
from fedtypes.runtime.cpu.lowering.pipelines.runs import Reader, Run, each_index, rows_of
from fedtypes.runtime.cpu.lowering.pipelines.sources import open_whole, read_element
from fedtypes.runtime.cpu.lowering.tensor_rules import RULES
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, buffer_of, in_buffer, is_native, view_of
from fedtypes.runtime.cpu.native import abi

SEQUENCE_READERS = ("sequence_positions", "sequence_reduce", "sequence_scan")  # They read a descriptor.


def lower(e: Emitter, graph: Graph, args: Sequence[Lowered], result: Demand | None = None) -> list[Any]:
    """Emits the statements of `graph`, and gives its outputs. With `result`, a native loop reads those."""
    deferred = pipelines_of(graph, result).deferred
    uses = collections.Counter([*(var for node in graph.nodes for var in node.inputs), *graph.outputs])
    values: dict[Var, Any] = dict(zip(graph.params, args, strict=True))
    outer_span = e.span
    for node in graph.nodes:
        e.span = node.span
        inputs = [values[var] for var in node.inputs]
        results = (
            [Deferred(node, _repeatable(e, inputs))] if node in deferred else _lower_node(e, node, inputs)
        )
        for var, value in zip(node.outputs, results, strict=True):
            values[var] = e.shared(value) if isinstance(value, Tensor) and uses[var] > 1 else value
    e.span = outer_span
    return [values[var] for var in graph.outputs]


def pipelines_of(graph: Graph, result: Demand | None = None) -> Plan:
    return plan_pipelines(
        graph, lambda node: node.op.name in SEQUENCE_READERS and not why_not_native(node), result
    )


def _repeatable(e: Emitter, values: Sequence[Any]) -> list[Any]:
    return [e.repeatable(x) if isinstance(x, Tensor) else x for x in values]


def _lower_node(e: Emitter, node: Node, inputs: list[Any]) -> Sequence[Lowered]:
    if node.op.name == "note":
        return []
    if reason := why_not_native(node):
        return run_in_python(e, node, inputs, reason)
    name = node.op.name
    if name in _CONTROL:
        return _CONTROL[name](e, node, _repeatable(e, inputs), **node.params)
    if name == "opaque":
        return user_code.call(e, node, inputs)
    if any(0 in var.type.shape for var in node.outputs) and not (
        node.has_effect or node.op.multiple or name == "reshape"
    ):
        return [allocate(var.type.dtype, var.type.shape) for var in node.outputs]
    if any(0 in var.type.shape for var in (*node.inputs, *node.outputs)):
        return run_in_python(e, node, inputs, "it works on an empty array")
    if name not in RULES:
        return [e.apply(name, node.outputs[0].type.dtype, node.outputs[0].type.shape, *inputs)]
    result = RULES[name](e, node, *inputs, **node.params)
    return result if node.op.multiple else [result]


def why_not_native(node: Node) -> str | None:
    """The reason why a node must run in Python, if it must. It depends on the program alone."""
    name = node.op.name
    if name == "opaque" and (reason := user_code.why_not_native(node)):
        return reason
    if name.startswith("sequence_") and name not in SEQUENCE_READERS:
        return "it is a step of a dataset's pipeline"
    types = [var.type for var in node.outputs]
    if name in SEQUENCE_READERS:
        types += [Shaped(x.dtype, (), x.shape is not None) for x in columns_of(node.inputs[0].type)]
        for body in node.subgraphs:
            carries = node.params.get("carries", len(node.outputs))
            own = len(columns_of(node.inputs[0].type)) + node.params.get("sliced", 0)
            types += [var.type for var in body.params[carries : carries + own]]
    elif name == "scan":
        types += [var.type for var in node.inputs[: node.params["carries"] + node.params["sliced"]]]
    elif name not in _CONTROL:
        types += [var.type for var in node.inputs]
    if foreign := [type_ for type_ in types if not is_native(type_)]:
        return f"kernels cannot hold a {foreign[0]}"
    if name in RULES or name in _CONTROL or name == "opaque":
        return None
    if node.op.elementwise and elementwise.is_supported(name, [var.type.dtype for var in node.inputs]):
        return None
    return "it has no kernel"


def _scan(
    e: Emitter,
    node: Node,
    inputs: list[Any],
    *,
    body: Graph,
    carries: int,
    sliced: int,
    length: Dim,
    reverse: bool,
    element: Callable[[Dim], list[Tensor]] = lambda step: [],
) -> list[Tensor]:
    state, index = start_state(e, body, inputs[:carries]), Symbol()
    step = length - 1 - dims.of(index) if reverse else dims.of(index)
    stacks = [allocate(var.type.dtype, var.type.shape) for var in node.outputs[carries:]]
    rows_at = rows_of(e, inputs[carries : carries + sliced])
    with e.block() as block:
        rows = rows_at(step)
        results = lower(e, body, [*state, *element(step), *rows, *inputs[carries + sliced :]])
        for stack, row in zip(stacks, results[carries:]):
            e.store(view_of(in_buffer(buffer_of(stack), row.shape, step * row.count)), row)
        commit(e, state, results)
    e.add(Repeat(index, length, (tuple(block),)))
    return state + stacks


def _cond(e: Emitter, node: Node, inputs: list[Any], *, if_true: Graph, if_false: Graph) -> list[Tensor]:
    results = [allocate(var.type.dtype, var.type.shape) for var in node.outputs]
    condition, blocks = e.truth(inputs[0]), []
    for graph in (if_true, if_false):
        with e.block() as block:
            for result, x in zip(results, lower(e, graph, inputs[1:])):
                e.store(view_of(result), x)
        blocks.append(tuple(block))
    e.add(Branch(condition, tuple(blocks)))
    return results


def _while(e: Emitter, node: Node, inputs: list[Any], *, condition: Graph, body: Graph) -> list[Tensor]:
    state = start_state(e, body, inputs[: len(node.outputs)])
    args = [*state, *inputs[len(state) :]]
    with e.block() as head:
        holds = e.truth(lower(e, condition, args)[0])
    with e.block() as block:
        commit(e, state, lower(e, body, args))
    e.add(While(holds, (tuple(head), tuple(block))))
    return state


def _reduce(e: Emitter, node: Node, inputs: list[Any], *, body: Graph) -> list[Tensor]:
    carries, source = len(node.outputs), source_of(e, inputs[0], node.inputs[0], Demand(), lower)
    state = start_state(e, body, inputs[1 : 1 + carries])

    def receive(run: Run) -> None:
        with each_index(e, run.count) as index:
            args = [*state, *map(e.repeatable, run.element(index))]
            commit(e, state, lower(e, specialized(body, args), [*args, *inputs[1 + carries :]]))

    source.read(Reader(receive))
    return state


def _positions(e: Emitter, node: Node, inputs: list[Any]) -> list[Tensor]:
    (length,) = node.outputs[0].type.shape
    (symbol,) = dims.symbols(length)
    e.add(Bind(symbol, open_whole(e, inputs[0], node.inputs[0].type), abi.LENGTH))
    return [Tensor((length,), View(None, WORD, 0, ((length, 1),)))]


def _raise_wrong_length(job: Any, found: int, length: int) -> NoReturn:
    raise wrong_length(found, length)


def _sequence_scan(e: Emitter, node: Node, inputs: list[Any], **loop: Any) -> list[Tensor]:
    descriptor = open_whole(e, inputs[0], node.inputs[0].type)
    found, length = e.read_word(descriptor, abi.LENGTH), loop["length"]
    with e.when(dims.maximum(found - length, length - found)):
        e.host(_raise_wrong_length, [found, length], name="raise")
    scratch = allocate(WORD, (e.read_word(descriptor, abi.SCRATCH),))

    def element(step: Dim) -> list[Tensor]:
        params = loop["body"].params[loop["carries"] :][: len(columns_of(node.inputs[0].type))]
        return read_element(e, descriptor, scratch, step, [x.type for x in params], loop["body"].binds)

    results = _scan(e, node, inputs[1:], element=element, **loop)
    e.add(Fence(frozenset([buffer_of(scratch)])))  # The element may lie in it.
    return results


_CONTROL: dict[str, Callable[..., list[Tensor]]] = {
    "scan": _scan,
    "cond": _cond,
    "while_loop": _while,
    "sequence_positions": _positions,
    "sequence_reduce": _reduce,
    "sequence_scan": _sequence_scan,
}
