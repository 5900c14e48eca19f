"""FedAsync, FedBuff and semi-synchronous averaging. They differ only in their servers."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.asynchronous.discounts import Discount, discount_computation
from fedtypes.algorithms.asynchronous.process import AsynchronousProcess
from fedtypes.algorithms.attacks import Attack
from fedtypes.algorithms.learner import Learner, Upload, adopt, shared_part
from fedtypes.algorithms.rounds.assembly import server_optimizer_or_default
from fedtypes.algorithms.rounds.composition import accept_step, move_non_trainable, weight_accessors
from fedtypes.algorithms.rounds.finalizers import apply_optimizer
from fedtypes.algorithms.rounds.frozen import FrozenWeights
from fedtypes.algorithms.rounds.rules import ClientRule
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.checks import check_integer, check_number
from fedtypes.learning import Model, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class ServerState:
    """The model, what the server keeps besides, the round's metrics so far, and the version."""

    global_model_weights: Any
    server: Any
    sums: Any
    round_num: Any


@attrs.frozen
class _Mixing:
    """The server that moves the model towards each client's."""

    rate: float

    def initialize(self, upload_type: Any) -> Any:
        return ()

    def receive(self, weights: Any, kept: Any, upload: Upload, discount: Any) -> tuple[Any, Any]:
        share = self.rate * discount * upload.weight
        own = shared_part(weights, upload.value)
        return adopt(weights, trees.add(own, trees.scale(trees.subtract(upload.value, own), share))), kept

    def step(self, weights: Any, kept: Any) -> tuple[Any, Any, dict[str, Any]]:
        return weights, kept, {}


@attrs.frozen
class _Buffering:
    """The server that adds up discounted updates, and steps on their mean."""

    optimizer: Optimizer

    def initialize(self, upload_type: Any) -> Any:
        return {
            "buffer": trees.zeros_like(upload_type.value),
            "weight": np.float32(0),
            "optimizer": self.optimizer.initialize(upload_type.value.trainable),
        }

    def receive(self, weights: Any, kept: Any, upload: Upload, discount: Any) -> tuple[Any, Any]:
        buffer = trees.add(kept["buffer"], trees.scale(upload.value, discount * upload.weight))
        return weights, {**kept, "buffer": buffer, "weight": kept["weight"] + upload.weight}

    def step(self, weights: Any, kept: Any) -> tuple[Any, Any, dict[str, Any]]:
        mean = trees.divide_no_nan(kept["buffer"], kept["weight"])
        state, moved = apply_optimizer(self.optimizer, kept["optimizer"], weights, mean.trainable)
        old, new = (weights, kept["optimizer"]), (move_non_trainable(moved, mean.non_trainable), state)
        (weights, state), verdict = accept_step(old, new, mean, kept["weight"] > 0)
        return weights, {**ft.tree_map(np.zeros_like, kept), "optimizer": state}, {"finalizer": verdict}


def build_fed_async(
    model: Model,
    client_optimizer: Optimizer | ClientRule,
    mixing_rate: float = 0.5,
    *,
    discount: Discount | None = None,
    max_staleness: int | None = None,
    non_trainable: str = "average",
    seed: int = 0,
    client_settings: Mapping[str, Any] | None = None,
    client_learning_rate_fn: Callable[[Any], Any] | None = None,
    attack: Attack | None = None,
) -> AsynchronousProcess:
    """FedAsync (Xie et al. 2019): each upload is a round, in which `w ← (1 - r)·w + r·w_client`.

    `r` is `mixing_rate · discount(staleness)`. `build_fed_buff` describes the other arguments.
    """
    check_number("mixing_rate", mixing_rate, "(0, 1]")
    learner = Learner.of(
        model,
        client_optimizer,
        ClientWeighting.UNIFORM,
        non_trainable,
        client_settings=client_settings,
        client_learning_rate_fn=client_learning_rate_fn,
        attack=attack,
    )
    timing = {"buffer_size": 1, "max_staleness": max_staleness}
    return _assemble(model, learner, learner.trained, _Mixing(mixing_rate), discount, seed=seed, **timing)


