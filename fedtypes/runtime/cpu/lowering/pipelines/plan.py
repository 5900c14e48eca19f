"""Chooses the steps of pipelines that run natively. This depends on the program alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.data import primitives as ops
from fedtypes.core.data import regrouping_ops
from fedtypes.core.data.primitives import is_sequence
from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Graph, Node, Var, var_type
from fedtypes.core.tensor.primitives.effects import DEBUG_PRINT, OPAQUE
from fedtypes.runtime.cpu.lowering import user_code
from fedtypes.runtime.cpu.lowering.tensors import is_native, is_native_dtype

_MOST_STEPS, _MOST_COPIES = 24, 8  # They bound the depth and the size of the code.
_LARGEST_BATCH = 1 << 24  # In bytes. Python reads a larger one where it lies, and copies nothing.
# The others need elements out of order, or from two places at once, or change their sizes.
_NATIVE = {
    *(ops.BATCH, ops.FILTER, ops.MAP, ops.RANGE, ops.REORDER, ops.REPEAT, ops.SKIP, ops.SLICES, ops.TAKE),
    regrouping_ops.CONCATENATE,
    regrouping_ops.ENUMERATE,
    regrouping_ops.EPOCHS,
    regrouping_ops.FLAT_MAP,
    regrouping_ops.UNBATCH,
}


@attrs.frozen
class Demand:
    """How native loops read a sequence.

    Attributes:
        steps: How many steps come after it.
        copies: How often the code of those steps and of the loop is written out.
        stops: Each loop has a `take` that ends it.
        reads_part: Some loop may need only its first elements, and those once.
        is_whole: Some loop needs all its elements at once, so Python must make it.
    """

    steps: int = 0
    copies: int = 1
    stops: bool = False
    reads_part: bool = False
    is_whole: bool = False

    def through(self, step: Node) -> "Demand":
        """The demand on the sources of the step that makes this sequence."""
        # Code is written once for each source, and for both a whole batch and what is left over.
        is_doubled = step.op in (regrouping_ops.CONCATENATE, ops.BATCH)
        return Demand(
            self.steps + 1,
            self.copies * (2 if is_doubled else 1),
            self.stops or step.op is ops.TAKE,
            step.op is ops.TAKE or (self.reads_part and step.op is not ops.REPEAT),
        )

    def joined(self, other: "Demand") -> "Demand":
        return Demand(
            max(self.steps, other.steps),
            max(self.copies, other.copies),
            self.stops and other.stops,
            self.reads_part or other.reads_part,
            self.is_whole or other.is_whole,
        )


@attrs.frozen
class Plan:
    """What becomes of the sequences of one graph.

    Attributes:
        deferred: The steps that are not run where they stand, since only native loops read them, or none.
        demands: The sequences that native loops read.
        objects: The values that Python, or a graph inside a node, needs as they are.
    """

    deferred: frozenset[Node]
    demands: Mapping[Var, Demand]
    objects: frozenset[Var]


def plan_pipelines(graph: Graph, is_loop: Callable[[Node], bool], result: Demand | None = None) -> Plan:
    """`is_loop` tells the nodes that read their first input natively. With `result`, one reads the output."""
    constants = {node.outputs[0]: node.params["value"] for node in graph.nodes if node.op.name == "constant"}
    demands = {} if result is None else dict.fromkeys(graph.outputs, result)
    objects, deferred = set(graph.outputs if result is None else ()), set()

    def read(node: Node, sources: Sequence[Var], demand: Demand) -> None:
        demands.update({var: demand.joined(demands.get(var, demand)) for var in sources})
        objects.update(node.inputs[len(sources) :])

    for node in reversed(graph.nodes):
        if is_loop(node):
            read(node, node.inputs[:1], Demand(is_whole=node.op is not ops.REDUCE))
        elif not _is_step(node) or node.outputs[0] in objects:
            objects.update(node.inputs)
        elif (demand := demands.get(node.outputs[0])) is None:
            deferred.add(node)
        elif not _can_be_native(node, demand, constants):
            objects.update(node.inputs)
        else:
            deferred.add(node)
            read(node, sources_of(node), demand.through(node))
    return Plan(frozenset(deferred), demands, frozenset(objects))


def _is_step(node: Node) -> bool:
    return node.op.name.startswith("sequence_") and not node.op.multiple and is_sequence(node.outputs[0])


def sources_of(step: Node) -> Sequence[Var]:
    """The sequences whose elements a step passes on. They are its first inputs."""
    count = 2 if step.op is regrouping_ops.CONCATENATE else 1
    return list(filter(is_sequence, step.inputs[:count]))


def _is_native_sequence(var: Var) -> bool:
    return is_sequence(var) and all(
        is_native_dtype(column.dtype) and column.shape is not None for column in ops.columns_of(var.type)
    )


def _can_be_native(step: Node, demand: Demand, constants: Mapping[Var, Any]) -> bool:
    after = demand.through(step)
    if demand.is_whole or step.op not in _NATIVE or after.steps > _MOST_STEPS or after.copies > _MOST_COPIES:
        return False
    if not all(map(_is_native_sequence, [*sources_of(step), *step.outputs])):
        return False
    if step.op is ops.MAP and not demand.steps:
        return False  # Whether a last map joins its loop is for `map_fusion` to say.
    if step.op is ops.REPEAT:
        return demand.stops or len(step.inputs) == 2  # Otherwise it never ends, which Python reports.
    if step.op is ops.BATCH:
        return _has_small_batches(step, step.params["rows"] or constants.get(step.inputs[1]))
    return all(
        _holds_native_elements(graph, step) and not _is_observable(graph.walk()) for graph in step.subgraphs
    )


def _has_small_batches(batch: Node, size: Any) -> bool:
    rows = map(var_type, ops.columns_of(batch.inputs[0].type))
    row_bytes = sum(row.dtype.itemsize * dims.product(row.shape) for row in rows)
    return size is not None and isinstance(row_bytes, int) and 0 < int(size) * row_bytes <= _LARGEST_BATCH


def _holds_native_elements(function: Graph, step: Node) -> bool:
    return all(is_native(var.type) for var in function.params[: len(ops.columns_of(step.inputs[0].type))])


def _is_observable(nodes: Iterable[Node]) -> bool:
    """Whether users could tell how often a function runs. A native `repeat` runs it again in each pass."""
    return any(
        node.op is DEBUG_PRINT or (node.op is OPAQUE and user_code.why_not_native(node)) for node in nodes
    )
