"""Describes what each intrinsic sends, and to whom. The other analyses build on these messages."""

import enum
from typing import Any

import attrs

from fedtypes.core.analysis.folds import Fold, classify
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.federated.gossip import GOSSIP
from fedtypes.core.federated.primitives import AGGREGATE, BROADCAST, MAP, POSITIONS, SECURE_SUMS, VALUE
from fedtypes.core.federated.selection import SELECT
from fedtypes.core.federated.sequences import COLLECT
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.tensor.primitives.effects import OPAQUE
from fedtypes.core.types import CLIENTS, FederatedType, StructType, Type
from fedtypes.core.types.leaves import leaf_paths


class Direction(enum.StrEnum):
    """Which way a message goes."""

    DOWN = "down"
    UP = "up"
    PEERS = "peers"


class Route(enum.StrEnum):
    """How values travel, by what the receiver gets to see of one client."""

    BROADCAST = "broadcast"
    SECURE = "secure"
    PLAIN = "plain"
    UNVERIFIED = "unverified"
    COLLECTED = "collected"
    SELECTED = "selected"
    GOSSIPED = "gossiped"
    RETURNED = "returned"


@attrs.frozen
class Message:
    """Values that one client sends or gets."""

    intrinsic: str
    direction: Direction
    values: tuple[Var, ...]
    route: Route
    once: bool = False


# The opaque code here stands in for a function parameter, whose argument is analysed where it is passed.
_SILENT = (MAP, OPAQUE, POSITIONS, VALUE)
_TOTALS = ("federated_max", "federated_mean", "federated_min", "federated_sum")
_FOLDS = {Fold.TOTAL: Route.PLAIN, Fold.UNVERIFIED: Route.UNVERIFIED, Fold.COLLECTION: Route.COLLECTED}


def messages(node: Node) -> list[Message]:
    """What `node` sends, in order. Intrinsics stand in the outermost graph only, and never in a loop."""
    name = node.op.name
    if node.op is BROADCAST:
        return [Message(name, Direction.DOWN, node.inputs, Route.BROADCAST, node.params.get("once", False))]
    if node.op is AGGREGATE:
        start = len(node.outputs)
        values = node.inputs[start : start + node.params["values"]]
        return [Message(node.params["kind"], Direction.UP, values, _route_of_aggregation(node))]
    if node.op is COLLECT:
        return [Message(name, Direction.UP, node.inputs, Route.COLLECTED)]
    if node.op is SELECT:
        is_secure = node.params["secure"]
        name, route = ("federated_secure_select", Route.SECURE) if is_secure else (name, Route.SELECTED)
        return [
            Message(name, Direction.UP, node.inputs[:1], route),
            Message(name, Direction.DOWN, node.outputs, route),
        ]
    if node.op is GOSSIP:
        return [Message(name, Direction.PEERS, node.inputs[2:], Route.GOSSIPED)]
    is_placed = any(isinstance(var.type, FederatedType) for var in (*node.inputs, *node.outputs))
    if is_placed and node.op not in _SILENT:
        message = f"nothing says what `{name}` sends, so its traffic and flow cannot be analysed"
        raise FedtypesValueError(message, Code.UNCHECKED, span=node.span)
    return []


def _route_of_aggregation(node: Node) -> Route:
    kind = node.params["kind"]
    return Route.SECURE if kind in SECURE_SUMS else Route.PLAIN if kind in _TOTALS else _FOLDS[classify(node)]


def is_at_clients(var: Var) -> bool:
    return isinstance(var.type, FederatedType) and var.type.placement is CLIENTS


def graph_of(computation: Any) -> Graph:
    """The graph of what a user passed as a computation."""
    if not isinstance(computation, Computation):
        parts = [name for name in ("next", "exchange") if hasattr(computation, name)]
        hint = f"pass `process.{parts[0]}`" if parts else "give each parameter a type"
        raise FedtypesTypeError(
            f"expected a computation with types, found {computation!r}", Code.SIGNATURE, hint=hint
        )
    if computation._captured:
        message = (
            f"`{computation.__name__}` reads values of the computation around it, so it cannot stand alone"
        )
        raise FedtypesTypeError(message, Code.LEAKED_TRACER)
    return computation._graph


def parameter_paths(computation: Computation) -> list[str]:
    """The path of each leaf of the argument, as in `state.model[0]`."""
    parameter: Type | None = computation.type_signature.parameter
    if parameter is None:
        return []
    name = next(iter(computation._keywords), "argument")
    paths = leaf_paths(parameter, "" if isinstance(parameter, StructType) else name)
    return [name + path if path.startswith("[") else path for path in paths]
