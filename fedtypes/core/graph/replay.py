"""Copies a graph into the one being traced. Calls are inlined so, and every rewrite is such a copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import attributed_to, copy_node, new_scope
from fedtypes.core.graph.dims import Dim, Poly, Symbol
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, bind_sizes

_NUMBERS = int | float
Sizes = dict[Symbol, Dim]
Rule = Callable[[Node, list[Var], dict[str, Any]], Sequence[Var]]


def inline(
    graph: Graph, args: Sequence[Var], rule: Rule = copy_node, sizes: Mapping[Symbol, Dim] | None = None
) -> list[Var]:
    """Emits the nodes of `graph` on `args`, whose shapes may be more specific than its params'.

    `rule` emits each node, given its new inputs and params.
    """
    known = {symbol: size for symbol, size in (sizes or {}).items() if symbol not in graph.binds}
    own: Sizes = {}
    for param, arg in zip(graph.params, args, strict=True):
        if isinstance(arg.type, Shaped):
            bind_sizes(param.type, arg.type.shape, own)
    known |= {symbol: size for symbol, size in own.items() if symbol in graph.binds}
    new, changed = dict(zip(graph.params, args)), _changes(known)
    for node in graph.nodes:
        with attributed_to(node.span):
            params = {name: _substitute(value, changed) for name, value in node.params.items()}
            outputs = rule(node, [new[var] for var in node.inputs], params)
        for old, var in zip(node.outputs, outputs, strict=True):
            new[old] = var
            if node.op.effect and isinstance(var.type, Shaped):
                bind_sizes(old.type, var.type.shape, known)
                changed = _changes(known)
    return [new[var] for var in graph.outputs]


def rebuild(graph: Graph, rule: Rule = copy_node, sizes: Mapping[Symbol, Dim] | None = None) -> Graph:
    """A copy of `graph` with `rule` applied to its nodes, and `sizes` put in for its free symbols."""
    known = {**(sizes or {}), **{symbol: dims.fresh() for symbol in graph.binds}}
    with new_scope() as scope:
        scope.binds = set().union(*(dims.symbols(known[symbol]) for symbol in graph.binds))
        args = [scope.param(_substitute(param.type, known)) for param in graph.params]
        return scope.finish(inline(graph, args, rule, known)).graph


def _changes(sizes: Sizes) -> Sizes:
    return {symbol: size for symbol, size in sizes.items() if size != dims.of(symbol)}


def _substitute(value: Any, sizes: Sizes) -> Any:
    if not sizes:
        return value
    match value:
        case Poly():
            return dims.substitute(value, sizes)
        case tuple():
            return tuple([x if isinstance(x, _NUMBERS) else _substitute(x, sizes) for x in value])
        case Shaped():
            return attrs.evolve(value, shape=_substitute(value.shape, sizes))
        case Graph() if not value.free_symbols.isdisjoint(sizes):
            return rebuild(value, sizes=sizes)
    return value
