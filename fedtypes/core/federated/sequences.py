"""The intrinsics on sequences, which run where the sequence is placed, and `federated_collect`."""

from collections.abc import Callable
from typing import Any, overload

from fedtypes.core.data import streams
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.federated import totals
from fedtypes.core.federated.intrinsics import declared_result, require_binary, run_at, zipped
from fedtypes.core.federated.primitives import COHORT, at_client, check_cohort, member_at
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Op, VarType
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.language.placed import AtClients, AtServer
from fedtypes.core.language.static import ClientsValue, NotPlaced, Record, Unplaced
from fedtypes.core.language.values import type_of
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, SequenceType, Type
from fedtypes.core.types.classes import contains
from fedtypes.core.types.leaves import flat_sequence


def _element_type(name: str, value: Any) -> Type:
    found = type_of(value)
    member = found.member if isinstance(found, FederatedType) else found
    if not isinstance(member, SequenceType):
        raise FedtypesTypeError(f"`{name}` needs a sequence, found {found}")
    return member.element


def _on_sequence(function: Callable[[Dataset], Any], value: Any, result: Type | None = None) -> Any:
    if isinstance(value, Dataset):
        return function(value)
    return run_at(value.type_signature.placement, function, value, result=result)


@overload
def sequence_map(fn: Callable[..., Any], arg: NotPlaced) -> Any: ...
@overload
def sequence_map(fn: Callable[..., Any], arg: AtClients) -> AtClients: ...
@overload
def sequence_map(fn: Callable[..., Any], arg: AtServer) -> AtServer: ...
def sequence_map(fn: Callable[..., Any], arg: Any) -> Any:
    """`(T -> U), T* -> U*`: applies `fn` to each element of a sequence, placed or not."""
    result = declared_result(fn, "sequence_map")
    _element_type("sequence_map", arg)
    return _on_sequence(
        lambda dataset: dataset.map(fn), arg, None if result is None else SequenceType(result)
    )


@overload
def sequence_sum(value: NotPlaced) -> Any: ...
@overload
def sequence_sum(value: AtClients) -> AtClients: ...
@overload
def sequence_sum(value: AtServer) -> AtServer: ...
def sequence_sum(value: Any) -> Any:
    """`T* -> T`: the sum of a sequence, placed or not, which is 0 if it is empty. Integer overflow raises."""
    element = _element_type("sequence_sum", value)
    totals.require_numbers("sequence_sum", element, "iuf")
    return _on_sequence(
        lambda dataset: totals.narrow(dataset.reduce(totals.zero_totals(element), totals.add), element), value
    )


@overload
def sequence_reduce(value: NotPlaced, zero: Record, op: Callable[..., Any]) -> Record: ...
@overload
def sequence_reduce(value: NotPlaced, zero: Unplaced, op: Callable[..., Any]) -> Any: ...
@overload
def sequence_reduce(value: AtClients, zero: AtClients | NotPlaced, op: Callable[..., Any]) -> AtClients: ...
@overload
def sequence_reduce(value: AtServer, zero: AtServer | NotPlaced, op: Callable[..., Any]) -> AtServer: ...
def sequence_reduce(value: Any, zero: Any, op: Callable[..., Any]) -> Any:
    """`T*, U, (<U,T> -> U) -> U`: folds a sequence. `zero` is unplaced, or where the sequence is."""
    name = "sequence_reduce"
    _element_type(name, value)
    require_binary(op, name, "op", "the state and an element")
    result = declared_result(op, name)
    if isinstance(value, Dataset) or not contains(type_of(zero), FederatedType):
        return _on_sequence(lambda dataset: dataset.reduce(zero, op), value, result)
    placement = value.type_signature.placement
    first = zipped(zero, name, placement)
    return run_at(placement, lambda dataset, state: dataset.reduce(state, op), value, first, result=result)


def _collect_type(*values: VarType, clients: Dim) -> FederatedType:
    check_cohort(clients)
    return FederatedType(flat_sequence(member_at(CLIENTS, value) for value in values), SERVER)


def _collect(*values: Any, clients: int) -> streams.Finite:
    return streams.from_elements([at_client(position, values) for position in range(clients)])


COLLECT = Op("federated_collect", _collect_type, _collect)


def federated_collect(value: ClientsValue) -> AtServer:
    """`{T}@CLIENTS -> T*@SERVER`: every client's value, in the cohort's order. The server sees each."""
    whole = zipped(value, "federated_collect", CLIENTS)
    member = whole.type_signature.member
    if contains(member, SequenceType):
        hint = "reduce each client's sequence first: a sequence cannot hold sequences"
        raise FedtypesTypeError(f"`federated_collect` needs tensors, found {member}", hint=hint)
    return AtServer(
        FederatedType(SequenceType(member), SERVER), emit(COLLECT, whole._variables, clients=COHORT)
    )
