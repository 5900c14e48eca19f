"""MimeLite (Karimireddy et al. 2021): clients share an optimizer state that only the server advances."""

from typing import Any, Self, Unpack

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
from fedtypes.learning import Model, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _MimeLiteRule(ClientRule):
    base_optimizer: Optimizer = attrs.field(validator=checks.optimizer)

    supports_local_weights = False

    def initial_server_state(self, model: Model) -> Any:
        return self.base_optimizer.initialize(weights_type_from_model(model).trainable)

    def with_learning_rate(self, learning_rate: Any) -> Self:
        return attrs.evolve(self, base_optimizer=self.base_optimizer.with_learning_rate(learning_rate))

    def run(self, task: ClientTask) -> LocalResult:
        def step(_: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            return (), self.base_optimizer.next(task.message, trainable, gradients)[1]

        at_start = task.full_gradient()
        rows = at_start.metrics["num_examples"]
        return task.train(step, ())[0]._replace(report=(trees.scale(at_start.update, rows), rows))

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: Any
    ) -> tuple[Any, dict[str, Any]]:
        state, _ = self.base_optimizer.next(server_state, weights.trainable, trees.divide_no_nan(*report))
        return state, {}


@takes_options
def build_weighted_mime_lite(
    model: Model,
    base_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Every local step starts from the server's state of `base_optimizer`, and discards the new one.

    After the round that state takes one step, on the gradient of the cohort's mean loss at the round's first
    weights. `build_algorithm` describes the options.
    """
    return build_algorithm(model, _MimeLiteRule(base_optimizer), server_optimizer, **options)
