"""FedNova (Wang et al. 2020): clients that take more steps do not pull the model their way."""

from typing import Any, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    LearningProcess,
    LocalResult,
    build_algorithm,
    checks,
    takes_options,
)
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _FedNovaRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.linear_optimizer)
    proximal_strength: float = attrs.field(validator=checks.number_in("[0, inf)"))

    def run(self, task: ClientTask) -> LocalResult:
        optimizer, strength, start = self.client_optimizer, self.proximal_strength, task.weights.trainable

        # The paper's `a` is the sum of the factors with which the gradients enter the update. So it is how
        # far a lone weight travels under a gradient of -1, over its first step. Each step starts from 0,
        # where weight decay has no part in it.
        def probe(state: Any, distance: Any) -> tuple[Any, Any]:
            state, move = optimizer.next(state, np.float64(0), strength * distance - 1)
            return state, distance + move

        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            if strength:
                gradients = trees.add_scaled(gradients, trees.subtract(trainable, start), strength)
            optimizer_state, trainable = optimizer.next(state[0], trainable, gradients)
            return (optimizer_state, probe(*state[1])), trainable

        at_rest = optimizer.initialize(ft.TensorType(np.float64)), np.float64(0)
        result, (_, (_, distance)) = task.train(step, (task.optimizer_state(optimizer), at_rest))
        first_step = probe(*at_rest)[1]
        a = ft.ops.divide_no_nan(distance, np.where(first_step > 0, first_step, distance)).astype(np.float32)
        update, weight = trees.subtract(start, result.weights.trainable), task.weight_of(result)
        return result._replace(update=trees.divide_no_nan(update, a), report=(weight * a, weight))

    def server_step(
        self, model: Model, server_state: Any, update: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, Any]:
        return server_state, trees.scale(update, ft.ops.divide_no_nan(*report))


@takes_options
def build_fed_nova(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    proximal_strength: float = 0.0,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Clients divide their updates by their effective steps, and the server multiplies the mean by theirs.

    With equal steps it is federated averaging. `client_optimizer` must be SGD, with or without momentum.
    `proximal_strength` adds FedProx's term. `build_algorithm` describes the options.
    """
    rule = _FedNovaRule(client_optimizer, proximal_strength)
    return build_algorithm(model, rule, server_optimizer, **options)
