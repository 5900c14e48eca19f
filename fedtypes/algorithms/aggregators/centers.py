"""Robust aggregators that move a centre towards the values, step by step.

A step is a broadcast and a sum, so no value is collected at the server.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import Aggregator, to_value_type
from fedtypes.algorithms.aggregators.robust import TOO_FEW_CLIENTS, RobustFactory
from fedtypes.algorithms.placement import measured
from fedtypes.core.checks import integer_in, number_in

_MOST_STEPS = 100  # Each step is a part of the graph.

Shares = Callable[[Any, Any], tuple[Any, Any]]
"""From a client's distance to the centre and its weight, to `a` and `b` in the step `Σ a·(x - v) / Σ b`."""


class _CenterFactory(RobustFactory):
    _keeps_center: ClassVar[bool]

    @abc.abstractmethod
    def _steps(self) -> list[Shares]: ...

    def _first_state(self, value_type: ft.Type) -> Any:
        return trees.zeros_like(value_type) if self._keeps_center else ()

    def _measurements_without_clients(self) -> Any:
        return {
            "last_step_norm": np.float32(0),
            "non_finite_count": np.int32(0),
            TOO_FEW_CLIENTS: np.int32(1),
        }

    def create(self, value_type: Any, weight_type: Any = None) -> ft.AggregationProcess:
        """A process that takes a round trip for each step, and gives zeros without clients.

        Weights are optional. One of 0 leaves its client out, and so does a value that is not finite.
        """
        value_type = to_value_type(value_type)

        def next_fn(state: Any, value: Any, weight: Any = None) -> Any:
            weight = ft.federated_value(1.0, ft.CLIENTS) if weight is None else weight
            if self._keeps_center:
                center, sent = state, ft.federated_broadcast(state)
            else:  # Zeros need not be sent.
                zeros = trees.zeros_like(value_type)
                center, sent = ft.federated_value(zeros, ft.SERVER), ft.federated_value(zeros, ft.CLIENTS)
            for number, shares in enumerate(self._steps()):
                sent = ft.federated_broadcast(center) if number else sent
                pulls = ft.federated_map(functools.partial(_pull, shares), (value, weight, sent))
                center, found = ft.federated_map(_move, (center, ft.federated_sum(pulls)))
            return measured(*ft.federated_map(self._output, (center, found)))

        return Aggregator(lambda: self._first_state(value_type), next_fn, value_type, weight_type)

    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        center = state if self._keeps_center else ft.tree_map(lambda x: np.zeros_like(x[0]), rows)
        for shares in self._steps():
            center, found = _move(center, _sum_of_pulls(shares, rows, weights, center))
        return self._output(center, found)

    def _output(self, center: Any, found: Any) -> tuple[Any, Any, Any]:
        result = trees.zero_unless(found[TOO_FEW_CLIENTS] == 0, center)
        return center if self._keeps_center else (), result, found


def _pull(shares: Shares, value: Any, weight: Any, center: Any) -> Any:
    """One client's part of a step. Half floats would overflow once weighted, so they become float32."""
    offset = ft.tree_map(lambda x, v: x.astype(np.promote_types(x.dtype, np.float32)) - v, value, center)
    distance = trees.norm(offset)
    has_weight, is_finite = weight > 0, np.isfinite(distance)
    a, b = shares(distance, weight.astype(np.float32))
    pull = trees.zero_unless(has_weight & is_finite, (trees.scale(offset, a), b))
    return *pull, (has_weight & ~is_finite).astype(np.int32)


def _sum_of_pulls(shares: Shares, rows: Any, weights: Any, center: Any) -> Any:
    _, pulls = ft.ops.scan(lambda _, own: ((), _pull(shares, own[0], own[1], center)), (), (rows, weights))
    return ft.tree_map(lambda x: np.sum(x, axis=0, dtype=x.dtype), pulls)


def _move(center: Any, total: Any) -> Any:
    """The centre after a step, and the measurements."""
    pull, divisor, non_finite = total
    step = trees.divide_no_nan(pull, divisor)
    return ft.tree_map(lambda v, x: (v + x).astype(v.dtype), center, step), {
        "last_step_norm": trees.norm(step).astype(np.float32),
        "non_finite_count": non_finite,
        TOO_FEW_CLIENTS: (divisor == 0).astype(np.int32),
    }


@attrs.frozen
class GeometricMedianFactory(_CenterFactory):
    """The point with the least weighted sum of distances to the values: RFA (Pillutla et al. 2022).

    From the weighted mean, it takes `num_steps` of Weiszfeld's steps, in which a value weighs
    `weight / max(smoothing, distance)`. A far outlier needs more steps: the measurement `last_step_norm`
    tells whether they were enough. The others are `non_finite_count` and `too_few_clients`.
    """

    num_steps: int = attrs.field(default=4, validator=integer_in(1, _MOST_STEPS))
    smoothing: float = attrs.field(default=1e-6, validator=number_in("(0, inf)"))
    _keeps_center: ClassVar[bool] = False

    def _steps(self) -> list[Shares]:
        def weiszfeld(distance: Any, weight: Any) -> tuple[Any, Any]:
            share = weight / np.maximum(distance, float(self.smoothing))
            return share, share

        return [lambda _, weight: (weight, weight), *[weiszfeld] * self.num_steps]


@attrs.frozen
class CenteredClippingFactory(_CenterFactory):
    """Moves the last result by the mean of the values' clipped offsets from it (Karimireddy et al. 2021).

    Set `clip_norm` near the norm of an honest value. The first centre is zeros. All clients with a weight
    count alike. The measurements are `last_step_norm`, `non_finite_count` and `too_few_clients`.
    """

    clip_norm: float = attrs.field(validator=number_in("(0, inf)"))
    num_steps: int = attrs.field(default=1, validator=integer_in(1, _MOST_STEPS))
    _keeps_center: ClassVar[bool] = True

    def _steps(self) -> list[Shares]:
        def clip(distance: Any, weight: Any) -> tuple[Any, Any]:
            bound = float(self.clip_norm)
            return bound / np.maximum(distance, bound), np.float32(1)

        return [clip] * self.num_steps
