"""Ditto (Li et al. 2021): each client also trains a model of its own, which is pulled to the server's."""

from typing import Any, Unpack

import attrs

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
class _DittoRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    proximal_strength: float = attrs.field(validator=checks.number_in("[0, inf)"))
    personal_epochs: int = attrs.field(validator=checks.integer_in(1))

    def initial_client_state(self, model: Model) -> Any:
        return model.initial_weights

    def run(self, task: ClientTask) -> LocalResult:
        optimizer = self.client_optimizer

        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            distance = trees.subtract(trainable, task.weights.trainable)
            return optimizer.next(
                state, trainable, trees.add_scaled(gradients, distance, self.proximal_strength)
            )

        shared, _ = task.train(optimizer)
        personal, _ = task.train(
            step, task.optimizer_state(optimizer), weights=task.client_state, passes=self.personal_epochs
        )
        return shared._replace(client_state=personal.weights)

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        weights: ModelWeights = task.client_state
        return weights


@takes_options
def build_ditto(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    proximal_strength: float = 0.1,
    personal_epochs: int = 1,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging, beside which each client trains a personal model `v`, at first the initial one.

    Its gradient gains `proximal_strength·(v - w₀)`. The training metrics are those of the shared model.
    `next` takes and returns `client_states`. `build_algorithm` describes the options.
    """
    rule = _DittoRule(client_optimizer, proximal_strength, personal_epochs)
    return build_algorithm(model, rule, server_optimizer, **options)
