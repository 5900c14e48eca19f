"""Federated averaging (McMahan et al. 2017) in one file, to read and to copy.

The local functions are plain NumPy, so they can be called and debugged on ordinary arrays.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.rounds.frozen import FrozenWeights
from fedtypes.algorithms.rounds.task import training_metrics
from fedtypes.core.graph.builder import is_tracing
from fedtypes.core.language.values import is_same
from fedtypes.learning import Model, ModelWeights, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer, build_sgdm, check_optimizer
from fedtypes.learning.weights import conform

__all__ = [
    "BroadcastMessage",
    "ClientOutput",
    "ClientProgress",
    "ServerState",
    "batch_client_update",
    "build_federated_averaging_process",
    "build_server_broadcast_message",
    "client_update",
    "server_update",
]


@attrs.frozen
class ServerState:
    """What the server keeps from round to round. `model` is its `ModelWeights`."""

    model: Any
    optimizer_state: Any
    round_num: Any


@attrs.frozen
class BroadcastMessage:
    """What the server sends to each client."""

    model_weights: Any
    round_num: Any


@attrs.frozen
class ClientProgress:
    """What a client carries from batch to batch."""

    weights: Any
    optimizer_state: Any
    metrics: Any
    key: Any


@attrs.frozen
class ClientOutput:
    """What a client sends back.

    Attributes:
        weights_delta: The change in the trainable weights.
        client_weight: Its weight in the mean: the number of examples.
        model_output: What the server adds up: the unfinalized metrics, `non_finite_clients`, and
            `non_trainable_delta`, the change in the other weights times `client_weight`. In a
            computation, it has `()` for each frozen one.
    """

    weights_delta: Any
    client_weight: Any
    model_output: Any


def build_server_broadcast_message(server_state: ServerState) -> BroadcastMessage:
    """The part of the server's state that clients need."""
    return BroadcastMessage(server_state.model, server_state.round_num)


def batch_client_update(
    model: Model, batch: Any, progress: ClientProgress, client_optimizer: Optimizer
) -> ClientProgress:
    """One step of the client's optimizer."""
    key, next_key = ft.ops.random.split(progress.key)
    output, gradients = model.loss_and_gradients(progress.weights, batch, key=key)
    state, trainable = client_optimizer.next(progress.optimizer_state, progress.weights.trainable, gradients)
    metrics = ft.tree_map(np.add, progress.metrics, output.metrics)
    return ClientProgress(ModelWeights(trainable, output.non_trainable), state, metrics, next_key)


def _dataset_reduce(dataset: Any, zero: Any, step: Callable[[Any, Any], Any]) -> Any:
    if isinstance(dataset, ft.Dataset):
        return dataset.reduce(zero, step)
    return functools.reduce(step, dataset, zero)


def client_update(
    model: Model,
    dataset: Any,
    server_message: BroadcastMessage,
    client_optimizer: Optimizer,
    key: Any = 0,
    reduce: Callable[..., Any] = _dataset_reduce,
) -> ClientOutput:
    """One pass over a dataset or a list of batches. A pass that is not finite gives zeros of weight 0."""
    start = server_message.model_weights
    optimizer_state = client_optimizer.initialize(weights_type_from_model(model).trainable)
    end = reduce(
        dataset,
        ClientProgress(start, optimizer_state, model.zero_metrics(), ft.ops.random.key(key)),
        lambda progress, batch: batch_client_update(model, batch, progress, client_optimizer),
    )
    delta = ModelWeights(
        ft.tree_map(_change, start.trainable, end.weights.trainable),
        ft.tree_map(_change_unless_frozen, start.non_trainable, end.weights.non_trainable),
    )
    is_finite = functools.reduce(np.logical_and, (np.all(np.isfinite(d)) for d in ft.tree_leaves(delta)))
    delta, metrics = ft.tree_map(lambda x: np.where(is_finite, x, 0), (delta, end.metrics))
    weight = metrics["num_examples"].astype(np.float32)
    model_output = {
        **metrics,
        "non_finite_clients": (~is_finite).astype(np.int32),
        "non_trainable_delta": ft.tree_map(lambda d: weight * d, delta.non_trainable),
    }
    return ClientOutput(delta.trainable, weight, model_output)


def _change(old: Any, new: Any) -> Any:
    return structs.difference(new, old, old.dtype if old.dtype.kind == "f" else np.float64)


