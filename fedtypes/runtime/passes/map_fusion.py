"""Joins a dataset's `map` with the loop that reads it, so that the map runs inside the native loop.

A map moves past the steps that only choose or group elements, which then work on its source.
"""

import functools
from collections.abc import Callable, Sequence

from fedtypes.core.data.loops import Loop
from fedtypes.core.data.primitives import BATCH, MAP, REDUCE, REPEAT, SHUFFLE, SKIP, TAKE, columns_of
from fedtypes.core.data.scan import POSITIONS, SCAN
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.graph.replay import inline
from fedtypes.core.language.control_flow import scan
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.primitives.effects import DEBUG_PRINT, OPAQUE
from fedtypes.runtime.passes.rewriting import Producers, rewrite

Function = Callable[[list[Var]], list[Var]]
_STEPS = [op.name for op in (BATCH, MAP, REPEAT, SHUFFLE, SKIP, TAKE)]


def fuse_maps(graph: Graph) -> Graph:
    has_maps = any(node.op is MAP for node in graph.walk())
    return rewrite(graph, _fused, lambda node: has_maps and node.op in (REDUCE, SCAN, POSITIONS))


def _fused(node: Node, producer: Producers) -> Sequence[Var] | None:
    if not (steps := _steps_from_first_map(node.inputs[0], producer)):
        return None
    source, functions = steps[0].inputs[0], list[Function]()
    for step in steps:
        if step.op is MAP:
            functions.append(functools.partial(_mapped, step))
        else:
            (source,) = emit(step.op, [source, *step.inputs[1:]], **step.params)
            functions = [functools.partial(_by_rows, functions)] if step.op is BATCH else functions
    if node.op is POSITIONS:
        return emit(POSITIONS, [source])
    loop = Loop.of(node.op, node.inputs, node.params)
    return loop.reading(source, functools.partial(_in_turn, functions)).emit()


def _steps_from_first_map(sequence: Var, producer: Producers) -> list[Node]:
    """The steps that make `sequence`, in order, from the earliest map that can move past all of them."""
    steps: list[Node] = []
    length, is_moved, is_batched = 0, False, False
    while step := producer(sequence, *_STEPS):
        sequence, is_batched = step.inputs[0], is_batched or step.op is BATCH
        if _has_text(sequence) or (is_batched and not _has_fixed_rows(sequence)):
            break
        if is_moved and _is_observable(step):
            break
        steps.append(step)
        length, is_moved = len(steps) if step.op is MAP else length, is_moved or step.op is not MAP
    return steps[:length][::-1]


def _has_text(sequence: Var) -> bool:
    """A loop that read it could not be native."""
    return any(column.dtype.kind not in "biuf" for column in columns_of(sequence.type))


def _has_fixed_rows(sequence: Var) -> bool:
    columns = columns_of(sequence.type)
    return bool(columns) and all(column.shape is not None and None not in column.shape for column in columns)


def _is_observable(step: Node) -> bool:
    """Whether users could tell how often, and in what order, its function runs."""
    return any(node.op in (DEBUG_PRINT, OPAQUE) for graph in step.subgraphs for node in graph.walk())


def _mapped(step: Node, element: list[Var]) -> list[Var]:
    return inline(step.params["body"], [*element, *step.inputs[1:]])


def _in_turn(functions: Sequence[Function], element: list[Var]) -> list[Var]:
    return functools.reduce(lambda leaves, function: function(leaves), functions, element)


def _by_rows(functions: Sequence[Function], batch: list[Var]) -> list[Var]:
    def step(_: None, rows: list[TracedArray]) -> tuple[None, list[TracedArray]]:
        return None, list(map(TracedArray, _in_turn(functions, [row.variable for row in rows])))

    return [stack.variable for stack in scan(step, None, list(map(TracedArray, batch)))[1]]
