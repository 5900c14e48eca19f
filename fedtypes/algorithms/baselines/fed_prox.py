"""FedProx (Li et al. 2020): local training that is pulled back towards the server's weights."""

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
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _FedProxRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    proximal_strength: float = attrs.field(validator=checks.number_in("[0, inf)"))

    def run(self, task: ClientTask) -> LocalResult:
        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            pull = trees.scale(trees.subtract(trainable, task.weights.trainable), self.proximal_strength)
            return self.client_optimizer.next(state, trainable, trees.add(gradients, pull))

        return task.train(step, task.optimizer_state(self.client_optimizer))[0]


@takes_options
def build_weighted_fed_prox(
    model: Model,
    proximal_strength: float,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging in which each local gradient gains `proximal_strength·(w - w₀)`.

    The reported loss leaves that term out. `build_algorithm` describes the options.
    """
    return build_algorithm(
        model, _FedProxRule(client_optimizer, proximal_strength), server_optimizer, **options
    )
