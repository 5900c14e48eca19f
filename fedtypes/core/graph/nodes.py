"""The graph: immutable, typed, and flat, since structs are taken apart while tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Poly, Shape, Symbol
from fedtypes.core.spans import Span
from fedtypes.core.types import FederatedType, SequenceType, TensorType, Type
from fedtypes.core.types.leaves import flat_sequence, leaf_types


@attrs.frozen
class Shaped:
    """The type of an unplaced tensor in the graph, where unknown sizes have names."""

    dtype: np.dtype[Any]
    shape: Shape
    ranked: bool = True  # If not, `shape` is empty and says nothing.

    def __str__(self) -> str:
        return str(public_type(self))


# A sequence is a `flat_sequence`. A placed value is one placed `TensorType` or `flat_sequence`.
VarType = Shaped | SequenceType | FederatedType


def public_type(type_: VarType) -> Any:
    """The type that users see, in which unknown sizes lose their names."""
    if not isinstance(type_, Shaped):
        return type_
    shape = [size if isinstance(size, int) else None for size in type_.shape]
    return TensorType(type_.dtype, shape if type_.ranked else None)


def var_type(leaf: Type) -> Any:
    """The graph's type for a leaf of a public type. Each unknown size becomes a new symbol."""
    match leaf:
        case TensorType(dtype, shape):
            sizes = tuple(dims.fresh() if size is None else size for size in shape or ())
            return Shaped(dtype, sizes, shape is not None)
        case SequenceType(element):
            return flat_sequence(leaf_types(element))
        case FederatedType(SequenceType() as member, placement, all_equal):
            return FederatedType(var_type(member), placement, all_equal)
    return leaf


@attrs.frozen(eq=False)
class Var:
    """One tensor or sequence, placed or not."""

    type: Any  # A VarType; which one follows from the op that reads it.
    scope: object = attrs.field(default=None, repr=False)
    widened_at: Span | None = attrs.field(default=None, repr=False)  # Where its dtype became so wide.


OPS: dict[str, Op] = {}


@attrs.frozen(eq=False, repr=False)
class Op:
    """A primitive, with all that the language knows of it. Each rule takes a node's params by keyword.

    Attributes:
        infer: From the inputs' types to the result's type, or to a list of them if `multiple`.
        reference: Its meaning in NumPy. Sizes in params arrive as ints, and graphs as functions.
        gradient: From the result's cotangent, the result and the inputs, all traced, to the inputs'
            cotangents, with None for zero. The first two are lists if `multiple`.
        linearize: Replaces `gradient` if the forward pass must save more than its results. From the inputs,
            a flag for each that needs a cotangent and one for each result that will get one, to the results
            and a function of their cotangents.
        effect: It can raise, print or introduce a symbol, so it stays even if nothing reads its results.
        expand: Its meaning in simpler ops, from the traced inputs to the traced results. A back end that has
            no kernel for the op runs this, and an op without a gradient rule is differentiated through it.
        batch: Its rule for `vmap`. From a flag for each input that is mapped, and the traced inputs, to the
            traced results. What is mapped has a new first axis. Without a rule, or if the rule gives None,
            the op's expansion is mapped, or else the op runs in a loop over the rows.
    """

    name: str
    infer: Callable[..., Any]
    reference: Callable[..., Any]
    gradient: Callable[..., Any] | None = None
    linearize: Callable[..., Any] | None = None
    multiple: bool = False
    effect: bool = False
    elementwise: bool = False
    expand: Callable[..., Any] | None = None
    batch: Callable[..., Any] | None = None

    def __attrs_post_init__(self) -> None:
        assert self.name not in OPS, f"two ops are named {self.name}"
        OPS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], Op], tuple[str]]:
        return op_named, (self.name,)


def op_named(name: str) -> Op:
    return OPS[name]


@attrs.frozen(eq=False)
class Node:
    """One application of an op. Params are static: numbers, sizes, dtypes, graphs, and tuples of them."""

    op: Op
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    params: Mapping[str, Any]
    span: Span | None

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.params.values() if isinstance(value, Graph)]

    @property
    def has_effect(self) -> bool:
        return self.op.effect or any(graph.has_effect for graph in self.subgraphs)


@attrs.frozen(eq=False, slots=False)
class Graph:
    """A function. It reads no variable but its params, though its sizes may use outer symbols.

    Attributes:
        binds: The symbols that get their values from the shapes of the arguments.
    """

    params: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Var, ...]
    binds: frozenset[Symbol] = frozenset()

    @functools.cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @functools.cached_property
    def placed_var(self) -> Var | None:
        """One of its variables that is placed. A graph without any is local."""
        variables = (*self.params, *(var for node in self.nodes for var in node.outputs))
        return next((var for var in variables if isinstance(var.type, FederatedType)), None)

    @functools.cached_property
    def free_symbols(self) -> frozenset[Symbol]:
        """The symbols that it takes from the graphs around it."""
        used, own = _symbols_of_vars(self.params), set(self.binds)
        for node in self.nodes:
            for value in node.params.values():
                used |= symbols_of_param(value)
            own |= _symbols_of_vars(node.outputs) - used
        return frozenset(used - own)

    @functools.cached_property
    def dead_after(self) -> tuple[tuple[Var, ...], ...]:
        """For each node, the variables that it is the last to use."""
        seen, found = set(self.outputs), []
        for node in reversed(self.nodes):
            found.append(tuple({*node.inputs, *node.outputs} - seen))
            seen.update(found[-1])
        return tuple(reversed(found))

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of the graphs inside it."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


_MAY_HAVE_SYMBOLS = (tuple, Graph, Poly)


def symbols_of_param(value: Any) -> set[Symbol]:
    if isinstance(value, tuple):
        return set().union(*[symbols_of_param(x) for x in value if isinstance(x, _MAY_HAVE_SYMBOLS)])
    if isinstance(value, Graph):
        return set(value.free_symbols)
    return dims.symbols(value) if isinstance(value, Poly) else set()


def _symbols_of_vars(variables: Iterable[Var]) -> set[Symbol]:
    shapes = [var.type.shape for var in variables if isinstance(var.type, Shaped)]
    return set().union(*[dims.symbols(size) for shape in shapes for size in shape if isinstance(size, Poly)])


def bind_sizes(type_: VarType, shape: Iterable[Dim], sizes: dict[Symbol, Any]) -> None:
    """Gives each symbol that stands alone in `type_`, and has no value yet, its size in `shape`."""
    if isinstance(type_, Shaped):
        for declared, size in zip(type_.shape, shape):
            if isinstance(declared, Poly) and (symbol := dims.as_symbol(declared)):
                sizes.setdefault(symbol, size)
