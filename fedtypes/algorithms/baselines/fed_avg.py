"""Federated averaging (McMahan et al. 2017), with any optimizer at the server (Reddi et al. 2021)."""

from typing import Unpack

import attrs

from fedtypes.algorithms.rounds.assembly import (
    build_algorithm,
    takes_options,
)
from fedtypes.algorithms.rounds.client_work import build_client_work
from fedtypes.algorithms.rounds.options import BuilderOptions, OptionsButWeighting
from fedtypes.algorithms.rounds.parts import ClientWorkProcess
from fedtypes.algorithms.rounds.process import LearningProcess
from fedtypes.algorithms.rounds.rules import ClientRule, ClientTask, LocalResult
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer, check_optimizer


@attrs.frozen
class FedAvgRule(ClientRule):
    """One step of the optimizer for each batch, from a fresh state in each round."""

    client_optimizer: Optimizer

    def __attrs_post_init__(self) -> None:
        check_optimizer("client_optimizer", self.client_optimizer)

    def run(self, task: ClientTask) -> LocalResult:
        return task.train(self.client_optimizer)[0]


def build_model_delta_client_work(
    model: Model, optimizer: Optimizer, client_weighting: Weighting = ClientWeighting.NUM_EXAMPLES
) -> ClientWorkProcess:
    """The client work of federated averaging, for `compose_learning_process`."""
    return build_client_work(model, FedAvgRule(optimizer), client_weighting)


@takes_options
def build_weighted_fed_avg(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Each client makes one pass over its data, and the server steps on the mean update by examples.

    Momentum, Adam or Yogi at the server gives FedAvgM, FedAdam or FedYogi. `build_algorithm` describes
    the options.
    """
    return build_algorithm(model, FedAvgRule(client_optimizer), server_optimizer, **options)


@takes_options
def build_unweighted_fed_avg(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    client_weighting: Weighting = ClientWeighting.UNIFORM,
    **options: Unpack[OptionsButWeighting],
) -> LearningProcess:
    """Federated averaging in which all clients count alike, as differential privacy needs.

    A client that is empty or not finite has weight 0. An aggregator that takes no weights gets its zeros.
    """
    if client_weighting != ClientWeighting.UNIFORM:
        hint = "use `build_weighted_fed_avg`"
        raise FedtypesValueError(f"an unweighted mean cannot weigh by {client_weighting!r}", hint=hint)
    return build_weighted_fed_avg(
        model, client_optimizer, server_optimizer, client_weighting=client_weighting, **options
    )
