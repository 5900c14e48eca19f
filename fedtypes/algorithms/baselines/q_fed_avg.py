"""q-FedAvg (Li et al. 2020): clients with a high loss count more, for a fairer model."""

from typing import Any, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    ClientWeighting,
    LearningProcess,
    LocalResult,
    build_algorithm,
    checks,
    takes_options,
)
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer, build_sgdm


@attrs.frozen
class _QFedAvgRule(ClientRule):
    client_optimizer: Optimizer
    q: float = attrs.field(validator=checks.number_in("[0, inf)"))

    supports_local_weights = False

    def initial_server_state(self, model: Model) -> Any:
        """The last round's mean of `loss**q`. Clients divide by it, so that updates stay within a float32."""
        return np.float64(1)

    def run(self, task: ClientTask) -> LocalResult:
        loss = task.model.finalize_metrics(task.evaluate())["loss"].astype(np.float64) + 1e-10
        result, _ = task.train(self.client_optimizer)
        update = trees.subtract(task.weights.trainable, result.weights.trainable)
        # Both of the paper's sums have the factor 1 / rate, which is left out here.
        _, rate = self.client_optimizer.next((), np.float64(0), np.float64(-1))
        curvature = ft.ops.divide_no_nan(np.square(trees.norm(update).astype(np.float64)), rate)
        emphasis, weight = loss**self.q / task.message, task.weight_of(result).astype(np.float64)
        h = emphasis * (self.q * curvature / loss + 1)
        return result._replace(
            update=trees.scale(update, emphasis), report=weight * np.stack([np.float64(1), emphasis, h])
        )

    def server_step(
        self, model: Model, server_state: Any, update: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, Any]:
        emphasis, h = (ft.ops.divide_no_nan(report[index], report[0]) for index in (1, 2))
        step = ft.tree_map(lambda x: ft.ops.divide_no_nan(x.astype(np.float64), h).astype(x.dtype), update)
        return server_state * np.where(emphasis > 0, emphasis, 1), step


@takes_options(client_weighting=ClientWeighting.UNIFORM)
def build_q_fed_avg(
    model: Model,
    client_learning_rate: float,
    server_optimizer: Optimizer | None = None,
    *,
    q: float = 1.0,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Clients run SGD, and count by their loss before training to the power `q`.

    The server's step shrinks with an estimate of the curvature, so a large `q` slows training. At `q = 0` it
    is unweighted federated averaging. `build_algorithm` describes the options.
    """
    rule = _QFedAvgRule(build_sgdm(client_learning_rate), q)
    return build_algorithm(model, rule, server_optimizer, **options)
