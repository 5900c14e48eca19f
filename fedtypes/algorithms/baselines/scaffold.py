"""SCAFFOLD (Karimireddy et al. 2020): control variates that correct each client's drift."""

from typing import Any, NamedTuple, Unpack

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
from fedtypes.learning import Model, ModelWeights, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer


class Control(NamedTuple):
    """A control variate, and the number of clients whose mean it is: on a client, 0 until it has trained."""

    variate: Any
    num_clients: Any


@attrs.frozen
class _ScaffoldRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.linear_optimizer)
    num_clients: int | None = attrs.field(validator=attrs.validators.optional(checks.integer_in(1)))

    def initial_client_state(self, model: Model) -> Any:
        return Control(trees.zeros_like(weights_type_from_model(model).trainable), np.int32(0))

    def initial_server_state(self, model: Model) -> Any:
        return self.initial_client_state(model)._replace(num_clients=np.int32(self.num_clients or 0))

    def message(self, server_state: Any, round_num: Any) -> Any:
        return server_state.variate

    def run(self, task: ClientTask) -> LocalResult:
        optimizer, own = self.client_optimizer, task.client_state
        correction = trees.subtract(task.message, own.variate)

        # The paper divides by steps × rate. A lone weight under a gradient of -1 travels just that far,
        # and it also gives the right divisor under momentum or a schedule.
        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            optimizer_state, trainable = optimizer.next(state[0], trainable, trees.add(gradients, correction))
            probe_state, distance = state[1]
            return (optimizer_state, optimizer.next(probe_state, distance, np.float32(-1))), trainable

        probe = optimizer.initialize(ft.TensorType(np.float32)), np.float32(0)
        result, (_, (_, distance)) = task.train(step, (task.optimizer_state(optimizer), probe))
        update = trees.subtract(task.weights.trainable, result.weights.trainable)
        change = trees.subtract(trees.divide_no_nan(update, distance), task.message)
        return result._replace(
            update=update,
            report=Control(change, 1 - own.num_clients),
            client_state=Control(trees.add(own.variate, change), np.int32(1)),
        )

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, dict[str, Any]]:
        known = server_state.num_clients
        count = known + report.num_clients if self.num_clients is None else known
        total = trees.add(trees.scale(server_state.variate, known), report.variate)
        return Control(trees.divide_no_nan(total, count), count), {}


@takes_options(client_weighting=ClientWeighting.UNIFORM)
def build_scaffold(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    num_clients: int | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Each local gradient gains `c - cᵢ`, the server's control variate less the client's own.

    `cᵢ` follows the paper's option II, which needs a `client_optimizer` that is linear in the gradient:
    SGD, with or without momentum. `next` takes and returns `client_states`. `c` is the mean of `cᵢ` over a
    population of `num_clients`, or without that number over the clients that have trained so far.
    `build_algorithm` describes the options.
    """
    rule = _ScaffoldRule(client_optimizer, num_clients)
    return build_algorithm(model, rule, server_optimizer, **options)
