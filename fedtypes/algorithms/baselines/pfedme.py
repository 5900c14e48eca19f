"""pFedMe (Dinh et al. 2020): the shared model follows personal ones that stay near it."""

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
class _PFedMeRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    proximal_strength: float = attrs.field(validator=checks.number_in("(0, inf)"))
    personal_learning_rate: float = attrs.field(validator=checks.number_in("(0, inf)"))
    personal_steps: int = attrs.field(validator=checks.integer_in(1))

    def initial_client_state(self, model: Model) -> Any:
        return {"weights": model.initial_weights, "has_trained": np.False_}

    def run(self, task: ClientTask) -> LocalResult:
        def on_batch(state: Any, weights: ModelWeights, batch: Any, key: Any) -> Any:
            def descend(personal: Any, key: Any) -> tuple[Any, Any]:
                output, gradients = task.gradients(ModelWeights(personal, weights.non_trainable), batch, key)
                distance = trees.subtract(personal, weights.trainable)
                gradients = trees.add_scaled(gradients, distance, self.proximal_strength)
                return trees.add_scaled(personal, gradients, -self.personal_learning_rate), output

            keys = ft.ops.random.split(key, self.personal_steps)
            personal, output = descend(state[1], keys[0])
            personal, _ = ft.ops.scan(lambda x, key: (descend(x, key)[0], ()), personal, keys[1:])
            pull = trees.scale(trees.subtract(weights.trainable, personal), self.proximal_strength)
            optimizer_state, trainable = self.client_optimizer.next(state[0], weights.trainable, pull)
            return (optimizer_state, personal), trainable, output

        first = task.optimizer_state(self.client_optimizer), task.weights.trainable
        result, (_, personal) = task.fold(on_batch, first)
        kept = ModelWeights(personal, result.weights.non_trainable)
        return result._replace(client_state={"weights": kept, "has_trained": np.True_})

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        kept = task.client_state
        weights: ModelWeights = trees.where(kept["has_trained"], kept["weights"], task.weights)
        return weights


@takes_options(client_weighting=ClientWeighting.UNIFORM)
def build_pfedme(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    proximal_strength: float = 15.0,
    personal_learning_rate: float = 0.01,
    personal_steps: int = 5,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """On each batch a personal model `θ` takes `personal_steps` on `f(θ) + proximal_strength·‖θ - w‖²/2`.

    Then `client_optimizer` moves `w` with the gradient `proximal_strength·(w - θ)`. Both start each round at
    the server's weights, and the paper's β is the server's rate. A client keeps its last `θ` as its personal
    model, so `next` takes and returns `client_states`. `build_algorithm` describes the options.
    """
    rule = _PFedMeRule(client_optimizer, proximal_strength, personal_learning_rate, personal_steps)
    return build_algorithm(model, rule, server_optimizer, **options)
