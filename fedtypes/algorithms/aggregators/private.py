"""Means with differential privacy for each client."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import Aggregator, UnweightedAggregationFactory, to_value_type
from fedtypes.algorithms.aggregators.quantile import PrivateQuantileEstimationProcess, to_bound_process
from fedtypes.algorithms.aggregators.secure import SecureSumFactory, sum_once, to_exact_sum
from fedtypes.algorithms.placement import first_key, measured
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, before_noise
from fedtypes.core.checks import check_integer, check_number, integer_in, number_in
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError


@attrs.frozen
class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """Clips each value, adds Gaussian noise to the sum, and divides by a fixed `clients_per_round`.

    Make one with `gaussian_fixed`, `gaussian_adaptive` or `tree_aggregation`. The noise comes from `seed`,
    so it serves simulation and protects nobody. The measurements are `clipping_norm` and `noise_stddev`.

    With a `SecureSumFactory` as `sum_factory`, all that clients send goes through secure sums, and the
    epsilon is the same. Its thresholds should reach the clip: an entry beyond them is cut.
    """

    mechanism: PrivacyMechanism
    _value_noise_multiplier: float
    _clients_per_round: float = attrs.field(validator=number_in("(0, inf)"))
    _clip: ft.EstimationProcess = attrs.field(repr=False)
    _seed: int = attrs.field(validator=integer_in())
    _sum_factory: Any = attrs.field(default=None, converter=to_exact_sum)

    @classmethod
    def gaussian_fixed(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float,
        *,
        sum_factory: Any = None,
        seed: int = 0,
    ) -> "DifferentiallyPrivateFactory":
        """Noise of standard deviation `noise_multiplier·clip` on the sum (McMahan et al. 2018).

        Under Poisson sampling, `clients_per_round` is the expected size of a cohort.
        """
        check_number("noise_multiplier", noise_multiplier, "[0, inf)")
        check_number("clip", clip, "(0, inf)")
        bound = to_bound_process("clip", clip)
        return cls(
            PrivacyMechanism(noise_multiplier), noise_multiplier, clients_per_round, bound, seed, sum_factory
        )

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        sum_factory: Any = None,
        seed: int = 0,
    ) -> "DifferentiallyPrivateFactory":
        """The same with a clip that privately follows a quantile of the norms (Andrew et al. 2021).

        `noise_multiplier` pays for both queries, so the sum gets a little more noise. The count's noise
        defaults to `clients_per_round / 20`, and to `noise_multiplier` in cohorts too small for that.
        """
        check_number("noise_multiplier", noise_multiplier, "[0, inf)")
        check_number("clients_per_round", clients_per_round, "(0, inf)")
        if clipped_count_stddev is None:
            clipped_count_stddev = max(clients_per_round / 20, noise_multiplier) if noise_multiplier else 0.0
        bound = PrivateQuantileEstimationProcess(
            initial_l2_norm_clip,
            target_unclipped_quantile,
            learning_rate,
            count_stddev=clipped_count_stddev,
            clients_per_round=clients_per_round,
            sum_factory=sum_factory,
            seed=seed,
        )
        on_values = _remaining_multiplier(noise_multiplier, clipped_count_stddev)
        return cls(PrivacyMechanism(noise_multiplier), on_values, clients_per_round, bound, seed, sum_factory)

    @classmethod
    def tree_aggregation(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        l2_norm_clip: float,
        *,
        restart_every: int | None = None,
        sum_factory: Any = None,
        seed: int = 0,
    ) -> "DifferentiallyPrivateFactory":
        """Noise that largely cancels between rounds, as in DP-FTRL (Kairouz et al. 2021).

        The total of `t` rounds holds one draw for each 1 among the binary digits of `t`. A new tree starts
        after `restart_every` rounds, and no client may take part twice in one tree.
        """
        if restart_every is not None:
            check_integer("restart_every", restart_every, 1)
        fixed = cls.gaussian_fixed(
            noise_multiplier, clients_per_round, l2_norm_clip, sum_factory=sum_factory, seed=seed
        )
        return attrs.evolve(fixed, mechanism=PrivacyMechanism(noise_multiplier, True, restart_every))

    is_weighted = False

    def create(self, value_type: Any, weight_type: None = None) -> ft.AggregationProcess:
        if weight_type is not None:
            raise weighted_privacy_error()
        value_type = to_value_type(value_type)

        is_secure = isinstance(self._sum_factory, SecureSumFactory)

        def clip(value: Any, bound: Any) -> Any:
            norm = trees.norm(value)
            if is_secure:  # The value must be within the bound after it has been rounded, too.
                bound = np.maximum(bound - self._sum_factory._rounding_norm(value_type), 0)
            # NaN is beyond any bound, and would give its client away.
            return trees.zero_unless(
                np.isfinite(norm), ft.ops.clip_by_global_norm(value, bound, norm)[0]
            ), norm

        def release(total: Any, bound: Any, key: Any, round_num: Any) -> Any:
            stddev = float(self._value_noise_multiplier) * bound
            if self.mechanism.is_tree:
                noise = _tree_noise(total, key, round_num, self.mechanism.restart_every)
            else:
                noise = _normal(total, ft.ops.random.fold_in(key, round_num))
            noisy = trees.add(before_noise(total), trees.scale(noise, stddev))
            return trees.scale(noisy, 1 / self._clients_per_round), stddev, round_num + 1

        def next_fn(state: Any, value: Any) -> Any:
            bound = self._clip.report(state.clip)
            clipped, norm = ft.federated_map(clip, (value, ft.federated_broadcast(bound)))
            # The sum's own measurements are dropped, since they have no noise.
            total = sum_once(self._sum_factory, "sum_factory", clipped).result
            mean, stddev, round_num = ft.federated_map(release, (total, bound, state.key, state.round_num))
            state = {"clip": self._clip.next(state.clip, norm), "key": state.key, "round_num": round_num}
            return measured(state, mean, {"clipping_norm": bound, "noise_stddev": stddev})

        def first_state() -> Any:
            return {"clip": self._clip.initialize(), "key": first_key(self._seed, "noise"), "round_num": 0}

        return Aggregator(first_state, next_fn, value_type, mechanism=self.mechanism)


def weighted_privacy_error() -> FedtypesTypeError:
    """Why weights and differential privacy do not go together."""
    message = "a differentially private mean cannot be weighted: a weight would undo the bound on a client"
    hint = 'use `build_unweighted_fed_avg`, or `client_weighting="uniform"`'
    return FedtypesTypeError(message, Code.PRIVACY, hint=hint)


def _remaining_multiplier(noise_multiplier: float, count_stddev: float) -> float:
    """The multiplier left for the sum, once the count, whose sensitivity is a half, has had its share."""
    if noise_multiplier == 0:
        return 0.0
    if 2 * count_stddev <= noise_multiplier:
        message = f"`clipped_count_stddev` must be above half the noise multiplier, found {count_stddev}"
        raise FedtypesValueError(message, Code.PRIVACY)
    return float((noise_multiplier**-2 - (2 * count_stddev) ** -2) ** -0.5)


def _normal(like: Any, key: Any) -> Any:
    keys = trees.split_key(key, like)
    return ft.tree_map(lambda x, key: ft.ops.random.normal(key, x.shape, x.dtype), like, keys)


def _tree_noise(like: Any, key: Any, round_num: Any, restart_every: int | None) -> Any:
    """How this round changes the noise of the running total.

    A node of the tree is named by the round that completes it. That of this round joins the total, and
    the nodes below it leave. Their keys give the same draws again, so no noise is stored.
    """
    done = round_num % (restart_every or np.iinfo(np.int32).max)
    key = ft.ops.random.fold_in(key, round_num - done)

    def remove_node(state: Any) -> Any:
        width, noise = state
        return 2 * width, trees.subtract(noise, _normal(like, ft.ops.random.fold_in(key, done + 1 - width)))

    first = np.int32(1), _normal(like, ft.ops.random.fold_in(key, done + 1))
    return ft.ops.while_loop(lambda state: done & state[0] != 0, remove_node, first)[1]
