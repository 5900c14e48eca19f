"""The intrinsic by which clients mix their values without the server."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, from_client
from fedtypes.core.federated import totals
from fedtypes.core.federated.intrinsics import zipped
from fedtypes.core.federated.primitives import COHORT, check_cohort, member_at
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import PerClient
from fedtypes.core.graph.nodes import Op, VarType
from fedtypes.core.language.placed import AtClients
from fedtypes.core.language.static import ClientsValue, T
from fedtypes.core.types import CLIENTS, FederatedType, StructType, TensorType, Type

_BLOCK = 1 << 16  # How many elements are mixed at once, so that the temporaries stay in the cache.


@attrs.frozen(eq=False)
class _Edges:
    """Who reads whom, in layers: first each client's first neighbour, then each one's second, and so on.

    No client reads twice within a layer, so a layer is one vector operation, and each client still adds
    its terms in the order in which it listed them.
    """

    readers: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    layer_offsets: list[int]

    def blocks(self, size: int) -> Iterator[slice]:
        """Runs of at most `size` edges, each within a layer."""
        for first, stop in itertools.pairwise(self.layer_offsets):
            yield from (slice(start, min(start + size, stop)) for start in range(first, stop, size))


def _each(leaf: Any, clients: int) -> Any:
    return leaf.values if isinstance(leaf, PerClient) else [leaf] * clients


def _edges(neighbors: Any, weights: Any) -> _Edges:
    degrees = np.array([len(own) for own in neighbors])
    for position in np.flatnonzero(degrees != [len(own) for own in weights]):
        message = f"it has {degrees[position]} neighbors and {len(weights[position])} weights"
        raise from_client(FedtypesValueError(message, Code.SHAPE), int(position))
    readers, sources = np.repeat(np.arange(len(degrees)), degrees), np.concatenate(neighbors)
    for edge in np.flatnonzero((sources < 0) | (sources >= len(degrees))):
        message = f"the neighbor {sources[edge]} is no position in a cohort of {len(degrees)}"
        raise from_client(FedtypesValueError(message, Code.INDEX), int(readers[edge]))
    layers = np.arange(len(readers)) - (np.cumsum(degrees) - degrees)[readers]
    scales = np.concatenate(weights)
    kept = np.flatnonzero(scales)
    order = kept[np.argsort(layers[kept], kind="stable")]
    return _Edges(readers[order], sources[order], scales[order], [0, *np.cumsum(np.bincount(layers[kept]))])


def _mix(values: np.ndarray, edges: _Edges) -> np.ndarray:
    rows = values.reshape(len(values), -1)
    mixed = np.zeros(rows.shape, np.promote_types(values.dtype, np.float32))
    weights = edges.weights.astype(mixed.dtype)[:, None]
    for block in edges.blocks(_BLOCK // (rows.shape[1] + 1) + 1):
        mixed[edges.readers[block]] += weights[block] * rows[edges.sources[block]]
    return mixed.astype(values.dtype, copy=False).reshape(values.shape)


def _gossip(neighbors: Any, weights: Any, *values: Any, clients: int) -> list[PerClient]:
    if not clients:
        return [PerClient([]) for _ in values]
    edges = _edges(_each(neighbors, clients), _each(weights, clients))
    mixed = [_mix(np.asarray(_each(value, clients)), edges) for value in values]
    return [PerClient([stack[position, ...] for position in range(clients)]) for stack in mixed]


def _check_members(value: Type, neighbors: Type, weights: Type) -> None:
    totals.require_numbers("federated_gossip", value, "f", totals.CAST_HINT)
    for role, found, kinds, wanted in (
        ("neighbors", neighbors, "iu", "integers"),
        ("weights", weights, "f", "floats"),
    ):
        if not isinstance(found, TensorType) or found.dtype.kind not in kinds or len(found.shape or ()) != 1:
            raise FedtypesTypeError(f"each client's {role} must be a vector of {wanted}, found {found}")
    lengths: set[Any] = {found.shape for found in (neighbors, weights) if isinstance(found, TensorType)}
    if len(lengths - {(None,)}) > 1:
        message = f"there must be one weight for each neighbor, found {neighbors} and {weights}"
        raise FedtypesTypeError(message, Code.SHAPE)


def _gossip_type(neighbors: VarType, weights: VarType, *values: VarType, clients: Dim) -> list[FederatedType]:
    check_cohort(clients)
    members = [member_at(CLIENTS, value) for value in values]
    _check_members(StructType(members), member_at(CLIENTS, neighbors), member_at(CLIENTS, weights))
    return [FederatedType(member, CLIENTS) for member in members]


GOSSIP = Op("federated_gossip", _gossip_type, _gossip, multiple=True)


def federated_gossip(value: ClientsValue[T], neighbors: AtClients, weights: AtClients) -> AtClients[T]:
    """`{T}@CLIENTS, {int32[?]}@CLIENTS, {float32[?]}@CLIENTS -> {T}@CLIENTS`: mixes the values of peers.

    Client `i` gets the sum over `k` of `weights[i][k] * value[neighbors[i][k]]`. Neighbours are positions in
    the cohort, and a client that keeps a share of its own value lists itself. A weight of 0 adds nothing.
    """
    whole, neighbors, weights = (zipped(x, "federated_gossip", CLIENTS) for x in (value, neighbors, weights))
    member = whole.type_signature.member
    _check_members(member, neighbors.type_signature.member, weights.type_signature.member)
    inputs = [*neighbors._variables, *weights._variables, *whole._variables]
    return AtClients(FederatedType(member, CLIENTS), emit(GOSSIP, inputs, clients=COHORT))
