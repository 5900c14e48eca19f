"""The intrinsics that bring values from the clients to the server. Each is a zero and three functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_map
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.federated import primitives
from fedtypes.core.federated.intrinsics import run_at, zipped
from fedtypes.core.federated.placed import Placed
from fedtypes.core.graph.builder import emit, new_scope, share_captures
from fedtypes.core.language.values import declare, to_vars, type_of
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.creation import zeros
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, TensorType, Type
from fedtypes.core.types.leaves import leaf_paths, leaf_types, map_type


def aggregate(
    kind: str,
    value: Placed,
    zero: Any,
    accumulate: Callable[[Any, Any], Any],
    merge: Callable[[Any, Any], Any],
    state_type: Type | None = None,
) -> Placed:
    """Folds the clients' values into a state at the server."""
    state_type = type_of(zero) if state_type is None else state_type
    first = to_vars(zero, state_type, "the zero does not have the type of the state")

    def traced(name: str, function: Callable[[Any, Any], Any], other: Type) -> Any:
        with new_scope() as scope:
            result = function(declare(scope, state_type), declare(scope, other))
            return scope.finish(to_vars(result, state_type, f"`{name}` must return the type of the state"))

    steps = traced("accumulate", accumulate, value.type_signature.member), traced("merge", merge, state_type)
    graphs, captured = share_captures(*steps)
    params = {"kind": kind, "values": len(value._variables), "accumulate": graphs[0], "merge": graphs[1]}
    results = emit(
        primitives.AGGREGATE, [*first, *value._variables, *captured], clients=primitives.COHORT, **params
    )
    return Placed(FederatedType(state_type, SERVER), results)


def require_numbers(name: str, member: Type, kinds: str, hint: str | None = None) -> None:
    """Each leaf must be a tensor of a known shape, whose dtype is of one of NumPy's `kinds`."""
    wanted = {"f": "floats", "iu": "integers"}.get(kinds, "numbers")
    for path, leaf in zip(leaf_paths(member), leaf_types(member)):
        where = f" at {path}" if path else ""
        if not isinstance(leaf, TensorType) or leaf.dtype.kind not in kinds:
            raise FedtypesTypeError(f"`{name}` needs {wanted}, found {leaf}{where}", Code.DTYPE, hint=hint)
        if leaf.shape is None or None in leaf.shape:
            message = f"`{name}` needs shapes that are known, found {leaf}{where}"
            raise FedtypesTypeError(message, Code.SHAPE, hint="reduce over the unknown axis first")


def zero_totals(member: Type) -> Any:
    """Where a sum starts. Narrow dtypes are summed in wider ones, and narrowed at the end."""

    def zero(leaf: Any) -> Array:
        wide = {"i": np.int64, "u": np.uint64}.get(leaf.dtype.kind, np.promote_types(leaf.dtype, np.float32))
        return zeros(leaf.shape, wide)

    return map_type(zero, member)


def add_checked(total: Array, x: Array) -> Array:
    """`total + x` in the dtype of `total`. Overflow raises."""
    result = total + x.astype(total.dtype)
    # Narrower integers would take billions of clients to overflow a total of 64 bits.
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        check((result < total) == (x < 0), f"the sum overflows {total.dtype}", Code.OVERFLOW)
    return result


def narrow_checked(total: Array, leaf: TensorType) -> Array:
    result = total.astype(leaf.dtype)
    if leaf.dtype.kind in "iu" and leaf.dtype != total.dtype:
        check(result == total, f"the sum overflows {leaf.dtype}", Code.OVERFLOW)
    return result


def add_trees(total: Any, value: Any) -> Any:
    return tree_map(add_checked, total, value)


def narrow_trees(total: Any, member: Type) -> Any:
    return tree_map(narrow_checked, total, map_type(lambda leaf: leaf, member))


def federated_sum(value: Any) -> Any:
    """`{T}@CLIENTS -> T@SERVER`: the sum, which is 0 without clients. Integer overflow raises."""
    value = zipped(value, "federated_sum", CLIENTS)
    member = value.type_signature.member
    require_numbers("federated_sum", member, "iuf")
    total = aggregate("federated_sum", value, zero_totals(member), add_trees, add_trees)
    return run_at(SERVER, lambda total: [narrow_trees(total, member)], total)[0]


def federated_mean(value: Any, weight: Any = None) -> Any:
    """`{T}@CLIENTS -> T@SERVER`: the mean of floats, which is NaN without clients or weight.

    A client of weight 0 adds nothing, even if its value is not finite.
    """
    value = zipped(value, "federated_mean", CLIENTS)
    member = value.type_signature.member
    require_numbers("federated_mean", member, "f", "cast it with `x.astype(np.float32)` in a `federated_map`")
    if weight is not None:
        weight = zipped(weight, "federated_mean", CLIENTS)
        found = weight.type_signature.member
        if not isinstance(found, TensorType) or found.shape != () or found.dtype.kind not in "iuf":
            raise FedtypesTypeError(f"the weight of a mean must be one number for each client, found {found}")
        value = zipped((value, weight), "federated_mean")

    def accumulate(state: Any, client: Any) -> Any:
        if weight is None:
            return add_trees(state[0], client), state[1] + 1
        values, w = client
        added = tree_map(lambda t, x: t + np.where(w == 0, 0, x * w.astype(t.dtype)), state[0], values)
        return added, state[1] + w

    def report(state: Any) -> Any:
        means = tree_map(lambda t: t / np.where(state[1] == 0, np.nan, state[1]).astype(t.dtype), state[0])
        return [narrow_trees(means, member)]

    total = aggregate("federated_mean", value, (zero_totals(member), np.float64(0)), accumulate, add_trees)
    return run_at(SERVER, report, total)[0]
