"""Rebuilds a computation from a file's contents. Each node is emitted anew, so its type rule runs again."""

import inspect
from collections.abc import Sequence
from typing import Any

from fedtypes.core.data import primitives as sequence_ops
from fedtypes.core.data import scan as sequence_scan
from fedtypes.core.data.regrouping_ops import FLAT_MAP
from fedtypes.core.data.streams import Finite, Table
from fedtypes.core.federated.primitives import AGGREGATE, MAP
from fedtypes.core.federated.selection import SELECT
from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import Closure, Scope, attributed_to, emit, new_scope
from fedtypes.core.graph.nodes import (
    OPS,
    Graph,
    Node,
    Op,
    Shaped,
    Var,
    public_type,
    symbols_of_param,
    var_type,
)
from fedtypes.core.language.computation import MAX_NESTING, Computation
from fedtypes.core.saving.params import FUNCTIONS, Context, codec_for
from fedtypes.core.saving.types import read_type
from fedtypes.core.saving.validation import (
    MAX_NODES,
    check_limit,
    check_shape,
    count,
    expect,
    invalid,
    item,
)
from fedtypes.core.saving.values import Arrays, Sizes, read_dtype
from fedtypes.core.spans import Span
from fedtypes.core.tensor.control import SCAN
from fedtypes.core.tensor.primitives.effects import OPAQUE
from fedtypes.core.types import FederatedType, FunctionType, SequenceType, StructType, TensorType, parse_type
from fedtypes.core.types.classes import children, contains
from fedtypes.core.types.leaves import flat_sequence, leaf_types
from fedtypes.core.types.relations import check_assignable


def read_computation(description: Any, content: memoryview) -> Computation:
    signature = expect(read_type(description["type"]), FunctionType)
    if any(contains(part, FunctionType) for part in children(signature)):
        raise invalid("a computation neither takes nor returns a function")
    reader = _Reader(Arrays(content), [expect(file, str) for file in expect(description["files"], list)])
    with new_scope() as scope:
        for leaf in [] if signature.parameter is None else leaf_types(signature.parameter):
            scope.declare(leaf)
        closure = reader.body(description["graph"], scope, Sizes(), 0)
    declared = StructType(public_type(var_type(leaf)) for leaf in leaf_types(signature.result))
    found = StructType(public_type(var.type) for var in closure.graph.outputs)
    check_assignable(declared, found, "the graph does not return the declared type")
    keywords = [expect(keyword, str) for keyword in expect(description["keywords"], list)[:1]]
    computation = Computation(
        expect(description["name"], str), signature, closure, keywords, reader.span(description["span"])
    )
    computation.__doc__ = None if description["doc"] is None else expect(description["doc"], str)
    return computation


class _Reader:
    def __init__(self, arrays: Arrays, files: list[str]) -> None:
        self.arrays, self.files = arrays, files
        self.nodes = 0

    def span(self, saved: Any) -> Span | None:
        if saved is None:
            return None
        file, line = saved
        # Python takes a name in angle brackets for no file, so messages never open a path that a file chose.
        return Span(f"<{item(self.files, file)}>", count(line))

    def function(self, saved: Any, outer: Sizes, depth: int) -> Graph:
        check_limit(depth, MAX_NESTING, "levels of functions")
        with new_scope() as scope:
            for param in expect(saved["params"], list):
                _add_param(param, scope, outer)
            return self.body(saved, scope, Sizes(outer), depth).graph

    def body(self, saved: Any, scope: Scope, sizes: Sizes, depth: int) -> Closure:
        self.nodes += len(expect(saved["nodes"], list))
        check_limit(self.nodes, MAX_NODES, "nodes")
        values = list(scope.params)
        sizes.add(values)
        for name, inputs, params, span in saved["nodes"]:
            op, operands = _op(name), [item(values, position) for position in expect(inputs, list)]
            with attributed_to(self.span(span)):
                outputs = emit(op, operands, **self.params(op, params, sizes, depth))
            _check_node(scope.nodes[-1])
            sizes.add(outputs)
            values += outputs
        return scope.finish(item(values, position) for position in expect(saved["outputs"], list))

    def params(self, op: Op, saved: Any, sizes: Sizes, depth: int) -> dict[str, Any]:
        context = Context(self.arrays, sizes)
        return {
            name: self.function(value, sizes, depth + 1)
            if name in FUNCTIONS
            else codec_for(op, name).read(context, value)
            for name, value in expect(saved, dict).items()
        }


