"""FedSAM (Qu et al. 2022; Caldarola et al. 2022): local steps that seek flat minima."""

from typing import Any, Unpack

import attrs

import fedtypes as ft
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
class _FedSamRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    rho: float = attrs.field(validator=checks.number_in("[0, inf)"))

    def run(self, task: ClientTask) -> LocalResult:
        def on_batch(state: Any, weights: ModelWeights, batch: Any, key: Any) -> Any:
            output, slope = task.gradients(weights, batch, key)
            uphill = ft.trees.add_scaled(weights.trainable, slope, self.rho / (ft.trees.norm(slope) + 1e-12))
            _, gradients = task.gradients(ModelWeights(uphill, weights.non_trainable), batch, key)
            return *self.client_optimizer.next(state, weights.trainable, gradients), output

        return task.fold(on_batch, task.optimizer_state(self.client_optimizer))[0]


@takes_options
def build_fed_sam(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    rho: float = 0.1,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging in which each step at `w` takes the batch's gradient at `w + rho·g/‖g‖`.

    `g` is its gradient at `w`. That first pass gives the metrics and batch statistics, and both have the same
    dropout masks. `build_algorithm` describes the options.
    """
    return build_algorithm(model, _FedSamRule(client_optimizer, rho), server_optimizer, **options)
