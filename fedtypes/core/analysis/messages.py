"""What each node sends, and to whom. The other analyses know no more of the intrinsics than this."""

import enum
from typing import Any

import attrs

from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.federated.gossip import GOSSIP
from fedtypes.core.federated.primitives import AGGREGATE, BROADCAST, SECURE_SUMS
from fedtypes.core.federated.selection import SELECT
from fedtypes.core.federated.sequences import COLLECT
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.language.computation import Computation
from fedtypes.core.types import CLIENTS, FederatedType, StructType, Type
from fedtypes.core.types.leaves import leaf_paths


class Direction(enum.StrEnum):
    """Which way a message goes."""

    DOWN = "down"
    UP = "up"
    PEERS = "peers"


@attrs.frozen
class Message:
    """Values that one client sends or gets. A secure message goes through a protocol that hides it."""

    intrinsic: str
    direction: Direction
    values: tuple[Var, ...]
    is_secure: bool = False
    once: bool = False


def messages(node: Node) -> list[Message]:
    """What `node` sends, in order. Intrinsics stand in the outermost graph only, and never in a loop."""
    if node.op is BROADCAST:
        return [Message(node.op.name, Direction.DOWN, node.inputs, once=node.params.get("once", False))]
    if node.op is AGGREGATE:
        kind, start = node.params["kind"], len(node.outputs)
        values = node.inputs[start : start + node.params["values"]]
        return [Message(kind, Direction.UP, values, kind in SECURE_SUMS)]
    if node.op is COLLECT:
        return [Message(node.op.name, Direction.UP, node.inputs)]
    if node.op is SELECT:
        is_secure = node.params["secure"]
        name = "federated_secure_select" if is_secure else "federated_select"
        return [
            Message(name, Direction.UP, node.inputs[:1], is_secure),
            Message(name, Direction.DOWN, node.outputs, is_secure),
        ]
    return [Message(node.op.name, Direction.PEERS, node.inputs[2:])] if node.op is GOSSIP else []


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
    """The way to each leaf of the argument, as in `state.model[0]`."""
    parameter: Type | None = computation.type_signature.parameter
    if parameter is None:
        return []
    name = next(iter(computation._keywords), "argument")
    paths = leaf_paths(parameter, "" if isinstance(parameter, StructType) else name)
    return [name + path if path.startswith("[") else path for path in paths]
