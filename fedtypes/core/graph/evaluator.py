"""Runs a graph plainly in NumPy. This is the specification that the compiled backend is held to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError, relocate
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Poly, Symbol
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, bind_sizes

Sizes = dict[Symbol, int]
Runner = Callable[[Graph, Sequence[Any], Mapping[Symbol, int]], list[Any]]

COHORT_SIZE = Symbol("clients")


@attrs.frozen(eq=False)
class PerClient:
    """One leaf's value at each client, in the cohort's order."""

    values: Sequence[Any]


def evaluate(
    graph: Graph,
    args: Sequence[Any],
    sizes: Mapping[Symbol, int] | None = None,
    step: Callable[[Node, Sequence[Any], Sizes], list[Any]] | None = None,
) -> list[Any]:
    """The outputs of `graph`, given its arguments and the values of its free symbols. `step` runs a node."""
    known = {symbol: size for symbol, size in (sizes or {}).items() if symbol not in graph.binds}
    values = dict(zip(graph.params, args, strict=True))
    bind_shapes(graph.params, args, known)
    for node, dead in zip(graph.nodes, graph.dead_after):
        results = (step or run_node)(node, [values[var] for var in node.inputs], known)
        values.update(zip(node.outputs, results, strict=True))
        if node.op.effect:
            bind_shapes(node.outputs, results, known)
        for var in dead:
            del values[var]
    return [values[var] for var in graph.outputs]


def bind_shapes(variables: Sequence[Var], values: Sequence[Any], sizes: Sizes) -> None:
    for var, value in zip(variables, values):
        if isinstance(var.type, Shaped):
            bind_sizes(var.type, value.shape, sizes)


def run_node(node: Node, inputs: Sequence[Any], sizes: Sizes, run: Runner = evaluate) -> list[Any]:
    """The results of one node. `run` runs the graphs inside it."""
    try:
        params = {name: resolve(value, sizes, run) for name, value in node.params.items()}
        with np.errstate(all="ignore"):
            result = node.op.reference(*inputs, **params)
    except FedtypesError as error:
        relocate(error, node.span)
        raise
    results = result if node.op.multiple else [result]
    return [np.asarray(x) if isinstance(v.type, Shaped) else x for v, x in zip(node.outputs, results)]


def resolve(value: Any, sizes: Sizes, run: Runner = evaluate) -> Any:
    """A param as a reference takes it: sizes as ints, and a graph as a function of its arguments."""
    match value:
        case Poly():
            return size_of(value, sizes)
        case tuple():
            return tuple(resolve(item, sizes, run) for item in value)
        case Graph():
            return Subgraph(value, functools.partial(_call, run, value, sizes), sizes)
    return value


class Subgraph:
    """A graph as a Python function, which is how an op's NumPy reference gets its subgraphs."""

    def __init__(self, graph: Graph, call: Callable[..., list[Any]], sizes: Sizes) -> None:
        self.graph, self._call, self._sizes = graph, call, sizes

    def __call__(self, *args: Any) -> list[Any]:
        return self._call(args)

    def with_call(self, function: Callable[..., list[Any]]) -> "Subgraph":
        """One that runs `function`, whose results must have the types of this graph's."""
        return Subgraph(self.graph, lambda args: function(*args), self._sizes)

    def shape_of(self, var: Var) -> tuple[int, ...]:
        """The shape of one of its variables, for results that must exist although it never ran."""
        return tuple(size_of(size, self._sizes) for size in var.type.shape)


def _call(run: Runner, graph: Graph, sizes: Sizes, args: Sequence[Any]) -> list[Any]:
    return run(graph, args, sizes)


def size_of(dim: dims.Dim, sizes: Mapping[Symbol, int]) -> int:
    size = dims.substitute(dim, sizes)
    if not isinstance(size, int):
        assert COHORT_SIZE in dims.symbols(size), f"{size} has no value"
        raise FedtypesValueError(
            "the number of clients is unknown, since no argument is placed at CLIENTS",
            Code.COHORT,
            hint="call it inside `with ft.LocalExecutor(num_clients=n):`",
        )
    return size
