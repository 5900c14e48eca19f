"""SCAFFOLD (Karimireddy et al. 2020): control variates that correct each client's drift."""

from typing import Any, NamedTuple, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.baselines.fed_avg import FedAvgRule
from fedtypes.algorithms.rounds.assembly import build_algorithm, takes_options
from fedtypes.algorithms.rounds.options import OptionsButWeighting
from fedtypes.algorithms.rounds.process import LearningProcess
from fedtypes.algorithms.rounds.rules import ClientTask, LocalResult
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.checks import integer_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model, ModelWeights, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer


class Control(NamedTuple):
    """A control variate, and the number of clients whose mean it is: on a client, 0 until it has trained."""

    variate: Any
    num_clients: Any


@attrs.frozen
class _ScaffoldRule(FedAvgRule):
    num_clients: int | None = attrs.field(validator=attrs.validators.optional(integer_in(1)))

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


def _check_linear(optimizer: Optimizer) -> None:
    state = optimizer.initialize(ft.TensorType(np.float32))
    single, double = (optimizer.next(state, np.float32(0), np.float32(slope))[1] for slope in (1, 2))
    if not np.isclose(double, 2 * single, atol=0):
        message = "SCAFFOLD reads gradients off the weights, so its client steps must be linear in them"
        raise FedtypesValueError(message, hint="use `build_sgdm` on the clients; the server may use any")


@takes_options
def build_scaffold(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    num_clients: int | None = None,
    client_weighting: Weighting = ClientWeighting.UNIFORM,
    **options: Unpack[OptionsButWeighting],
) -> LearningProcess:
    """Each local gradient gains `c - cᵢ`, the server's control variate less the client's own.

    `cᵢ` follows the paper's option II, which needs a `client_optimizer` that is linear in the gradient:
    SGD, with or without momentum. `next` takes and returns `client_states`. `c` is the mean of `cᵢ` over a
    population of `num_clients`, or without that number over the clients that have trained so far.
    `build_algorithm` describes the options.
    """
    rule = _ScaffoldRule(client_optimizer, num_clients)
    _check_linear(client_optimizer)
    return build_algorithm(model, rule, server_optimizer, client_weighting=client_weighting, **options)
