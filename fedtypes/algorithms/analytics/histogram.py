"""A histogram over keys that are not known beforehand, of which only the frequent ones are released."""

import math
from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.algorithms.analytics.counting import ALL, budget_of, count_keys
from fedtypes.algorithms.placement import first_key, initializer, measured, next_key
from fedtypes.core.checks import check_integer, check_number
from fedtypes.core.errors import Code, FedtypesTypeError

_MOST_KEYS = 100_000  # Each client's message has room for all of them.


class Bin(NamedTuple):
    """A released key, and the number of clients that have it."""

    key: Any
    clients: Any


class HistogramProcess(ft.MeasuredProcess):
    """`next(state, {K*}@CLIENTS)` gives a dataset of `(key, clients)`, in the order of the keys.

    `build_histogram` makes it.

    Attributes:
        threshold: The least count that is released.
        epsilon: What each call of `next` spends, for adding or removing a client. Without noise, infinity.
        delta: The delta of each call.
    """

    def __init__(
        self,
        initialize_fn: ft.Computation,
        next_fn: ft.Computation,
        *,
        threshold: float,
        epsilon: float,
        delta: float,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        self.threshold, self.epsilon, self.delta = threshold, epsilon, delta


def build_histogram(
    key_type: Any,
    max_keys_per_client: int = 1,
    *,
    threshold: float | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    seed: int = 0,
) -> HistogramProcess:
    """Counts the clients that have each key, and releases the keys whose count reaches a threshold.

    A client gives 1 to each of its first `k = max_keys_per_client` distinct keys. The server sees them:
    privacy holds for the result.

    Args:
        key_type: That of a string or an integer, such as `"str"`.
        threshold: Releases exact counts, which is not differentially private.
        epsilon: With `delta`, in place of `threshold`. Each count gets Laplace noise of scale `k/ε`, and the
            threshold is `1 + (k/ε)·ln(k/(2δ))` (after Korolova et al. 2009). The counts are then floats.
        seed: Of the noise, which therefore serves simulation and protects nobody.
    """
    key_type = _to_key_type(key_type)
    most = check_integer("max_keys_per_client", max_keys_per_client, 1, _MOST_KEYS)
    check_integer("seed", seed)
    if budget := budget_of(threshold, epsilon, delta):
        epsilon, delta = budget
        scale = most / epsilon
        least = 1 + scale * math.log(most / (2 * delta))
    else:
        epsilon, delta, scale = math.inf, 0.0, 0.0
        least = check_number("threshold", threshold, "(0, inf)")

    def no_keys(size: int) -> Any:
        return np.zeros(size, key_type.dtype), np.zeros(size, bool)

    def contribute(keys: Any) -> Any:
        return keys.batch(ALL).reduce(no_keys(most), lambda _, own: _first_distinct(own, most))

    def release(everyones: Any, key: Any) -> Any:
        keys, is_given = everyones
        order, counts = count_keys(keys, is_given)
        shown = counts + scale * ft.ops.random.laplace(key, counts.shape, np.float64) if scale else counts
        bins = ft.Dataset.from_tensor_slices((Bin(keys[order], shown), (counts > 0) & (shown >= least)))
        return bins.filter(lambda pair: pair[1]).map(lambda pair: pair[0])

    lists_type = ft.to_type((ft.TensorType(key_type.dtype, [None]), "bool[?]"))
    join = ft.numpy_computation(_join, lists_type, lists_type)

    def histogram(state: Any, client_keys: Any) -> Any:
        state, now = next_key(state)
        given = ft.federated_map(contribute, client_keys)
        everyones = ft.federated_aggregate(given, no_keys(0), join, join, lambda lists: lists)
        return measured(state, ft.federated_map(release, (everyones, now)))

    initialize = initializer(lambda: first_key(seed, "histogram"))
    types = initialize.type_signature.result, ft.type_at_clients(ft.SequenceType(key_type))
    next_fn = ft.federated_computation(histogram, *types)
    return HistogramProcess(initialize, next_fn, threshold=least, epsilon=epsilon, delta=delta)


def _to_key_type(spec: Any) -> ft.TensorType:
    found = ft.to_type(spec)
    if not isinstance(found, ft.TensorType) or found.shape != () or found.dtype.kind not in "iuU":
        raise FedtypesTypeError(f"a key must be one string or one integer, found {found}", Code.DTYPE)
    return found


def _first_distinct(keys: Any, most: int) -> tuple[Any, Any]:
    """`most` keys, and which of them are among the first distinct ones and no padding."""
    order, counts = count_keys(keys, ft.ops.ones(keys.shape, bool))
    places = np.arange(most)
    firsts = np.sort(np.where(counts > 0, order, keys.shape[0]))
    is_given = places < np.sum(counts > 0)
    return keys[np.where(is_given, firsts[np.minimum(places, keys.shape[0] - 1)], 0)], is_given


def _join(first: Any, second: Any) -> Any:
    return ft.tree_map(lambda a, b: np.concatenate([a, b]), first, second)
