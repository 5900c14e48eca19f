"""A bound that follows a quantile of the clients' norms (Andrew et al. 2021)."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.algorithms.aggregators.secure import SecureSumFactory, to_exact_sum
from fedtypes.algorithms.placement import at_server, first_key, initializer, next_key
from fedtypes.core.checks import check_integer, check_number


class PrivateQuantileEstimationProcess(ft.EstimationProcess):
    """Tracks a quantile of one float32 at each client, and reports `multiplier·estimate + increment`.

    A round multiplies the estimate by `exp(-learning_rate·(f - target_quantile))`, where `f` is the
    fraction of clients at or below it. For differential privacy, give the `count_stddev` of the noise on
    their count, and the `clients_per_round` to divide by in place of the cohort's true size. With a
    `SecureSumFactory` as `sum_factory` the clients are counted by secure sums, exactly at any thresholds.
    """

    def __init__(
        self,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        *,
        count_stddev: float = 0.0,
        clients_per_round: float | None = None,
        sum_factory: Any = None,
        seed: int = 0,
    ) -> None:
        check_number("initial_estimate", initial_estimate, "(0, inf)")
        check_number("target_quantile", target_quantile, "[0, 1]")
        check_number("learning_rate", learning_rate, "(0, inf)")
        check_number("multiplier", multiplier, "(0, inf)")
        check_number("increment", increment, "[0, inf)")
        check_number("count_stddev", count_stddev, "[0, inf)")
        check_integer("seed", seed)
        if count_stddev or clients_per_round is not None:
            check_number("clients_per_round", clients_per_round, "(0, inf)")

        secure = isinstance(to_exact_sum(sum_factory), SecureSumFactory)

        def vote(value: Any, estimate: Any) -> Any:
            # Centred on 0, so that adding or removing a client moves the sum by at most a half.
            return np.where(value <= estimate, np.float32(0.5), np.float32(-0.5))

        def update(estimate: Any, votes: Any, clients: Any, key: Any) -> Any:
            noisy = votes + float(count_stddev) * ft.ops.random.normal(key)
            error = ft.ops.divide_no_nan(noisy, clients) + 0.5 - float(target_quantile)
            moved = estimate * np.exp(-float(learning_rate) * error)
            # At 0 or infinity a geometric update could never move again.
            limits = np.finfo(np.float32)
            return np.where(clients > 0, np.clip(moved, limits.tiny, limits.max), estimate)

        def next_fn(state: Any, value: Any) -> Any:
            cast = ft.federated_map(vote, (value, ft.federated_broadcast(state.estimate)))
            votes = _sum_securely(cast) if secure else ft.federated_sum(cast)
            if clients_per_round is not None:
                clients = at_server(np.float32(clients_per_round))
            elif secure:
                count = ft.federated_secure_sum(ft.federated_value(1, ft.CLIENTS), 1)
                clients = ft.federated_map(lambda count: count.astype(np.float32), count)
            else:
                clients = ft.federated_sum(ft.federated_value(1.0, ft.CLIENTS))
            key, now = next_key(state.key)
            estimate = ft.federated_map(update, (state.estimate, votes, clients, now))
            return at_server({"estimate": estimate, "key": key})

        def report(state: Any) -> Any:
            return ft.federated_map(lambda q: float(multiplier) * q + float(increment), state.estimate)

        initialize = initializer(
            lambda: {"estimate": np.float32(initial_estimate), "key": first_key(seed, "quantile")}
        )
        state_type = initialize.type_signature.result
        super().__init__(
            initialize,
            ft.federated_computation(next_fn, state_type, ft.type_at_clients(np.float32)),
            ft.federated_computation(report, state_type),
        )

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        *,
        sum_factory: Any = None,
    ) -> "PrivateQuantileEstimationProcess":
        """The estimator without noise, and so without privacy."""
        return cls(
            initial_estimate, target_quantile, learning_rate, multiplier, increment, sum_factory=sum_factory
        )


def _sum_securely(votes: Any) -> Any:
    """The sum of votes of plus or minus a half, from the number of each."""
    flags = ft.federated_map(lambda vote: ((vote > 0).astype(np.int32), (vote < 0).astype(np.int32)), votes)
    counts = ft.federated_secure_sum(flags, 1)
    return ft.federated_map(lambda below, above: (below - above).astype(np.float32) / 2, counts)


def to_bound_process(name: str, bound: Any) -> ft.EstimationProcess:
    """`bound` if it adapts, and otherwise the process that always reports that positive number."""
    if isinstance(bound, ft.EstimationProcess):
        ft.type_at_server(np.float32).check_assignable_from(bound.report.type_signature.result)
        return bound
    check_number(name, bound, "(0, inf]")
    initialize = initializer(tuple)
    state_type = initialize.type_signature.result
    return ft.EstimationProcess(
        initialize,
        ft.federated_computation(lambda state, value: state, state_type, ft.type_at_clients(np.float32)),
        ft.federated_computation(lambda state: at_server(np.float32(bound)), state_type),
    )
