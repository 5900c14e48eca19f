"""FedRep (Collins et al. 2021): clients share a body, and each has a head of its own."""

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
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _FedRepRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    head: tuple[str, ...]
    head_epochs: int = attrs.field(validator=checks.integer_in(1))

    def run(self, task: ClientTask) -> LocalResult:
        fitted, _ = task.train(self.client_optimizer, trainable=self.head, passes=self.head_epochs)
        return task.train(self.client_optimizer, weights=fitted.weights, frozen=self.head)[0]


@takes_options
def build_fed_rep(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    head: Iterable[str] | None = None,
    head_epochs: int = 1,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """A client trains its head under the frozen body, then the body under that head, and uploads the body.

    `head` has names of weights or layers, or globs, and is by default the last layer. Further
    `local_weights` train with the body. The training metrics are those of the body's pass. `next` takes and
    returns `client_states`. `build_algorithm` describes the options.
    """
    names = checks.head_of(model, head)
    options["local_weights"] = [*names, *model.match_weights(options.get("local_weights", ()))]
    rule = _FedRepRule(client_optimizer, names, head_epochs)
    return build_algorithm(model, rule, server_optimizer, **options)
