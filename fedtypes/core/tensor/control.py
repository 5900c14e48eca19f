"""Loops and branches. The last inputs of each are the outer values that its graphs read."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.graph.builder import Scope, build_graph, emit, new_scope, share_captures
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import Subgraph
from fedtypes.core.graph.nodes import Graph, Node, Op, Shaped, Var, VarType, symbols_of_param
from fedtypes.core.graph.replay import inline, rebuild
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.backward import (
    Cotangents,
    Flags,
    PullBack,
    downstream,
    linearize,
    or_zeros,
    upstream,
)
from fedtypes.core.tensor.batching import batch_graph, mapped_outputs, repeated
from fedtypes.core.tensor.operands import apply, lift, ranked, shape_error
from fedtypes.core.tensor.primitives.effects import DEBUG_PRINT, OPAQUE
from fedtypes.core.tensor.primitives.gathers import GATHER
from fedtypes.core.tensor.primitives.layout import batch_size, broadcast, iota, zeros_as

_BOOL = Shaped(np.dtype(bool), ())


def types_of(variables: Sequence[Var]) -> list[Any]:
    return [var.type for var in variables]


def check_types(what: str, expected: Sequence[VarType], found: Sequence[VarType]) -> None:
    """Refuses a graph whose params or outputs are not the `expected` types."""
    if list(expected) != list(found):
        shown = [", ".join(map(str, types)) for types in (expected, found)]
        raise FedtypesTypeError(f"{what}: expected ({shown[0]}), found ({shown[1]})")


def _scan_type(*inputs: Any, body: Graph, carries: int, sliced: int, length: Dim, reverse: bool) -> list[Any]:
    stacks = inputs[carries : carries + sliced]
    if any(ranked(stack)[:1] != (length,) for stack in stacks):
        raise shape_error("the scanned arrays must have one length", *(stack.shape for stack in stacks))
    rows = [attrs.evolve(stack, shape=stack.shape[1:]) for stack in stacks]
    check_types(
        "a scan's arguments", types_of(body.params), [*inputs[:carries], *rows, *inputs[carries + sliced :]]
    )
    check_types("a scan's state", inputs[:carries], types_of(body.outputs[:carries]))
    results = types_of(body.outputs[carries:])
    if not symbols_of_param(tuple(map(ranked, results))) <= body.free_symbols:
        raise shape_error("each step of a scan must give arrays of the same shape")
    return [*inputs[:carries], *(Shaped(row.dtype, (length, *row.shape)) for row in results)]


def _scan(*inputs: Any, body: Subgraph, carries: int, sliced: int, length: int, reverse: bool) -> list[Any]:
    state, stacks, outer = inputs[:carries], inputs[carries : carries + sliced], inputs[carries + sliced :]
    steps = []
    for step in reversed(range(length)) if reverse else range(length):
        results = body(*state, *(stack[step, ...] for stack in stacks), *outer)
        state = tuple(results[:carries])
        steps.append(results[carries:])
    if not steps:
        return [
            *state,
            *(np.zeros((0, *body.shape_of(v)), v.type.dtype) for v in body.graph.outputs[carries:]),
        ]
    return [*state, *map(np.stack, zip(*(steps[::-1] if reverse else steps)))]


def spread_over_steps(flags: Flags, carries: int, one_step: Callable[[Flags], Flags]) -> list[bool]:
    """Flags each part of the state that any number of steps can reach from what is flagged."""
    flags = list(flags)
    while True:
        state = [known or found for known, found in zip(flags[:carries], one_step(flags))]
        if state == flags[:carries]:
            return flags
        flags[:carries] = state


def on_gradient_path(body: Graph, carries: int, active: Flags, wanted: Flags) -> tuple[Flags, Flags]:
    """Flags the params and the outputs of a step that lie between the active inputs and wanted results."""

    def forward(flags: Flags) -> Flags:
        return list(map(downstream(body, flags).__contains__, body.outputs))

    def backward(flags: Flags) -> Flags:
        return list(map(upstream(body, flags).__contains__, body.params))

    active, wanted = (
        spread_over_steps(active, carries, forward),
        spread_over_steps(wanted, carries, backward),
    )
    state = [a and w for a, w in zip(active[:carries], wanted)]
    params = [a and w for a, w in zip(active, backward(wanted))]
    outputs = [a and w for a, w in zip(forward(active), wanted)]
    return state + params[carries:], state + outputs[carries:]


def _scan_linearize(
    inputs: Sequence[Var],
    active: Flags,
    wanted: Flags,
    *,
    body: Graph,
    carries: int,
    sliced: int,
    **loop: Any,
) -> tuple[Sequence[Var], PullBack]:
    """Scans forward, saving what the backward step reads, and then scans that step in reverse."""
    own = carries + sliced
    active, wanted = on_gradient_path(body, carries, active, wanted)
    active_state = [i for i in range(carries) if active[i]]
    active_rows = [i for i in range(carries, own) if active[i]]
    active_outer = [i for i in range(own, len(inputs)) if active[i]]
    seeded = [i for i, flag in enumerate(wanted) if flag]

    with new_scope() as forward:
        args = [*map(forward.param, types_of(body.params[:own])), *inputs[own:]]
        results, pull_back = linearize(body, args, active, wanted)

        def backward_step(*given: Var) -> list[Var]:
            totals, seeds = given[: len(active_outer)], given[len(active_outer) :]
            seed_of = dict(zip(seeded, seeds))
            found = or_zeros(pull_back([seed_of.get(i) for i in range(len(results))]), args)
            sums = [(TracedArray(t) + TracedArray(found[i])).variable for t, i in zip(totals, active_outer)]
            return [*sums, *(found[i] for i in active_state + active_rows)]

        seed_like = [*(inputs[i] for i in active_outer), *(results[i] for i in seeded)]
        backward = build_graph(types_of(seed_like), backward_step)
        row_of = dict(zip(args[carries:own], inputs[carries:own]))
        stepwise = [var for var in backward.captured if var.scope is forward.token]
        kept, recompute = _split_saved(forward, stepwise)
        saved = [var for var in kept if var not in row_of]
        step = forward.finish([*results, *saved])

    scanned = emit(
        SCAN, [*inputs[:own], *step.captured], body=step.graph, carries=carries, sliced=sliced, **loop
    )
    stack_of = row_of | dict(zip(saved, scanned[len(results) :]))

    def step_back(*given: Var) -> list[Var]:
        value = dict(zip(stack_of, given[len(seed_like) :]))
        for node in recompute:
            value.update(
                zip(node.outputs, emit(node.op, [value.get(v, v) for v in node.inputs], **node.params))
            )
        return inline(
            backward.graph, [*given[: len(seed_like)], *(value.get(v, v) for v in backward.captured)]
        )

    def pull_back_scan(cotangents: Cotangents) -> Cotangents:
        seeds = or_zeros(cotangents, scanned[: len(results)])
        totals = [zeros_as(TracedArray(inputs[i])).variable for i in active_outer]
        operands = [*totals, *(seeds[i] for i in seeded), *stack_of.values()]
        back = build_graph(types_of([*seed_like, *stack_of]), step_back)
        state = len(totals) + len(active_state)
        params = {"length": loop["length"], "reverse": not loop["reverse"], "sliced": len(operands) - state}
        found = emit(SCAN, [*operands, *back.captured], body=back.graph, carries=state, **params)
        return list(map(dict(zip(active_outer + active_state + active_rows, found)).get, range(len(inputs))))

    return scanned[: len(results)], pull_back_scan


def _split_saved(step: Scope, needed: Sequence[Var]) -> tuple[list[Var], list[Node]]:
    """Divides what the backward step reads into values to save, and nodes that cost less to run again."""
    varying = set(step.params)
    for node in step.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    wanted, again = dict.fromkeys(needed), []
    for node in reversed(step.nodes):
        is_view = node.op.name in ("identity", "broadcast", "reshape", "transpose")
        is_free = is_view or varying.isdisjoint(node.outputs)
        if (
            is_free
            and not node.subgraphs
            and node.op is not OPAQUE
            and any(var in wanted for var in node.outputs)
        ):
            again.append(node)
            for var in node.outputs:
                wanted.pop(var, None)
            wanted.update(dict.fromkeys(var for var in node.inputs if var.scope is step.token))
    return list(wanted), again[::-1]


def _with_mapped_state(
    body: Graph, carries: int, mapped: Flags, inputs: Sequence[Array]
) -> tuple[list[bool], list[Array]]:
    """The flags and inputs of a loop, with the mapped axis in all of the state that a step can give it to."""
    flags = spread_over_steps(mapped, carries, lambda known: mapped_outputs(body, known))
    size = batch_size(mapped, inputs)
    return flags, [x if was == now else repeated(x, size) for x, was, now in zip(inputs, mapped, flags)]


def _scan_batch(mapped: Flags, *inputs: Array, body: Graph, carries: int, sliced: int, **loop: Any) -> Any:
    size = batch_size(mapped, inputs)
    flags, operands = _with_mapped_state(body, carries, mapped, inputs)
    for i in range(carries, carries + sliced):
        operands[i] = np.swapaxes(operands[i], 0, 1) if flags[i] else operands[i]
    stacked = mapped_outputs(body, flags)[carries:]
    step = batch_graph(body, size, flags, [*flags[:carries], *stacked])
    results = apply(SCAN, *operands, body=step, carries=carries, sliced=sliced, **loop)
    return results[:carries] + [np.swapaxes(y, 0, 1) if f else y for y, f in zip(results[carries:], stacked)]


# The inputs are the first state, the arrays whose rows the steps take, and the outer values.
SCAN: Op = Op("scan", _scan_type, _scan, linearize=_scan_linearize, multiple=True, batch=_scan_batch)


def _cond_type(predicate: Shaped, *outer: VarType, if_true: Graph, if_false: Graph) -> list[VarType]:
    check_types("a condition", [_BOOL], [predicate])
    for branch in (if_true, if_false):
        check_types("a branch's arguments", types_of(branch.params), outer)
    results = types_of(if_true.outputs)
    check_types("the results of the two branches", results, types_of(if_false.outputs))
    sizes = symbols_of_param(tuple(type_.shape for type_ in results if isinstance(type_, Shaped)))
    if not sizes <= if_true.free_symbols & if_false.free_symbols:
        raise shape_error("the shape of a `cond` cannot depend on which branch runs")
    return results


def _emit_cond(predicate: Var, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> tuple[Var, ...]:
    graphs, captured = share_captures(build_graph([], if_true), build_graph([], if_false))
    return emit(COND, [predicate, *captured], if_true=graphs[0], if_false=graphs[1])


def without(graph: Graph, ops: Container[Op]) -> Graph:
    """`graph` without the nodes of these ops, which have no results."""

    def copy(node: Node, inputs: list[Var], params: dict[str, Any]) -> Sequence[Var]:
        inner = {name: without(x, ops) if isinstance(x, Graph) else x for name, x in params.items()}
        return () if node.op in ops else emit(node.op, inputs, **inner)

    return rebuild(graph, copy) if any(node.op in ops for node in graph.walk()) else graph


def _cond_linearize(
    inputs: Sequence[Var], active: Flags, wanted: Flags, *, if_true: Graph, if_false: Graph
) -> tuple[Sequence[Var], PullBack]:
    """The backward pass runs the chosen branch again, since the two would save different values."""
    predicate, *outer = inputs

    def pull_back(cotangents: Cotangents) -> Cotangents:
        def branch(graph: Graph) -> list[Var]:
            _, pull_back_branch = linearize(without(graph, [DEBUG_PRINT]), outer, active[1:], wanted)
            found = or_zeros(pull_back_branch(cotangents), outer)
            return [var for var, flag in zip(found, active[1:]) if flag]

        found = iter(_emit_cond(predicate, lambda: branch(if_true), lambda: branch(if_false)))
        return [next(found) if flag else None for flag in active]

    return emit(COND, inputs, if_true=if_true, if_false=if_false), pull_back


def _on_rows(chosen: Array, branch: Graph, mapped: Flags, outer: Sequence[Array]) -> list[Array]:
    """The results of `branch` for all rows, of which those that are not `chosen` mean nothing.

    The first chosen row stands in for those. Their own values might fail a check, or make a gradient NaN.
    """
    (size,), count = chosen.dims, len(branch.outputs)

    def run() -> list[Var]:
        rows = np.where(chosen, iota(size), np.argmax(chosen))
        args = [(apply(GATHER, x, rows) if flag else x).variable for x, flag in zip(outer, mapped)]
        return inline(batch_graph(branch, size, mapped, [True] * count), args)

    def skip() -> list[Var]:
        types = types_of(branch.outputs)
        return [broadcast(lift(np.zeros((), x.dtype)), (size, *x.shape)).variable for x in types]

    is_taken: Array = np.any(chosen)
    return list(map(TracedArray, _emit_cond(is_taken.variable, run, skip)))


def _cond_batch(mapped: Flags, *inputs: Array, **branches: Graph) -> Any:
    size, flags = batch_size(mapped, inputs), mapped[1:]
    if mapped[0]:
        if any(node.op in (DEBUG_PRINT, OPAQUE, WHILE) for x in branches.values() for node in x.walk()):
            return None  # These take the rows in turn anyway, and users would see them run for a stand-in.
        chosen, *outer = inputs
        firsts = _on_rows(chosen, branches["if_true"], flags, outer)
        seconds = _on_rows(~chosen, branches["if_false"], flags, outer)
        return [np.where(chosen[:, *[None] * (a.ndim - 1)], a, b) for a, b in zip(firsts, seconds)]
    results = list(map(any, zip(*(mapped_outputs(graph, flags) for graph in branches.values()))))
    return apply(
        COND, *inputs, **{name: batch_graph(x, size, flags, results) for name, x in branches.items()}
    )


COND: Op = Op(
    "cond",
    _cond_type,
    lambda predicate, *outer, if_true, if_false: (if_true if predicate else if_false)(*outer),
    linearize=_cond_linearize,
    multiple=True,
    batch=_cond_batch,
)


def _while_type(*inputs: VarType, condition: Graph, body: Graph) -> list[VarType]:
    for graph in (condition, body):
        check_types("a loop's arguments", types_of(graph.params), inputs)
    check_types("a loop's condition", [_BOOL], types_of(condition.outputs))
    check_types("a loop's state", inputs[: len(body.outputs)], types_of(body.outputs))
    return types_of(body.outputs)


def _while(*inputs: Any, condition: Subgraph, body: Subgraph) -> list[Any]:
    count = len(body.graph.outputs)
    state, outer = list(inputs[:count]), inputs[count:]
    while condition(*state, *outer)[0]:
        state = body(*state, *outer)
    return state


def _while_batch(mapped: Flags, *inputs: Array, condition: Graph, body: Graph) -> Any:
    size, carries = batch_size(mapped, inputs), len(body.outputs)
    flags, operands = _with_mapped_state(body, carries, mapped, inputs)
    if any(mapped_outputs(condition, flags)):
        return None  # Each row takes its own number of steps.
    test, step = batch_graph(condition, size, flags, [False]), batch_graph(body, size, flags, flags[:carries])
    return apply(WHILE, *operands, condition=test, body=step)


WHILE: Op = Op("while_loop", _while_type, _while, multiple=True, batch=_while_batch)
