"""First-order Per-FedAvg (Fallah et al. 2020): a model that one step adapts to any client."""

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
class _PerFedAvgRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    personal_learning_rate: float = attrs.field(validator=checks.number_in("[0, inf)"))

    def run(self, task: ClientTask) -> LocalResult:
        # Batches come in pairs. The first leads to the adapted weights, and the second's gradient there
        # moves the weights that the pair began with.
        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            optimizer_state, before, is_second = state
            stepped = self.client_optimizer.next(optimizer_state, before, gradients)
            adapted = trees.add_scaled(before, gradients, -self.personal_learning_rate)
            kept = trees.where(is_second, stepped, (optimizer_state, before))
            return (*kept, ~is_second), trees.where(is_second, stepped[1], adapted)

        first = task.optimizer_state(self.client_optimizer), task.weights.trainable, np.False_
        result, state = task.train(step, first)
        first_batch = attrs.evolve(task, weights=result.weights, dataset=task.dataset.take(1), settings={})
        trainable = ft.ops.cond(
            state[2],
            lambda: first_batch.train(step, state)[0].weights.trainable,
            lambda: result.weights.trainable,
        )
        return result._replace(weights=ModelWeights(trainable, result.weights.non_trainable))

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        gradients = attrs.evolve(task, settings={}).full_gradient().update
        adapted = trees.add_scaled(task.weights.trainable, gradients, -self.personal_learning_rate)
        return ModelWeights(adapted, task.weights.non_trainable)


@takes_options(client_weighting=ClientWeighting.UNIFORM)
def build_per_fed_avg(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    personal_learning_rate: float = 0.01,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """A step takes two batches, and applies `∇f(w - personal_learning_rate·∇f(w; B₁); B₂)` at `w`.

    A last batch that is left over pairs with the first, and the setting `steps` counts batches. A client's
    personal model is the server's after one step at `personal_learning_rate` on all its training data.
    `build_algorithm` describes the options.
    """
    rule = _PerFedAvgRule(client_optimizer, personal_learning_rate)
    return build_algorithm(model, rule, server_optimizer, **options)