def _change_unless_frozen(old: Any, new: Any) -> Any:
    return () if is_tracing() and is_same(old, new) else _change(old, new)


def server_update(
    model: Model,
    server_optimizer: Optimizer,
    server_state: ServerState,
    weights_delta: Any,
    non_trainable_delta: Any = None,
) -> ServerState:
    """Steps the optimizer with the negated mean delta as its gradient. Non-trainable weights bypass it."""

    def moved(old: Any, delta: Any) -> Any:
        return old if structs.is_empty(delta) else structs.shifted(old, delta)

    gradients = ft.tree_map(np.negative, weights_delta)
    state, trainable = server_optimizer.next(
        server_state.optimizer_state, server_state.model.trainable, gradients
    )
    others = server_state.model.non_trainable
    if non_trainable_delta is not None:
        others = ft.tree_map(moved, conform(others, model.initial_weights.non_trainable), non_trainable_delta)
    return ServerState(ModelWeights(trainable, others), state, server_state.round_num + 1)


def build_federated_averaging_process(
    model: Model,
    server_optimizer: Optimizer | None = None,
    client_optimizer: Optimizer | None = None,
    use_sequence_reduce: bool = False,
    *,
    seed: int = 0,
) -> ft.IterativeProcess:
    """A process whose `next(server_state, federated_dataset)` gives the next state and the round's metrics.

    Args:
        model: What to train.
        server_optimizer: By default SGD at 1.0, which takes the mean of the clients' weights.
        client_optimizer: By default SGD at 0.1.
        use_sequence_reduce: Whether the client's loop is `ft.sequence_reduce`, or else `dataset.reduce`
            inside one `ft.numpy_computation`. Both give the same weights.
        seed: Drives dropout and the like.
    """
    weights_type = weights_type_from_model(model)
    server = build_sgdm(1.0) if server_optimizer is None else server_optimizer
    client = build_sgdm(0.1) if client_optimizer is None else client_optimizer
    check_optimizer("server_optimizer", server)
    check_optimizer("client_optimizer", client)
    frozen = FrozenWeights.of(model)

    @ft.numpy_computation
    def initial_state() -> ServerState:
        return ServerState(model.initial_weights, server.initialize(weights_type.trainable), np.int32(0))

    @ft.numpy_computation
    def round_key(state: ServerState) -> Any:
        return ft.ops.random.fold_in(ft.ops.random.key(seed), state.round_num)

    def train(dataset: Any, message: BroadcastMessage, key: Any) -> ClientOutput:
        reduce = ft.sequence_reduce if use_sequence_reduce else _dataset_reduce
        return client_update(model, dataset, message, client, key, reduce)

    @ft.numpy_computation
    def finish_round(state: ServerState, weights_delta: Any, total_weight: Any, totals: Any) -> Any:
        others = ft.tree_map(lambda total: total / total_weight, totals["non_trainable_delta"])
        state = trees.where(
            total_weight > 0,
            server_update(model, server, state, weights_delta, others),
            ft.update_struct(state, round_num=state.round_num + 1),
        )
        return state, {**training_metrics(model, totals), "non_finite_clients": totals["non_finite_clients"]}

    @ft.federated_computation
    def initialize() -> Any:
        return ft.federated_eval(initial_state, ft.SERVER)

    def run_one_round(server_state: Any, federated_dataset: Any) -> Any:
        message = ft.federated_map(ft.numpy_computation(build_server_broadcast_message), server_state)
        keys = ft.federated_split_key(ft.federated_map(round_key, server_state))
        client_work = (ft.federated_computation if use_sequence_reduce else ft.numpy_computation)(train)
        outputs = ft.federated_map(client_work, (federated_dataset, frozen.broadcast(message), keys))

        weights_delta = ft.federated_mean(outputs.weights_delta, outputs.client_weight)
        total_weight, totals = ft.federated_sum(outputs.client_weight), ft.federated_sum(outputs.model_output)
        state, metrics = ft.federated_map(finish_round, (server_state, weights_delta, total_weight, totals))
        return state, metrics

    state_type = initialize.type_signature.result
    data_type = ft.type_at_clients(ft.SequenceType(model.input_type))
    next_round = ft.federated_computation(run_one_round, state_type, data_type)
    frozen.share_in(next_round)
    return ft.IterativeProcess(initialize, next_round)