def _op(name: Any) -> Op:
    """An op of the language. Those that a backend defines for itself may trust their operands."""
    op = OPS.get(expect(name, str))
    if op is None or op is OPAQUE or not op.infer.__module__.startswith("fedtypes.core."):
        raise invalid(f"there is no op {name[:40]!r}")
    return op


def _add_param(saved: Any, scope: Scope, outer: Sizes) -> None:
    if isinstance(saved, str):
        leaf = parse_type(saved)
        if not isinstance(leaf, TensorType | SequenceType):
            raise invalid(f"a local function cannot take a {leaf}")
        scope.declare(leaf)
        return
    dtype, sizes = saved
    shape = tuple(dims.fresh() if size is None else outer.read(size) for size in expect(sizes, list))
    check_shape(shape)
    type_ = Shaped(read_dtype(dtype), shape)
    public_type(type_)  # It refuses a negative size, and too many.
    scope.param(type_)
    scope.binds |= symbols_of_param(tuple(dim for dim, size in zip(shape, sizes) if size is None))


def _check_node(node: Node) -> None:
    """Checks what tracing always guarantees, and the type rules therefore take for granted."""
    for var in node.outputs:
        check_shape(var.type.shape if isinstance(var.type, Shaped) else ())
    is_placed = any(isinstance(var.type, FederatedType) for var in node.inputs)
    if is_placed and not node.op.name.startswith("federated_"):
        raise invalid(f"`{node.op.name}` cannot take a placed value")
    if node.op.name.startswith("sequence_"):  # Their type rules take any number of counts.
        inspect.signature(node.op.reference).bind(*node.inputs, **node.params)
    if node.op is SCAN and node.params["carries"] + node.params["sliced"] > len(node.inputs):
        raise invalid("a scan has too few inputs")
    if node.op is sequence_scan.SCAN and node.params["carries"] + node.params["sliced"] >= len(node.inputs):
        raise invalid("a scan has too few inputs")
    if node.op is sequence_ops.CONSTANT:
        _check_elements(node.params["stream"], node.params["type"])
    for name in FUNCTIONS.intersection(node.params):
        _check_sizes(node, name)


def _check_elements(stream: Finite, declared: SequenceType) -> None:
    elements = stream.window(0, 1) if isinstance(stream, Table) else stream
    for element in elements:
        found = flat_sequence(TensorType(leaf.dtype, leaf.shape) for leaf in element)
        check_assignable(declared, found, "a constant dataset does not have its declared type")


def _check_sizes(node: Node, name: str) -> None:
    """A parameter may claim an outer size only if it is passed a value that is known to have that size."""
    graph: Graph = node.params[name]
    for param, argument in zip(graph.params, _arguments(node, name)):
        claimed = symbols_of_param(param.type.shape if isinstance(param.type, Shaped) else ()) - graph.binds
        if claimed and (argument is None or argument.type != param.type):
            raise invalid(f"the `{name}` of `{node.op.name}` claims a size that its argument may not have")


def _arguments(node: Node, name: str) -> Sequence[Var | None]:
    """What each parameter always gets, or None if that varies. Empty if the type rule compares exactly."""
    inputs, count = node.inputs, len(node.params[name].params)
    if node.op in (MAP, SELECT, sequence_ops.MAP, sequence_ops.FILTER, FLAT_MAP):
        outer = inputs[{MAP: 0, SELECT: 2}.get(node.op, 1) :]
    elif node.op is AGGREGATE:
        outer = inputs[len(node.outputs) + node.params["values"] :]
    elif node.op is sequence_scan.SCAN:
        params, carries = node.params[name].params, node.params["carries"]
        stop = carries + len(sequence_ops.columns_of(inputs[0].type))
        return [*params[:carries], *[None] * (stop - carries)]  # The type rule compares all but the element.
    elif node.op is sequence_ops.REDUCE:
        state, outer = inputs[1 : 1 + len(node.outputs)], inputs[1 + len(node.outputs) :]
        return [*state, *[None] * (count - len(state) - len(outer)), *outer]
    else:
        return []
    return [*[None] * (count - len(outer)), *outer]
