"""Serializes a computation as JSON and the bytes of its arrays."""

import os
from typing import Any

from fedtypes.core.analysis.messages import graph_of
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.saving.params import FUNCTIONS, Context, codec_for
from fedtypes.core.saving.types import write_type
from fedtypes.core.saving.values import Arrays, Sizes, write_dtype
from fedtypes.core.spans import Span
from fedtypes.core.tensor.primitives.effects import OPAQUE


def write_computation(computation: Computation) -> tuple[dict[str, Any], bytes]:
    graph = graph_of(computation)
    _refuse_opaque(computation.__name__, graph)
    writer, sizes = _Writer(), Sizes()
    sizes.add(graph.params)
    description = {
        "name": computation.__name__,
        "doc": vars(computation).get("__doc__"),
        "type": write_type(computation.type_signature),
        "keywords": list(computation._keywords),
        "span": writer.span(computation._span),
        "graph": writer.body(graph, sizes),
        "files": list(writer.files),
    }
    return description, writer.arrays.content()


def _refuse_opaque(name: str, graph: Graph) -> None:
    if opaque := [node for node in graph.walk() if node.op is OPAQUE]:
        names = ", ".join(dict.fromkeys(f"`{node.params['code'].name}`" for node in opaque))
        raise FedtypesValueError(
            f"`{name}` cannot be saved, since it runs opaque code: {names}",
            Code.FORMAT,
            hint="a file holds no code, so write that part as a `numpy_computation`",
            span=opaque[0].span,
        )


class _Writer:
    def __init__(self) -> None:
        self.arrays = Arrays()
        self.files: dict[str, int] = {}

    def span(self, span: Span | None) -> list[int] | None:
        """A file's number and a line. Folders are left out, since they may be private."""
        if span is None or not span.file:
            return None
        return [self.files.setdefault(os.path.basename(span.file).strip("<>"), len(self.files)), span.line]

    def function(self, graph: Graph, outer: Sizes) -> dict[str, Any]:
        params = [_param(param, graph, outer) for param in graph.params]
        sizes = Sizes(outer)
        sizes.add(graph.params)
        return {"params": params, **self.body(graph, sizes)}

    def body(self, graph: Graph, sizes: Sizes) -> dict[str, Any]:
        """Values go by their position: the parameters first, and then each node's results."""
        defined = [*graph.params, *(var for node in graph.nodes for var in node.outputs)]
        positions = {var: position for position, var in enumerate(defined)}
        nodes = []
        for node in graph.nodes:
            inputs = [positions[var] for var in node.inputs]
            nodes.append([node.op.name, inputs, self.params(node, sizes), self.span(node.span)])
            sizes.add(node.outputs)
        return {"nodes": nodes, "outputs": [positions[var] for var in graph.outputs]}

    def params(self, node: Node, sizes: Sizes) -> dict[str, Any]:
        context = Context(self.arrays, sizes)
        return {
            name: self.function(value, sizes)
            if name in FUNCTIONS
            else codec_for(node.op, name).write(context, value)
            for name, value in node.params.items()
        }


def _param(param: Var, graph: Graph, outer: Sizes) -> Any:
    """The text of its type, unless that would lose the name of a size. Then null is a size that it binds."""
    if not isinstance(param.type, Shaped) or not any(map(dims.symbols, param.type.shape)):
        return str(param.type)

    def size(dim: Dim) -> Any:
        return None if dims.as_symbol(dim) in graph.binds else outer.write(dim)

    return [write_dtype(param.type.dtype), list(map(size, param.type.shape))]
