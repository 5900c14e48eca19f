"""The intrinsics that aggregate the clients' values at the server: by a zero, accumulate, merge, report."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_map
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.federated import primitives, totals
from fedtypes.core.federated.intrinsics import (
    declared_result,
    federated_map,
    require_binary,
    require_member,
    run_at,
    zipped,
)
from fedtypes.core.graph.builder import Closure, emit, new_scope, share_captures
from fedtypes.core.language.placed import AtClients, AtServer, Placed
from fedtypes.core.language.static import ClientsValue, NotPlaced, T
from fedtypes.core.language.values import check_returned, declare, to_vars, type_of
from fedtypes.core.tensor.creation import full
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.reductions import identity_of
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, Type
from fedtypes.core.types.classes import contains
from fedtypes.core.types.leaves import map_type

Step = Callable[[Any, Any], Any]


def fold(
    kind: str, value: Placed, zero: Any, accumulate: Step, merge: Step, state_type: Type | None = None
) -> AtServer:
    """Emits an aggregation, and gives its final state at the server. `kind` names the intrinsic."""
    state_type = type_of(zero) if state_type is None else state_type
    first = to_vars(zero, state_type, "the zero does not have the type of the state")

    def traced(name: str, step: Step, other: Type) -> Closure:
        with new_scope() as scope:
            result = step(declare(scope, state_type), declare(scope, other))
            if first:
                check_returned(result, step)
            return scope.finish(to_vars(result, state_type, f"`{name}` must return the type of the state"))

    steps = traced("accumulate", accumulate, value.type_signature.member), traced("merge", merge, state_type)
    graphs, captured = share_captures(*steps)
    params = {"kind": kind, "values": len(value._variables), "accumulate": graphs[0], "merge": graphs[1]}
    results = emit(
        primitives.AGGREGATE, [*first, *value._variables, *captured], clients=primitives.COHORT, **params
    )
    return AtServer(FederatedType(state_type, SERVER), results)


def finish(state: Placed, report: Callable[[Any], Any]) -> AtServer:
    """Applies `report` to an aggregation's final state, at the server."""
    # In a list, since a result of None stands for an empty struct here, and not for a missing `return`.
    reported: AtServer = run_at(SERVER, lambda member: [report(member)], state)
    return reported[0]


def federated_aggregate(
    value: ClientsValue, zero: NotPlaced, accumulate: Step, merge: Step, report: Callable[..., Any]
) -> AtServer:
    """`{T}@CLIENTS, U, (<U,T> -> U), (<U,U> -> U), (U -> R) -> R@SERVER`: an aggregation of your own.

    Each group of neighbouring clients is accumulated in order from `zero`, the groups are merged in order,
    and `report` gets the outcome. So `zero` must be neutral and `merge` associative.
    """
    name = "federated_aggregate"
    whole = zipped(value, name, CLIENTS)
    require_binary(accumulate, name, "accumulate", "the state and a client's value")
    require_binary(merge, name, "merge", "two states")
    if contains(found := type_of(zero), FederatedType):
        raise FedtypesTypeError(f"the zero of `{name}` must be unplaced, found {found}", Code.PLACEMENT)
    state_type = declared_result(accumulate, name)
    if state_type is not None and not state_type.is_assignable_from(found):
        state_type = accumulate.type_signature.parameter[0]  # type: ignore[attr-defined]
    return federated_map(report, fold(name, whole, zero, accumulate, merge, state_type))


def federated_sum(value: ClientsValue[T]) -> AtServer[T]:
    """`{T}@CLIENTS -> T@SERVER`: the sum, which is 0 without clients. Integer overflow raises."""
    whole = zipped(value, "federated_sum", CLIENTS)
    member = whole.type_signature.member
    totals.require_numbers("federated_sum", member, "iuf")
    state = fold("federated_sum", whole, totals.zero_totals(member), totals.add, totals.add)
    return finish(state, lambda total: totals.narrow(total, member))


def federated_mean(value: ClientsValue[T], weight: AtClients | None = None) -> AtServer[T]:
    """`{T}@CLIENTS -> T@SERVER`: the mean of floats, which is NaN without clients or weight.

    A client of weight 0 adds nothing, even if its value is not finite.
    """
    name = "federated_mean"
    whole = zipped(value, name, CLIENTS)
    member = whole.type_signature.member
    totals.require_numbers(name, member, "f", totals.CAST_HINT)
    if weight is not None:
        weights = zipped(weight, name, CLIENTS)
        wanted = "the weight of a mean must be one number for each client"
        require_member(weights, lambda found: found.shape == () and found.dtype.kind in "iuf", wanted)
        whole = zipped((whole, weights), name)

    def accumulate(state: Any, client: Any) -> Any:
        if weight is None:
            return totals.add(state[0], client), state[1] + 1
        values, w = client
        added = tree_map(lambda t, x: t + np.where(w == 0, 0, x * w.astype(t.dtype)), state[0], values)
        return added, state[1] + w

    def report(state: Any) -> Any:
        divisor = np.where(state[1] == 0, np.nan, state[1])
        return totals.narrow(tree_map(lambda t: t / divisor.astype(t.dtype), state[0]), member)

    zero = totals.zero_totals(member), np.float64(0)
    return finish(fold(name, whole, zero, accumulate, totals.add), report)


def _extreme(value: Any, kind: str, choose: np.ufunc) -> AtServer:
    name = f"federated_{kind}"
    value = zipped(value, name, CLIENTS)
    member = value.type_signature.member
    totals.require_numbers(name, member, "iuf")

    def neutral(leaf: Any) -> Any:
        return full(leaf.shape, identity_of(kind, leaf.dtype))

    def merge(state: Any, other: Any) -> Any:
        return tree_map(choose, state[0], other[0]), state[1] + other[1]

    def report(state: Any) -> Any:
        check(state[1] > 0, f"`{name}` needs at least one client", Code.COHORT)
        return state[0]

    zero = map_type(neutral, member), np.int64(0)
    return finish(fold(name, value, zero, lambda state, x: merge(state, (x, 1)), merge), report)


def federated_min(value: ClientsValue[T]) -> AtServer[T]:
    """`{T}@CLIENTS -> T@SERVER`: the least of each element, or NaN if one is. No clients is an error."""
    return _extreme(value, "min", np.minimum)


def federated_max(value: ClientsValue[T]) -> AtServer[T]:
    """`{T}@CLIENTS -> T@SERVER`: the largest of each element, or NaN if one is. No clients is an error."""
    return _extreme(value, "max", np.maximum)