def build_fed_buff(
    model: Model,
    client_optimizer: Optimizer | ClientRule,
    server_optimizer: Optimizer | None = None,
    *,
    buffer_size: int = 10,
    discount: Discount | None = None,
    max_staleness: int | None = None,
    client_weighting: Weighting = ClientWeighting.UNIFORM,
    non_trainable: str = "average",
    seed: int = 0,
    client_settings: Mapping[str, Any] | None = None,
    client_learning_rate_fn: Callable[[Any], Any] | None = None,
    attack: Attack | None = None,
) -> AsynchronousProcess:
    """FedBuff (Nguyen et al. 2022): the server steps on the mean of `buffer_size` discounted updates.

    The sum is divided by the clients' weights without their discounts, so stale uploads make a shorter step.

    Args:
        client_optimizer: Makes one pass over the data. Or a `ClientRule` that has no state and no message.
        server_optimizer: By default SGD at rate 1.
        discount: A function of the staleness, by default `PolynomialDiscount(0.5)`.
        max_staleness: An upload that is staler is discarded, and takes no place in the buffer.
        client_weighting, non_trainable, seed, client_settings: As in `build_algorithm`.
        attack: Likewise, if it needs nothing of the other clients.
        client_learning_rate_fn: The clients' rate, from the version that they start from.
    """
    check_integer("buffer_size", buffer_size, 1)
    learner = Learner.of(
        model,
        client_optimizer,
        client_weighting,
        non_trainable,
        client_settings=client_settings,
        client_learning_rate_fn=client_learning_rate_fn,
        attack=attack,
    )
    server = _Buffering(server_optimizer_or_default(server_optimizer))
    timing = {"buffer_size": buffer_size, "max_staleness": max_staleness}
    return _assemble(model, learner, learner.update, server, discount, seed=seed, **timing)


def build_semi_sync(
    model: Model,
    client_optimizer: Optimizer | ClientRule,
    server_optimizer: Optimizer | None = None,
    *,
    quorum: float = 0.8,
    discount: Discount | None = None,
    max_staleness: int | None = None,
    client_weighting: Weighting = ClientWeighting.NUM_EXAMPLES,
    non_trainable: str = "average",
    seed: int = 0,
    client_settings: Mapping[str, Any] | None = None,
    client_learning_rate_fn: Callable[[Any], Any] | None = None,
    attack: Attack | None = None,
) -> AsynchronousProcess:
    """Federated averaging whose round ends when the share `quorum` of its cohort has replied.

    A late reply is discounted, and joins the round in which it arrives. `build_fed_buff` describes the
    server's step and the other arguments.
    """
    check_number("quorum", quorum, "(0, 1]")
    learner = Learner.of(
        model,
        client_optimizer,
        client_weighting,
        non_trainable,
        client_settings=client_settings,
        client_learning_rate_fn=client_learning_rate_fn,
        attack=attack,
    )
    server = _Buffering(server_optimizer_or_default(server_optimizer))
    timing = {"quorum": quorum, "max_staleness": max_staleness}
    return _assemble(model, learner, learner.update, server, discount, seed=seed, **timing)


def _assemble(
    model: Model,
    learner: Learner,
    train: Callable[..., Upload],
    server: _Mixing | _Buffering,
    discount: Discount | None,
    **options: Any,
) -> AsynchronousProcess:
    weights_type, factor = weights_type_from_model(model), discount_computation(discount)

    def message(weights: Any, version: Any) -> Any:
        return (weights, learner.message(version)) if learner.has_schedule else weights

    def train_at_rate(message: Any, dataset: Any, key: Any) -> Upload:
        return train(message[0], dataset, key, message[1])

    message_type = ft.numpy_computation(message, weights_type, np.int32).type_signature.result
    work = ft.numpy_computation(
        train_at_rate if learner.has_schedule else train, message_type, learner.data_type, np.uint64
    )
    upload_type = work.type_signature.result

    @ft.numpy_computation
    def initialize() -> ServerState:
        kept = server.initialize(upload_type)
        return ServerState(model.initial_weights, kept, trees.zeros_like(upload_type.sums), np.int32(0))

    def receive(state: ServerState, upload: Upload, staleness: Any) -> ServerState:
        weights, kept = server.receive(state.global_model_weights, state.server, upload, factor(staleness))
        return ServerState(weights, kept, trees.add(state.sums, upload.sums), state.round_num)

    def step(state: ServerState) -> Any:
        weights, kept, metrics = server.step(state.global_model_weights, state.server)
        after = ServerState(weights, kept, ft.tree_map(np.zeros_like, state.sums), state.round_num + 1)
        return after, {"train": learner.metrics(state.sums, state.global_model_weights), **metrics}

    state_type = initialize.type_signature.result
    get_model_weights, set_model_weights = weight_accessors(state_type, weights_type)
    send = ft.numpy_computation(
        lambda state: message(state.global_model_weights, state.round_num), state_type
    )
    process = AsynchronousProcess(
        initialize,
        send if learner.has_schedule else get_model_weights,
        work,
        ft.numpy_computation(receive, state_type, upload_type, np.int32),
        ft.numpy_computation(step, state_type),
        get_model_weights=get_model_weights,
        set_model_weights=set_model_weights,
        **options,
    )
    frozen = FrozenWeights.of(model, upload_type.value.non_trainable)
    frozen.share_in(set_model_weights, work, process.receive, process.step)
    process.exchange = process._place_parts(frozen.broadcast)
    return process
