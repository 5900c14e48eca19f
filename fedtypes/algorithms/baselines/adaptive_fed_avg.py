"""Federated averaging whose two rates fall on plateaus (Charles and Konečný 2020)."""

import functools
from typing import Any, NoReturn, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.baselines.fed_avg import FedAvgRule
from fedtypes.algorithms.baselines.plateau import ReduceLROnPlateau
from fedtypes.algorithms.baselines.schedules import Schedulable, to_schedulable
from fedtypes.algorithms.placement import at_server, initializer, measured, named_fields
from fedtypes.algorithms.rounds.assembly import RESEARCH_NAMES, Options, assemble, takes_options
from fedtypes.algorithms.rounds.finalizers import apply_optimizer
from fedtypes.algorithms.rounds.options import BuilderOptions
from fedtypes.algorithms.rounds.parts import FinalizerProcess
from fedtypes.algorithms.rounds.process import LearningProcess, with_next
from fedtypes.algorithms.rounds.task import ClientTask, LocalResult, training_metrics
from fedtypes.core.checks import check_instance
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _AdaptiveRule(FedAvgRule):
    """Scores the data, trains on it, and gives the sum of the batch gradients."""

    callback: ReduceLROnPlateau

    def initial_server_state(self, model: Model) -> Any:
        return self.callback

    def message(self, server_state: Any, round_num: Any) -> Any:
        return server_state.learning_rate

    def with_learning_rate(self, learning_rate: Any) -> NoReturn:
        raise FedtypesValueError("`client_lr_callback` sets the clients' rate, so it can have no schedule")

    def run(self, task: ClientTask) -> LocalResult:
        optimizer = self.client_optimizer.with_learning_rate(task.message)

        def step(state: Any, trainable: Any, gradients: Any) -> tuple[Any, Any]:
            optimizer_state, trainable = optimizer.next(state[0], trainable, gradients)
            return (optimizer_state, trees.add(state[1], gradients)), trainable

        no_gradients = ft.tree_map(np.zeros_like, task.weights.trainable)
        result, (_, total) = task.train(step, (task.optimizer_state(optimizer), no_gradients))
        return result._replace(update=total, report=task.evaluate())

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, dict[str, Any]]:
        before = training_metrics(model, report)
        return server_state.update(before[self.callback.monitor]), {"before_training": before}


def _build_finalizer(
    optimizer: Optimizer, callback: ReduceLROnPlateau, weights_type: Any, update_type: Any, metrics_type: Any
) -> FinalizerProcess:
    def step(state: Any, weights: Any, update: Any, metric: Any) -> Any:
        at_rate = optimizer.with_learning_rate(state["lr_callback"].learning_rate)
        optimizer_state, weights = apply_optimizer(at_rate, state["optimizer"], weights, update)
        return {"optimizer": optimizer_state, "lr_callback": state["lr_callback"].update(metric)}, weights

    def finalize(state: Any, weights: Any, update: Any, train_metrics: Any) -> Any:
        metric = train_metrics.before_training[callback.monitor]
        return measured(*ft.federated_map(step, (state, weights, update, metric)))

    initialize = initializer(
        lambda: {"optimizer": optimizer.initialize(update_type), "lr_callback": callback}
    )
    types = (
        initialize.type_signature.result,
        *map(ft.type_at_server, (weights_type, update_type, metrics_type)),
    )
    return FinalizerProcess(initialize, ft.federated_computation(finalize, *types))


def _with_metrics_by_phase(process: LearningProcess) -> LearningProcess:
    def run_round(server_state: Any, federated_dataset: Any, *client_states: Any) -> Any:
        output = process.next(server_state, federated_dataset, *client_states)
        during = named_fields(output.metrics.train)
        before = during.pop("before_training")
        before = {**named_fields(before), "non_finite_clients": during["non_finite_clients"]}
        return output._replace(
            metrics={"before_training": at_server(before), "during_training": at_server(during)}
        )

    return with_next(process, ft.federated_computation(run_round, process.next.type_signature.parameter))


@takes_options
def build_adaptive_fed_avg(
    model: Model,
    client_lr_callback: ReduceLROnPlateau,
    server_lr_callback: ReduceLROnPlateau,
    client_optimizer: Schedulable = None,
    server_optimizer: Schedulable = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Clients upload the sum of their batch gradients, and both rates follow the metrics before training.

    Each callback, from `create_reduce_lr_on_plateau`, replaces the rate of its optimizer, which is SGD by
    default. They live on in `state.client_work.rule` and `state.finalizer["lr_callback"]`. The metrics are
    `before_training` and `during_training`. `build_algorithm` describes the options.
    """
    check_instance("model", model, Model)
    known = ["loss", *(metric.name for metric in model.metrics)]
    for side, callback in (("client", client_lr_callback), ("server", server_lr_callback)):
        check_instance(f"{side}_lr_callback", callback, ReduceLROnPlateau)
        if callback.monitor not in known:
            raise FedtypesValueError(
                f"cannot monitor {callback.monitor!r}", hint=f"the model measures {known}"
            )
    server_optimizer = to_schedulable("server_optimizer", server_optimizer)
    rule = _AdaptiveRule(to_schedulable("client_optimizer", client_optimizer), client_lr_callback)
    finalizer = functools.partial(_build_finalizer, server_optimizer, server_lr_callback)
    return _with_metrics_by_phase(assemble(model, rule, finalizer, Options(**options), RESEARCH_NAMES))
