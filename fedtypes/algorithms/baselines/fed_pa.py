"""Federated posterior averaging (Al-Shedivat et al. 2021)."""

from typing import Any, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.means import MaskedMeanFactory
from fedtypes.algorithms.baselines.fed_avg import FedAvgRule
from fedtypes.algorithms.rounds.assembly import (
    RESEARCH_NAMES,
    Options,
    assemble,
    optimizer_finalizer,
    takes_options,
)
from fedtypes.algorithms.rounds.options import BuilderOptions
from fedtypes.algorithms.rounds.process import LearningProcess
from fedtypes.algorithms.rounds.rules import ClientTask, LocalResult
from fedtypes.core.checks import check_integer, integer_in, number_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer


def posterior_delta(samples: Any, shrinkage: float) -> Any:
    """`C⁻¹·m` for the mean `m` and the shrunk covariance `C` of the rows of `samples`, without forming `C`.

    Each sample is a rank-one change of `C`, which the Sherman-Morrison formula carries over to its inverse.
    """
    count = samples.shape[0]

    def add_sample(state: Any, numbered: Any) -> Any:
        (delta, mean, directions, factors), (n, sample) = state, numbered
        gain, u = shrinkage * (n - 1) / n, sample - mean
        v = u - (factors * (directions @ u)) @ directions
        c = v @ u
        delta = delta + (1 - gain * (n * (delta @ u) + c) / (1 + gain * c)) * v / n
        directions = ft.ops.index_update(directions, n - 1, v)
        return (
            delta,
            mean + u / n,
            directions,
            ft.ops.index_update(factors, n - 1, gain / (1 + gain * c)),
        ), ()

    # The first sample has no gain, so its step just sets `delta` and `mean` to it.
    zero = np.zeros_like(samples[0])
    first = zero, zero, np.zeros_like(samples), ft.ops.zeros([count], samples.dtype)
    (delta, *_), _ = ft.ops.scan(add_sample, first, (np.arange(1, count + 1), samples))
    return (1 + (count - 1) * shrinkage) * delta


@attrs.frozen
class _FedPaRule(FedAvgRule):
    num_epochs: int = attrs.field(validator=integer_in(1))
    burn_in_epochs: int = attrs.field(validator=integer_in(0))
    burn_in_rounds: int
    shrinkage: float = attrs.field(validator=number_in("[0, inf)"))

    supports_local_weights = False

    def message(self, server_state: Any, round_num: Any) -> Any:
        return round_num >= self.burn_in_rounds

    def run(self, task: ClientTask) -> LocalResult:
        weights, metrics, samples = self._sample(task)
        update = plain = trees.subtract(task.weights.trainable, weights.trainable)
        if self.burn_in_epochs < self.num_epochs:
            kept = samples[self.burn_in_epochs :]
            update = ft.ops.cond(
                task.message,
                lambda: trees.from_vector(-posterior_delta(kept, float(self.shrinkage)), plain),
                lambda: plain,
            )
        examples = task.num_examples()
        measures = {
            "model_delta_zeros_percent": 100 * np.mean(trees.to_vector(update) == 0, dtype=np.float32),
            "model_delta_correction_l2_norm": trees.norm(trees.subtract(update, plain)),
        }
        report = trees.scale(measures, examples), examples
        return LocalResult(weights, metrics, update, report, num_examples=examples)

    def _sample(self, task: ClientTask) -> Any:
        """The last weights, the metrics, and each epoch's mean iterate less the first weights."""
        start = task.weights.trainable

        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            optimizer_state, total, steps = state
            optimizer_state, trainable = self.client_optimizer.next(optimizer_state, trainable, gradients)
            return (optimizer_state, trees.add(total, trees.subtract(trainable, start)), steps + 1), trainable

        def epoch(state: Any, key: Any) -> Any:
            weights, metrics, optimizer_state = state
            first = optimizer_state, ft.tree_map(np.zeros_like, start), np.int32(0)
            done, (optimizer_state, total, steps) = attrs.evolve(task, weights=weights, key=key).train(
                step, first
            )
            sample = trees.to_vector(total) / np.maximum(steps, 1)
            return (done.weights, trees.add(metrics, done.metrics), optimizer_state), sample

        first = task.weights, task.model.zero_metrics(), task.optimizer_state(self.client_optimizer)
        (weights, metrics, _), samples = ft.ops.scan(
            epoch, first, ft.ops.random.split(task.key, self.num_epochs)
        )
        return weights, metrics, samples

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, dict[str, Any]]:
        return server_state, trees.divide_no_nan(*report)


@takes_options
def build_fed_pa(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    num_epochs: int = 5,
    burn_in_epochs: int = 0,
    burn_in_rounds: int = 0,
    shrinkage: float = 0.01,
    masked_mean: bool = False,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Clients sample their posteriors, one sample an epoch, and correct their deltas by the covariance.

    A client weighs by the examples of one epoch, and the metrics cover all epochs. They gain
    `model_delta_zeros_percent` and `model_delta_correction_l2_norm`, the distance to FedAvg's delta.
    `build_algorithm` describes the other options.

    Args:
        burn_in_epochs: The first epochs of each round, which give no sample.
        burn_in_rounds: The first rounds, which are those of FedAvg.
        shrinkage: ρ. At 0 the covariance is the identity.
        masked_mean: Whether to aggregate by `build_federated_mean_masked`.
    """
    check_integer("burn_in_rounds", burn_in_rounds, 0)
    if masked_mean:
        if options.get("model_aggregator") is not None:
            raise FedtypesValueError("`masked_mean` is an aggregator, so it excludes `model_aggregator`")
        options["model_aggregator"] = MaskedMeanFactory()
    rule = _FedPaRule(client_optimizer, num_epochs, burn_in_epochs, burn_in_rounds, shrinkage)
    return assemble(model, rule, optimizer_finalizer(server_optimizer), Options(**options), RESEARCH_NAMES)
