"""FedDyn (Acar et al. 2021): a linear term makes each client's optimum agree with the global one."""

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
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _FedDynRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    alpha: float = attrs.field(validator=checks.number_in("(0, inf)"))
    num_clients: int = attrs.field(validator=checks.integer_in(1))

    def initial_server_state(self, model: Model) -> Any:
        return trees.zeros_like(model.initial_weights.trainable)

    def initial_client_state(self, model: Model) -> Any:
        return trees.zeros_like(model.initial_weights.trainable)

    def message(self, server_state: Any, round_num: Any) -> Any:
        return ()

    def run(self, task: ClientTask) -> LocalResult:
        # `alpha·(w - w₀) - g` is `alpha·w - offset`, which reads one model less in each step.
        offset = trees.add_scaled(task.client_state, task.weights.trainable, self.alpha)

        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            pull = trees.subtract(trees.scale(trainable, self.alpha), offset)
            return self.client_optimizer.next(state, trainable, trees.add(gradients, pull))

        result, _ = task.train(step, task.optimizer_state(self.client_optimizer))
        update = trees.subtract(task.weights.trainable, result.weights.trainable)
        kept = trees.add_scaled(task.client_state, update, self.alpha)
        return result._replace(update=update, report=np.int32(1), client_state=kept)

    def server_step(
        self, model: Model, server_state: Any, update: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, Any]:
        ft.ops.check(report <= self.num_clients, "a cohort is larger than `num_clients`, the population")
        h = trees.add_scaled(server_state, update, self.alpha * report / self.num_clients)
        return h, trees.add_scaled(update, h, 1 / self.alpha)


@takes_options(client_weighting=ClientWeighting.UNIFORM)
def build_fed_dyn(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    alpha: float = 0.01,
    num_clients: int,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Each local gradient gains `alpha·(w - w₀) - g`, where a client keeps `g` and the server its mean.

    `num_clients` is the size of the population. `next` takes and returns `client_states`.
    `build_algorithm` describes the options.
    """
    checks.require(options["client_weighting"] == ClientWeighting.UNIFORM, "FedDyn weighs all clients alike")
    rule = _FedDynRule(client_optimizer, alpha, num_clients)
    return build_algorithm(model, rule, server_optimizer, **options)
