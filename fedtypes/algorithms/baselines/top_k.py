"""Top-k sparsification with error feedback (Stich et al. 2018): what a client does not send, it keeps."""

from typing import Any, ClassVar, Unpack

import attrs

import fedtypes as ft
from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    LearningProcess,
    LocalResult,
    aggregators,
    build_algorithm,
    checks,
    takes_options,
)
from fedtypes.learning import Model, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _ErrorFeedbackRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    top_k: aggregators.TopKFactory
    supports_local_weights: ClassVar[bool] = False

    def initial_client_state(self, model: Model) -> Any:
        return ft.trees.zeros_like(weights_type_from_model(model).trainable)

    def run(self, task: ClientTask) -> LocalResult:
        result, _ = task.train(self.client_optimizer)
        owed = ft.trees.add(
            ft.trees.subtract(task.weights.trainable, result.weights.trainable), task.client_state
        )
        sent = self.top_k.sparsify(owed)
        return result._replace(update=sent, client_state=ft.trees.subtract(owed, sent))


@takes_options
def build_top_k_fed_avg(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    fraction: float,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging in which a client sends the largest `fraction` of each tensor of its update.

    It adds the rest to its next update, so `next` takes and returns `client_states`. By default the entries
    travel with their positions, as for `TopKFactory`. A `model_aggregator` of your own gets them among zeros.
    `build_algorithm` describes the options.
    """
    top_k = aggregators.TopKFactory(fraction)
    if options.get("model_aggregator") is None:
        options["model_aggregator"] = aggregators.MeanFactory(value_sum_factory=top_k)
    return build_algorithm(model, _ErrorFeedbackRule(client_optimizer, top_k), server_optimizer, **options)
