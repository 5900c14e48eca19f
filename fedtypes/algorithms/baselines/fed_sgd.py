"""FedSGD (McMahan et al. 2017): one gradient from each client, and no local steps."""

from typing import Unpack

from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    LearningProcess,
    LocalResult,
    build_algorithm,
    takes_options,
)
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer, build_sgdm


class _FedSgdRule(ClientRule):
    supports_local_weights = False

    def run(self, task: ClientTask) -> LocalResult:
        return task.full_gradient()


@takes_options
def build_fed_sgd(
    model: Model, server_optimizer: Optimizer | None = None, **options: Unpack[BuilderOptions]
) -> LearningProcess:
    """The server steps on the gradient of the cohort's mean loss, by default with SGD at rate 0.1.

    `build_algorithm` describes the options.
    """
    optimizer = build_sgdm(0.1) if server_optimizer is None else server_optimizer
    return build_algorithm(model, _FedSgdRule(), optimizer, **options)
