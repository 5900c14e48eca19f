"""The federated ops of which most intrinsics are composed, and which the runtime streams.

At run time a value that differs between clients is a `PerClient`. Any other, at the server or the same
at all clients, is the plain array or stream.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, from_client
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import COHORT_SIZE, PerClient, Subgraph
from fedtypes.core.graph.nodes import Graph, Op, Var, VarType, public_type
from fedtypes.core.tensor.primitives.effects import current_client
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, Placement, StructType, TensorType
from fedtypes.core.types.relations import check_assignable

COHORT = dims.of(COHORT_SIZE)  # As a param, it reaches a reference as the number of clients.


def at_client(position: int, inputs: Sequence[Any]) -> list[Any]:
    return [x.values[position] if isinstance(x, PerClient) else x for x in inputs]


@contextlib.contextmanager
def as_client(position: int) -> Iterator[None]:
    """Attributes what is printed or raised inside to that client."""
    token = current_client.set(position)
    try:
        yield
    except Exception as error:
        raise from_client(error, position)  # noqa: B904 (it chains the cause itself)
    finally:
        current_client.reset(token)


def member_at(placement: Placement | None, type_: VarType) -> Any:
    """The member type of a leaf, which must be at `placement`, or unplaced if that is None."""
    if (type_.placement if isinstance(type_, FederatedType) else None) is not placement:
        raise FedtypesTypeError(
            f"expected a value at {placement or 'no place'}, found {type_}", Code.PLACEMENT
        )
    return type_.member if isinstance(type_, FederatedType) else public_type(type_)


def check_cohort(clients: Dim) -> None:
    if clients != COHORT:
        raise FedtypesTypeError(f"an intrinsic runs on the whole cohort, and not on {clients} clients")


def seen_at(placement: Placement, types: Sequence[VarType]) -> list[Any]:
    """The member types of leaves that are at `placement`, or unplaced and so available everywhere."""
    return [member_at(placement if isinstance(t, FederatedType) else None, t) for t in types]


def check_takes(params: Sequence[Var], found: Sequence[Any]) -> None:
    expected = StructType(public_type(param.type) for param in params)
    check_assignable(expected, StructType(found), "the function does not take these values")


# With `once`, the values are the same in every call, so a client that has them needs no new download.
BROADCAST = Op(
    "federated_broadcast",
    lambda *values, once=False: [FederatedType(member_at(SERVER, value), CLIENTS, True) for value in values],
    lambda *values, once=False: values,
    multiple=True,
)
VALUE = Op(
    "federated_value",
    lambda *values, placement: [FederatedType(member_at(None, value), placement, True) for value in values],
    lambda *values, placement: values,
    multiple=True,
)


def _positions_type(*, clients: Dim) -> FederatedType:
    check_cohort(clients)
    return FederatedType(TensorType(np.int64), CLIENTS)


POSITIONS = Op(
    "federated_positions",
    _positions_type,
    lambda *, clients: PerClient([np.asarray(i, np.int64) for i in range(clients)]),
)


def _map_type(
    *inputs: VarType, body: Graph, placement: Placement, clients: Dim | None, recompute: bool = False
) -> list[FederatedType]:
    check_takes(body.params, seen_at(placement, inputs))
    if clients != (COHORT if placement is CLIENTS else None):
        raise FedtypesTypeError(f"a map at {placement} cannot run on {clients} clients")
    return [FederatedType(public_type(var.type), placement) for var in body.outputs]


def _map(
    *inputs: Any, body: Subgraph, placement: Placement, clients: int | None, recompute: bool = False
) -> list[Any]:
    if clients is None:
        return body(*inputs)
    results = []
    for position in range(clients):
        with as_client(position):
            results.append(body(*at_client(position, inputs)))
    return [PerClient([result[i] for result in results]) for i in range(len(body.graph.outputs))]


# With `recompute`, as in a gradient, the clients run this map and those before it again in each round that
# reads the results, so that none are kept for the whole cohort. It has no bearing on the result.
MAP = Op("federated_map", _map_type, _map, multiple=True)


SECURE_SUMS = ("federated_secure_sum", "federated_secure_sum_bitwidth", "federated_secure_modular_sum")
AGGREGATIONS = (
    "federated_aggregate",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_sum",
    *SECURE_SUMS,
)


def _aggregate_type(
    *inputs: VarType, kind: str, values: int, accumulate: Graph, merge: Graph, clients: Dim
) -> list[FederatedType]:
    width = len(accumulate.outputs)
    if kind not in AGGREGATIONS or not 0 <= values <= len(inputs) - width:
        raise FedtypesTypeError(f"there is no aggregation {kind!r} of {values} values")
    check_cohort(clients)
    state = [public_type(param.type) for param in accumulate.params[:width]]
    members = [member_at(CLIENTS, value) for value in inputs[width : width + values]]
    zero, outer = (seen_at(SERVER, part) for part in (inputs[:width], inputs[width + values :]))
    check_takes(accumulate.params, [*zero, *members, *outer])
    check_takes(merge.params, [*state, *state, *outer])
    for graph in (accumulate, merge):
        check_takes(accumulate.params[:width], [public_type(var.type) for var in graph.outputs])
    return [FederatedType(leaf, SERVER) for leaf in state]


def _aggregate(
    *inputs: Any, kind: str, values: int, accumulate: Subgraph, merge: Subgraph, clients: int
) -> Any:
    width = len(accumulate.graph.outputs)
    state = list(inputs[:width])
    for position in range(clients):
        with as_client(position):
            state = accumulate(*state, *at_client(position, inputs[width:]))
    return state


# The inputs are the zero, `values` leaves at the clients, and the outer values that the two graphs read.
# The zero and the outer values are unplaced, or at the server.
# `kind` names the intrinsic, for the checker: it has no bearing on the result.
AGGREGATE = Op("federated_aggregate", _aggregate_type, _aggregate, multiple=True)
