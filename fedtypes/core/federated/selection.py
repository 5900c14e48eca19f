"""The intrinsics by which each client asks the server for some slices of a value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.data import streams
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.federated.intrinsics import as_declared, declared_result, require_binary, zipped
from fedtypes.core.federated.primitives import (
    COHORT,
    as_client,
    at_client,
    check_cohort,
    check_takes,
    member_at,
    seen_at,
)
from fedtypes.core.graph.builder import emit, new_scope
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import PerClient, Subgraph
from fedtypes.core.graph.nodes import Graph, Op, VarType, public_type
from fedtypes.core.language.placed import AtClients, AtServer
from fedtypes.core.language.static import ServerValue
from fedtypes.core.language.values import declare, flatten_result
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, SequenceType, TensorType, Type
from fedtypes.core.types.leaves import flat_sequence
from fedtypes.core.types.relations import check_assignable

_KEY = TensorType(np.int32)


def _check_keys(keys: Type, max_key: Type) -> None:
    if not TensorType(np.int32, [None]).is_assignable_from(keys) or keys == TensorType(np.int32, [None]):
        raise FedtypesTypeError(f"each client's keys must be int32[n] for a known n, found {keys}")
    check_assignable(_KEY, max_key, "`max_key` must be one int32")


def _select_type(
    keys: VarType, max_key: VarType, *inputs: VarType, body: Graph, secure: bool, clients: Dim
) -> FederatedType:
    check_cohort(clients)
    _check_keys(member_at(CLIENTS, keys), member_at(SERVER, max_key))
    check_takes(body.params, [_KEY, *seen_at(SERVER, inputs)])
    return FederatedType(flat_sequence(public_type(var.type) for var in body.outputs), CLIENTS)


def _select(keys: Any, max_key: Any, *inputs: Any, body: Subgraph, secure: bool, clients: int) -> PerClient:
    slices: dict[int, list[Any]] = {}  # Clients ask for the same keys, whose slices they then share.

    def slice_at(key: int) -> list[Any]:
        if not 0 <= key <= max_key:
            raise FedtypesValueError(f"the key {key} is outside [0, {max_key}]", Code.INDEX)
        if key not in slices:
            slices[key] = [np.array(leaf) for leaf in body(np.asarray(key, np.int32), *inputs)]
        return slices[key]

    selected = []
    for position in range(clients):
        (own,) = at_client(position, [keys])
        with as_client(position):
            selected.append(streams.from_elements([slice_at(key) for key in own.tolist()]))
    return PerClient(selected)


# The inputs are the keys, the largest key, and what the body reads besides a key, which it takes first.
SELECT = Op("federated_select", _select_type, _select)


def _selected(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any, *, secure: bool) -> AtClients:
    name = "federated_secure_select" if secure else "federated_select"
    keys, largest = zipped(client_keys, name, CLIENTS), zipped(max_key, name, SERVER)
    _check_keys(keys.type_signature.member, largest.type_signature.member)
    value = zipped(server_val, name, SERVER)
    require_binary(select_fn, name, "select_fn", "the server's value and a key")
    with new_scope() as scope:
        key = declare(scope, _KEY)
        found, outputs = flatten_result(
            select_fn(declare(scope, value.type_signature.member), key), select_fn
        )
        body = scope.finish(outputs)
    selected = FederatedType(SequenceType(as_declared(found, declared_result(select_fn, name))), CLIENTS)
    inputs = [*keys._variables, *largest._variables, *value._variables, *body.captured]
    return AtClients(selected, emit(SELECT, inputs, body=body.graph, secure=secure, clients=COHORT))


def federated_select(
    client_keys: AtClients, max_key: AtServer, server_val: ServerValue, select_fn: Callable[..., Any]
) -> AtClients:
    """`{int32[n]}@CLIENTS, int32@SERVER, T@SERVER, (<T,int32> -> U) -> {U*}@CLIENTS`: slices on request.

    Each client gets `select_fn(server_val, key)` for each of its keys, in order. The server sees the keys.
    A key outside `[0, max_key]` raises.
    """
    return _selected(client_keys, max_key, server_val, select_fn, secure=False)


def federated_secure_select(
    client_keys: AtClients, max_key: AtServer, server_val: ServerValue, select_fn: Callable[..., Any]
) -> AtClients:
    """As `federated_select`, for a protocol that hides the keys. It is simulated in the clear."""
    return _selected(client_keys, max_key, server_val, select_fn, secure=True)
