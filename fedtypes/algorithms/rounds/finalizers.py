"""The server's step: an optimizer takes the aggregate as its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.algorithms import structs
from fedtypes.algorithms.placement import initializer, measured
from fedtypes.algorithms.rounds.parts import FinalizerProcess
from fedtypes.learning import ModelWeights
from fedtypes.learning.optimizers import Optimizer, check_optimizer


def apply_optimizer(optimizer: Optimizer, state: Any, weights: Any, update: Any) -> tuple[Any, ModelWeights]:
    """One step on the trainable weights. Those whose update is `()` stay as they are."""
    state, moved = optimizer.next(state, structs.only(weights.trainable, update), update)
    return state, ft.update_struct(weights, trainable=structs.overlay(weights.trainable, moved))


def build_apply_optimizer_finalizer(
    optimizer: Optimizer,
    model_weights_type: Any,
    update_type: Any = None,
    *,
    learning_rate_fn: Callable[[Any], Any] | None = None,
) -> FinalizerProcess:
    """The finalizer whose state is that of `optimizer`.

    Args:
        update_type: By default that of the trainable weights. It has `<>` for each weight to leave alone.
        learning_rate_fn: The rate for each round number, in place of the optimizer's own. The finalizer then
            takes `round_num`, and measures `learning_rate`.
    """
    check_optimizer("optimizer", optimizer)
    weights_type: Any = ft.to_type(model_weights_type)
    update_type = weights_type.trainable if update_type is None else ft.to_type(update_type)

    def step(state: Any, weights: Any, update: Any, round_num: Any = None) -> Any:
        if learning_rate_fn is None:
            return *apply_optimizer(optimizer, state, weights, update), ()
        rate = ft.ops.asarray(learning_rate_fn(round_num), np.float32)
        return *apply_optimizer(optimizer.with_learning_rate(rate), state, weights, update), {
            "learning_rate": rate
        }

    def finalize(state: Any, weights: Any, update: Any, round_num: Any = None) -> Any:
        arguments = state, weights, update, *([] if round_num is None else [round_num])
        return measured(*ft.federated_map(step, arguments))

    initialize = initializer(lambda: optimizer.initialize(update_type))
    members = [weights_type, update_type, *([] if learning_rate_fn is None else [np.int32])]
    types = initialize.type_signature.result, *map(ft.type_at_server, members)
    return FinalizerProcess(initialize, ft.federated_computation(finalize, *types))
