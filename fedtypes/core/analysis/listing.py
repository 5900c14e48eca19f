"""A computation's graph as text, one node a line."""

import itertools
import os
import textwrap
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from fedtypes.core.analysis.messages import graph_of, messages, parameter_paths
from fedtypes.core.data.streams import Stream
from fedtypes.core.federated.primitives import AGGREGATE
from fedtypes.core.graph.builder import needed_nodes
from fedtypes.core.graph.dims import Poly
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.spans import Span
from fedtypes.core.tensor.primitives.effects import Opaque
from fedtypes.core.types import TensorType

_SHORT_FUNCTION = 8  # A function of more nodes is folded into one line, unless all are asked for.
_SHORT_CONSTANT = 4
_WIDTH = 110
# These tell a reader nothing that the types and the intrinsic's name do not.
_IMPLIED_PARAMS = ("clients", "placement", "values")


def to_listing(computation: Computation, *, full: bool = False) -> str:
    """The graph, with the source line of each node.

    Unless `full`, it folds long local functions, and leaves out how the built-in aggregations work.
    """
    graph = graph_of(computation)
    printer = _Printer(full)
    printer.names.update(zip(graph.params, parameter_paths(computation)))
    return "\n".join(printer.graph(graph if full else _without_built_ins(graph), ""))


def _without_built_ins(graph: Graph) -> Graph:
    """A graph to print only, whose built-in aggregations have no zero and no functions."""

    def plain(node: Node) -> Node:
        if node.op is not AGGREGATE or node.params["kind"] == AGGREGATE.name:
            return node
        return attrs.evolve(node, inputs=messages(node)[0].values, params={"kind": node.params["kind"]})

    nodes = [plain(node) for node in graph.nodes]
    sent = [var for node in nodes if node.op is AGGREGATE for var in node.outputs]
    return attrs.evolve(graph, nodes=needed_nodes(nodes, [*graph.outputs, *sent]))


def count_operations(*graphs: Graph) -> str:
    """How large some functions are, in words."""
    count = sum(1 for graph in graphs for _ in graph.walk())
    return f"{count:,} operation{'s' * (count != 1)}"


def short_span(span: Span | None) -> str:
    """A source line without its folder."""
    return "" if span is None else f"{os.path.basename(span.file)}:{span.line}"


def format_graph(graph: Graph) -> str:
    """Any graph in full, with its variables numbered."""
    return "\n".join(_Printer(True).graph(graph, ""))


class _Printer:
    def __init__(self, full: bool) -> None:
        self.full = full
        self.names: dict[Var, str] = {}
        self.serials = itertools.count()
        self.span: Span | None = None  # The line last shown, which is not repeated.

    def declare(self, var: Var) -> str:
        if var not in self.names:
            self.names[var] = f"v{next(self.serials)}"
        return f"{self.names[var]}: {var.type}"

    def read(self, variables: tuple[Var, ...]) -> list[str]:
        return [self.names[var] for var in variables]

    def graph(self, graph: Graph, indent: str) -> Iterator[str]:
        yield from (f"{indent}take {self.declare(param)}" for param in graph.params)
        for node in graph.nodes:
            yield from self.node(node, indent)
        yield from _wrapped(f"return {', '.join(self.read(graph.outputs))}", indent)

    def node(self, node: Node, indent: str) -> Iterator[str]:
        if node.span is not None and node.span != self.span:
            self.span = node.span
            yield f"{indent}# {short_span(node.span)}  {node.span.source.strip()}".rstrip()
        params = {name: value for name, value in node.params.items() if name not in _IMPLIED_PARAMS}
        name = params.pop("kind") if node.op is AGGREGATE else node.op.name
        shown = [f"{key}={_param(value)}" for key, value in params.items() if not isinstance(value, Graph)]
        call = f"{name}({', '.join([*self.read(node.inputs), *shown])})"
        results = ", ".join(map(self.declare, node.outputs))
        yield from _wrapped(f"{results} = {call}" if results else call, indent)
        for key, graph in params.items():
            if isinstance(graph, Graph):
                yield from self.function(key, graph, indent + "  ")

    def function(self, name: str, graph: Graph, indent: str) -> Iterator[str]:
        if self.full or len(list(graph.walk())) <= _SHORT_FUNCTION:
            yield f"{indent}{name}:"
            yield from self.graph(graph, indent + "  ")
        else:
            yield f"{indent}{name}: {count_operations(graph)}"


def _wrapped(line: str, indent: str) -> list[str]:
    # Breaks fall between values, and not between a name and its type.
    joined = line.replace(": ", ":\N{NO-BREAK SPACE}")
    lines = textwrap.wrap(
        joined, _WIDTH, initial_indent=indent, subsequent_indent=indent + 6 * " ", break_long_words=False
    )
    return [each.replace("\N{NO-BREAK SPACE}", " ") for each in lines]


def _param(value: Any) -> str:
    match value:
        case np.ndarray() if value.size <= _SHORT_CONSTANT:
            return np.array2string(value.ravel() if value.ndim else value, separator=", ")
        case np.ndarray():
            return f"<{TensorType(value.dtype, value.shape)}>"
        case tuple():
            return f"[{','.join(map(_param, value))}]"
        case Poly():
            return "?"
        case Opaque():
            return f"<{value.kind} function {value.name}>"
        case str():
            return repr(value)
        case Stream():
            return "<elements>"
    return str(value)
