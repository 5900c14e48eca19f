"""Records nodes while a Python function runs."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.nodes import Graph, Node, Op, Shaped, Var, VarType, symbols_of_param, var_type
from fedtypes.core.spans import Span, user_span
from fedtypes.core.types import FederatedType, TensorType, Type


class Scope:
    """A graph under construction. Its nodes may read the variables of the scopes around it."""

    def __init__(self) -> None:
        self.params: list[Var] = []
        self.nodes: list[Node] = []
        self.binds: set[Symbol] = set()
        self.token = object()  # What its variables hold, so that they keep no nodes alive.
        self.is_federated = False  # If not, it is a function that runs at one place.

    def param(self, type_: VarType) -> Var:
        """A parameter whose sizes are those of the scopes around."""
        self.params.append(Var(type_, self.token))
        return self.params[-1]

    def declare(self, leaf: Type) -> Var:
        """A parameter of a public type, whose unknown sizes come from its argument."""
        var = self.param(var_type(leaf))
        if isinstance(var.type, Shaped):
            self.binds |= symbols_of_param(var.type.shape)
        return var

    def finish(self, outputs: Iterable[Var]) -> Closure:
        """The graph of the nodes that `outputs` and the effects need."""
        outputs = tuple(outputs)
        check_visible(outputs)
        nodes = needed_nodes(self.nodes, outputs)
        read = [var for node in nodes for var in node.inputs] + list(outputs)
        captured = tuple(dict.fromkeys(var for var in read if var.scope is not self.token))
        return Closure(Graph((*self.params, *captured), nodes, outputs, frozenset(self.binds)), captured)


@attrs.frozen
class Closure:
    """A graph, and the outer variables to pass as its last arguments."""

    graph: Graph
    captured: tuple[Var, ...]


def share_captures(*closures: Closure) -> tuple[list[Graph], tuple[Var, ...]]:
    """Makes the graphs of one node take the same outer variables."""
    captured = tuple(dict.fromkeys(var for closure in closures for var in closure.captured))

    def widen(closure: Closure) -> Graph:
        own = closure.graph.params[: len(closure.graph.params) - len(closure.captured)]
        return attrs.evolve(closure.graph, params=(*own, *captured))

    return [widen(closure) for closure in closures], captured


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Var]) -> tuple[Node, ...]:
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or node.has_effect:
            live.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


class _State(threading.local):
    def __init__(self) -> None:
        self.scopes: dict[object, Scope] = {}
        self.span: Span | None = None


_state = _State()
_type_of = operator.attrgetter("type")


def is_tracing() -> bool:
    return bool(_state.scopes)


def innermost_scope() -> Scope:
    return next(reversed(_state.scopes.values()))


def open_nodes() -> list[Node]:
    """The nodes so far of the scopes that are being traced, in the order in which they were added."""
    return [node for scope in _state.scopes.values() for node in scope.nodes]


@contextlib.contextmanager
def new_scope() -> Iterator[Scope]:
    scope = Scope()
    _state.scopes[scope.token] = scope
    try:
        yield scope
    finally:
        del _state.scopes[scope.token]


class attributed_to:
    """Gives new nodes the line of the node that they derive from. A class is quicker than a generator."""

    def __init__(self, span: Span | None) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._outer, _state.span = _state.span, self._span

    def __exit__(self, *error: object) -> None:
        _state.span = self._outer


def build_graph(types: Iterable[VarType], function: Callable[..., Iterable[Var]]) -> Closure:
    """Traces a function from variables to variables."""
    with new_scope() as scope:
        return scope.finish(function(*[scope.param(type_) for type_ in types]))


def check_visible(variables: Iterable[Var]) -> None:
    for var in variables:
        if var.scope not in _state.scopes:
            raise FedtypesTypeError(
                "this traced value has leaked out of the function that it belongs to",
                Code.LEAKED_TRACER,
                hint="return the value from that function instead of storing it in an outer variable",
            )


def check_local(graph: Graph) -> None:
    """Refuses placed values in a function that runs at one place."""
    if (var := graph.placed_var) is not None:
        raise FedtypesTypeError(
            f"a local function cannot use a placed value, here a {var.type}",
            Code.PLACEMENT,
            hint="pass the value as an argument of `federated_map`; "
            "intrinsics belong in a `federated_computation`",
            span=next((node.span for node in graph.nodes if var in node.outputs), None),
        )


def emit(op: Op, inputs: Sequence[Var], /, **params: Any) -> tuple[Var, ...]:
    """Type-checks one node, and adds it to the innermost scope."""
    check_visible(inputs)
    sources = list(inputs)
    for value in params.values():
        if isinstance(value, Graph):
            check_local(value)
            sources += value.outputs
    inferred = op.infer(*[var.type for var in inputs], **params)
    return _add_node(op, inputs, params, inferred if op.multiple else [inferred], sources)


def copy_node(node: Node, inputs: Sequence[Var], params: dict[str, Any]) -> tuple[Var, ...]:
    """Emits the node's op again. Its types are inferred anew only if they may have changed."""
    if node.op.effect or not _is_like(node, inputs, params):  # An effect may introduce a new symbol.
        return emit(node.op, inputs, **params)
    check_visible(inputs)
    return _add_node(node.op, inputs, params, [var.type for var in node.outputs], inputs)


def _is_like(node: Node, inputs: Sequence[Var], params: dict[str, Any]) -> bool:
    """Whether the node has inputs of these types, and these very params, of which none is a graph."""
    if params.keys() != node.params.keys():
        return False
    for name, value in params.items():
        if value is not node.params[name] or isinstance(value, Graph):
            return False
    return list(map(_type_of, inputs)) == list(map(_type_of, node.inputs))


def _add_node(
    op: Op, inputs: Sequence[Var], params: dict[str, Any], types: Iterable[VarType], sources: Sequence[Var]
) -> tuple[Var, ...]:
    scope, span = innermost_scope(), _state.span or user_span()
    cast_at = span if op.name == "cast" else None
    outputs = tuple([Var(type_, scope.token, _widened_at(type_, sources, cast_at)) for type_ in types])
    scope.nodes.append(Node(op, tuple(inputs), outputs, params, span))
    return outputs


NOTE = Op("note", lambda *, text: [], lambda *, text: [], multiple=True, effect=True)


def note(text: str) -> None:
    """Leaves a remark in the graph being traced, for `ft.explain`. It costs nothing at run time."""
    if is_tracing():
        emit(NOTE, [], text=text)


def _dtype(type_: VarType) -> Any:
    if isinstance(type_, Shaped):
        return type_.dtype
    member = type_.member if isinstance(type_, FederatedType) else type_
    return member.dtype if isinstance(member, TensorType) else None


def _widened_at(type_: VarType, sources: Sequence[Var], cast_at: Span | None) -> Span | None:
    """The line to blame if this value turns out to be 64 bits wide where 32 were expected."""
    dtype = _dtype(type_)
    if dtype is None or dtype.itemsize != 8:
        return None
    return cast_at or next((v.widened_at for v in sources if v.widened_at and _dtype(v.type) is dtype), None)
