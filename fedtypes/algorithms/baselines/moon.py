"""MOON (Li, He and Song 2021): features are drawn to the server's model, and away from the client's last."""

from typing import Any, Unpack

import attrs
import numpy as np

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


def _cosine(a: Any, b: Any) -> Any:
    """One for each example. Norms count as at least 1e-8."""
    axes = tuple(range(1, a.ndim))
    first, second = (np.sqrt(np.maximum(np.sum(x * x, axes), 1e-16)) for x in (a, b))
    return np.sum(a * b, axes) / (first * second)


@attrs.frozen
class _MoonRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    contrastive_strength: float = attrs.field(validator=checks.number_in("[0, inf)"))
    temperature: float = attrs.field(validator=checks.number_in("(0, inf)"))
    layer: str | None

    def initial_client_state(self, model: Model) -> Any:
        return model.initial_weights

    def run(self, task: ClientTask) -> LocalResult:
        def contrast(weights: ModelWeights, batch: Any, forward: ft.learning.ForwardPass) -> Any:
            like_last, like_server = (
                _cosine(forward.features(self.layer), task.model.features(other, batch, self.layer))
                for other in (task.client_state, task.weights)
            )
            terms = np.logaddexp(0, (like_last - like_server) / self.temperature)
            return self.contrastive_strength * np.mean(terms)

        result, _ = task.train(self.client_optimizer, extra_loss=contrast)
        return result._replace(client_state=result.weights)


@takes_options
def build_moon(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    contrastive_strength: float = 1.0,
    temperature: float = 0.5,
    layer: str | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging with a contrastive loss on the input of `layer`, by default the last.

    A client keeps its last model, at first the initial one, so `next` takes and returns `client_states`. The
    paper's projection head belongs in the model, as two dense layers before the last. The reported loss
    leaves the contrastive term out. `build_algorithm` describes the options.
    """
    rule = _MoonRule(client_optimizer, contrastive_strength, temperature, layer)
    return build_algorithm(model, rule, server_optimizer, **options)
