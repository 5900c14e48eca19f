"""Federated averaging whose rates change from round to round."""

from collections.abc import Callable
from typing import Any, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.algorithms.baselines.fed_avg import FedAvgRule
from fedtypes.algorithms.rounds.assembly import (
    RESEARCH_NAMES,
    Options,
    assemble,
    optimizer_finalizer,
    takes_options,
)
from fedtypes.algorithms.rounds.options import OptionsButRate
from fedtypes.algorithms.rounds.process import LearningProcess
from fedtypes.algorithms.rounds.rules import ClientTask, LocalResult
from fedtypes.core.checks import check_number
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer, build_sgdm

Schedule = float | Callable[[Any], Any]
Schedulable = Optimizer | Callable[[Any], Optimizer] | None


@attrs.frozen
class _MadeFromRate(Optimizer):
    """The optimizer that a function makes of a rate. Until it is given one, the rate is 1."""

    make: Callable[[Any], Optimizer]

    def initialize(self, weights_type: Any) -> Any:
        return self.make(1.0).initialize(weights_type)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        return self.make(1.0).next(state, weights, gradients)

    def with_learning_rate(self, learning_rate: Any) -> Optimizer:
        return self.make(learning_rate)


def to_schedulable(name: str, given: Any) -> Optimizer:
    """An optimizer whose rate can be replaced: from one, from a function of the rate, or SGD for None."""
    if given is None or callable(given):
        return _MadeFromRate(given or build_sgdm)
    if not hasattr(given, "with_learning_rate"):
        message = f"`{name}` must be an optimizer whose rate can change, found {given!r}"
        raise FedtypesTypeError(message, hint="pass a function from the rate to the optimizer")
    optimizer: Optimizer = given
    return optimizer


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
    client_optimizer: Schedulable = None,
    server_optimizer: Schedulable = None,
    *,
    server_learning_rate_fn: Schedule | None = None,
    **options: Unpack[OptionsButRate],
) -> LearningProcess:
    """Federated averaging whose rates are constants or functions of `state.round_num`, which starts at 0.

    The functions are traced, so they branch with `np.where`. A schedule replaces the rate of its optimizer,
    which is SGD by default and may also be given as a function of the rate. `build_algorithm` describes
    the options.
    """
    client_rate = _to_function("client_learning_rate_fn", client_learning_rate_fn)
    rule = _ScheduledRule(to_schedulable("client_optimizer", client_optimizer), client_rate)
    if server_learning_rate_fn is not None:
        server_learning_rate_fn = _to_function("server_learning_rate_fn", server_learning_rate_fn)
    finalizer = optimizer_finalizer(
        to_schedulable("server_optimizer", server_optimizer), server_learning_rate_fn
    )
    return assemble(model, rule, finalizer, Options(**options), RESEARCH_NAMES)


def _to_function(name: str, schedule: Schedule) -> Callable[[Any], Any]:
    if callable(schedule):
        return schedule
    check_number(name, schedule, "[0, inf)")
    return lambda round_num: schedule
