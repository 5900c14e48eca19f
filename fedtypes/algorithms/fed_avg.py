"""Federated averaging (McMahan et al. 2017), with any optimizer at the server (Reddi et al. 2021)."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.algorithms.arguments import check_number, check_optimizer
from fedtypes.algorithms.assembly import (
    RESEARCH_NAMES,
    Options,
    assemble,
    build_algorithm,
    optimizer_finalizer,
    takes_options,
)
from fedtypes.algorithms.client_work import ClientWeighting, Weighting, build_client_work
from fedtypes.algorithms.parts import ClientWorkProcess
from fedtypes.algorithms.process import LearningProcess
from fedtypes.algorithms.rules import ClientRule, ClientTask, LocalResult
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer, build_sgdm

Schedule = float | Callable[[Any], Any]


@attrs.frozen
class FedAvgRule(ClientRule):
    """One step of the optimizer for each batch, from a fresh state in each round."""

    client_optimizer: Optimizer

    def __attrs_post_init__(self) -> None:
        check_optimizer("client_optimizer", self.client_optimizer)

    def run(self, task: ClientTask) -> LocalResult:
        return task.train(self.client_optimizer.next, task.optimizer_state(self.client_optimizer))[0]


def build_model_delta_client_work(
    model: Model, optimizer: Optimizer, client_weighting: Weighting = ClientWeighting.NUM_EXAMPLES
) -> ClientWorkProcess:
    """The client work of federated averaging, for `compose_learning_process`."""
    return build_client_work(model, FedAvgRule(optimizer), client_weighting)


@takes_options
def build_weighted_fed_avg(
    model: Model, client_optimizer: Optimizer, server_optimizer: Optimizer | None = None, **options: Any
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
    **options: Any,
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


@attrs.frozen
class _ScheduledRule(FedAvgRule):
    learning_rate_fn: Callable[[Any], Any]

    def message(self, server_state: Any, round_num: Any) -> Any:
        return ft.ops.asarray(self.learning_rate_fn(round_num), np.float32)

    def run(self, task: ClientTask) -> LocalResult:
        return FedAvgRule(self.client_optimizer.with_learning_rate(task.message)).run(task)


@takes_options
def build_weighted_fed_avg_with_optimizer_schedule(
    model: Model,
    client_learning_rate_fn: Schedule,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    *,
    server_learning_rate_fn: Schedule | None = None,
    **options: Any,
) -> LearningProcess:
    """Federated averaging whose rates are constants or functions of `state.round_num`, which starts at 0.

    The functions are traced, so they branch with `np.where`. A schedule replaces the rate of its optimizer,
    which is SGD by default.
    """
    client_rate = _to_function("client_learning_rate_fn", client_learning_rate_fn)
    rule = _ScheduledRule(build_sgdm() if client_optimizer is None else client_optimizer, client_rate)
    if server_learning_rate_fn is not None:
        server_learning_rate_fn = _to_function("server_learning_rate_fn", server_learning_rate_fn)
    finalizer = optimizer_finalizer(server_optimizer, server_learning_rate_fn)
    return assemble(model, rule, finalizer, Options(**options), RESEARCH_NAMES)


def _to_function(name: str, schedule: Schedule) -> Callable[[Any], Any]:
    if callable(schedule):
        return schedule
    check_number(name, schedule, "[0, inf)")
    return lambda round_num: schedule
