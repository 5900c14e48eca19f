"""What a personalized method has to beat: fine-tuning the shared model, and not sharing at all."""

from collections.abc import Iterable
from typing import Unpack

import attrs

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
class _LocalRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)

    def run(self, task: ClientTask) -> LocalResult:
        return task.train(self.client_optimizer)[0]


@attrs.frozen
class _FineTuningRule(_LocalRule):
    fine_tuning_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    fine_tuning_epochs: int = attrs.field(validator=checks.integer_in(1))
    fine_tuned: tuple[str, ...] | None

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        tuned, _ = task.train(
            self.fine_tuning_optimizer, trainable=self.fine_tuned, passes=self.fine_tuning_epochs
        )
        return tuned.weights


@takes_options
def build_fed_avg_with_fine_tuning(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    fine_tuning_optimizer: Optimizer | None = None,
    fine_tuning_epochs: int = 1,
    fine_tuned: Iterable[str] | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging, in which a client's personal model is the server's after training on its data.

    Clients keep nothing. `build_algorithm` describes the options.

    Args:
        fine_tuning_optimizer: By default `client_optimizer`, at its own rate.
        fine_tuning_epochs: How often it repeats the training of a round.
        fine_tuned: Names of weights or layers, or globs. By default all.
    """
    tuner = client_optimizer if fine_tuning_optimizer is None else fine_tuning_optimizer
    names = None if fine_tuned is None else model.match_weights(fine_tuned)
    rule = _FineTuningRule(client_optimizer, tuner, fine_tuning_epochs, names)
    return build_algorithm(model, rule, server_optimizer, **options)


@takes_options(local_weights=("*",))
def build_local_training(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Each client trains its own model alone, from the server's weights, and uploads nothing but metrics.

    `next` takes and returns `client_states`. `build_algorithm` describes the options. The server's
    optimizer and `model_aggregator` have nothing to do, and are taken so that any sweep can include it.
    """
    checks.require(tuple(options["local_weights"]) == ("*",), "in local training all weights are local")
    options["model_aggregator"] = None
    return build_algorithm(model, _LocalRule(client_optimizer), server_optimizer, **options)
