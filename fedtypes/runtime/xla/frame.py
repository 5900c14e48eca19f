"""Replays a graph on JAX's tracers, with one rule for each op.

A program cannot raise. It computes a flag that tells whether any check has failed, and the host then runs
the same work again to find the error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import jax.numpy as jnp

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Poly, Symbol
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, bind_sizes
from fedtypes.runtime.xla.sizes import Extent, Size, bounds_of, evaluate_size, fit

# From the frame, the node, and the node's inputs and params, to its result or the list of them.
Rule = Callable[..., Any]


class Elements(Protocol):
    """What a sequence is inside a program."""

    @property
    def length(self) -> Any: ...

    @property
    def longest(self) -> int: ...

    def element(self, index: Any) -> list[tuple[Any, Extent]]: ...


@attrs.frozen
class Translation:
    """What all graphs of one program share.

    Attributes:
        constant: The traced value for a constant's array.
        precision: That of float32 products and convolutions.
    """

    rules: Mapping[str, Rule]
    constant: Callable[[Any], Any]
    precision: str


class _AlwaysFails(Exception):
    """A node's sizes are known not to fit. That is no error yet, since the node may never run."""


class Frame:
    """One call of a graph.

    Attributes:
        is_live: False where the results will be thrown away, as in a lane whose client has finished. There
            the values may be anything, so a loop must not wait for them to end it.
        failed: Whether a check has failed so far.
    """

    def __init__(self, translation: Translation, sizes: Mapping[Symbol, Size], is_live: Any = True) -> None:
        self.translation, self.is_live, self._sizes = translation, is_live, dict(sizes)
        self.failed: Any = False
        self._evaluated: dict[Dim, Size] = {}
        self._values: dict[Var, Any] = {}
        self._makers: dict[Var, Node] = {}

    def size(self, dim: Dim) -> Size:
        if dim not in self._evaluated:
            self._evaluated[dim] = evaluate_size(dim, self._sizes)
        return self._evaluated[dim]

    def bind(self, var: Var, extent: Extent) -> None:
        """Gives the sizes that `var` introduces their values."""
        bind_sizes(var.type, extent, self._sizes)  # type: ignore[arg-type]

    def extent(self, var: Var) -> Extent:
        return tuple(map(self.size, var.type.shape)) if isinstance(var.type, Shaped) else ()

    def value(self, var: Var) -> Any:
        return self._values[var]

    def maker(self, var: Var, name: str) -> Node | None:
        """The node of this graph that made `var`, if its op has that name."""
        node = self._makers.get(var)
        return node if node is not None and node.op.name == name else None

    def require(self, holds: Any) -> None:
        if holds is False:
            raise _AlwaysFails
        if holds is not True:
            self.fail_if(~holds)

    def fail_if(self, failed: Any) -> None:
        if failed is not False:
            self.failed = failed if self.failed is False else self.failed | failed

    def call(
        self, graph: Graph, args: Sequence[Any], extents: Sequence[Extent], is_live: Any = True
    ) -> tuple[list[Any], Any]:
        """The outputs of a graph inside this one, and whether it has failed."""
        inner = Frame(self.translation, self._sizes, self.is_live & is_live & jnp.logical_not(self.failed))
        return inner.run(graph, args, extents), jnp.asarray(inner.failed)

    def run(self, graph: Graph, args: Sequence[Any], extents: Sequence[Extent]) -> list[Any]:
        for symbol in graph.binds:
            self._sizes.pop(symbol, None)
        for param, extent in zip(graph.params, extents, strict=True):
            self.bind(param, extent)
        self._store(graph.params, args)
        for node in graph.nodes:
            self._store(node.outputs, self._results(node))
            self._makers.update(dict.fromkeys(node.outputs, node))
        return [self._values[var] for var in graph.outputs]

    def _store(self, variables: Sequence[Var], values: Sequence[Any]) -> None:
        for var, value in zip(variables, values, strict=True):
            if isinstance(var.type, Shaped):
                assert value.dtype == var.type.dtype, f"a rule gave {value.dtype} for a {var.type}"
                value = fit(value, bounds_of(self.extent(var)))
            self._values[var] = value

    def _results(self, node: Node) -> Sequence[Any]:
        try:
            for dim in (dim for var in node.outputs for dim in var.type.shape if isinstance(dim, Poly)):
                if not node.op.elementwise and not dims.never_negative(dim):
                    self.require(self.size(dim).value >= 0)
            rule = self.translation.rules[node.op.name]
            results = rule(self, node, *map(self.value, node.inputs), **node.params)
        except _AlwaysFails:
            self.fail_if(jnp.asarray(True))
            return [jnp.zeros(bounds_of(self.extent(var)), var.type.dtype) for var in node.outputs]
        return results if node.op.multiple else [results]
