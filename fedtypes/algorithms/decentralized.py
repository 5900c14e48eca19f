"""Decentralized SGD (Lian et al. 2017): every client has a model, and mixes it with its neighbours'."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.attacks import Attack
from fedtypes.algorithms.learner import Learner, adopt, shared_part
from fedtypes.algorithms.placement import at_server, first_key, initializer, member_type, next_key, unzipped
from fedtypes.algorithms.rounds.composition import weight_accessors
from fedtypes.algorithms.rounds.process import (
    LearningProcessOutput,
    StatefulLearningProcessOutput,
    check_client_states,
    field_names,
    require,
)
from fedtypes.algorithms.rounds.rules import ClientRule
from fedtypes.algorithms.rounds.weighting import ClientWeighting
from fedtypes.algorithms.topologies import Mixing, Topology
from fedtypes.core.checks import check_instance, check_integer
from fedtypes.core.errors import user_frames
from fedtypes.core.templates.processes import arguments_after_state, require_computation
from fedtypes.core.types.relations import check_assignable
from fedtypes.learning import Model, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer

_MIXING = ft.type_at_clients(Mixing._make(ft.TensorType(dtype, [None]) for dtype in (np.int32, np.float64)))


class DecentralizedProcess(ft.IterativeProcess):
    """A process in which every client keeps a state, and takes part in every round.

    The server only keeps count and watches: no client's model goes to it in `next`.

    Attributes:
        initialize: `( -> S@SERVER)`.
        next: From the state, the clients' data, their states and `topology.mixing(round_num)`, to the state,
            metrics and the clients' states.
        initialize_client: `( -> C)`, the first state of each client.
        observe: From the state and the clients' states, to the state and metrics. It is what an experimenter
            measures after a round, and no part of the protocol.
        get_model_weights: `(S -> W)`, the model as it was last observed.
        topology: Who gossips with whom.
    """

    def __init__(
        self,
        initialize_fn: ft.Computation,
        next_fn: ft.Computation,
        *,
        initialize_client: ft.Computation,
        observe: ft.Computation,
        get_model_weights: ft.Computation,
        topology: Topology,
    ) -> None:
        with user_frames:
            super().__init__(initialize_fn, next_fn)
            check_instance("topology", topology, Topology, "make one with `ft.algorithms.topologies`")
            takes, gives = arguments_after_state(self), next_fn.type_signature.result
            rule = "`next` must take the state, the clients' data, their states and their mixing"
            require(len(takes) == 3, rule, next_fn.type_signature.parameter)
            check_client_states(initialize_client, takes[1])
            check_assignable(takes[2], _MIXING, "`next` must take the clients' mixing last")
            _check_gives("next", gives, self.state_type, "metrics", takes[1])
            _check_takes("observe", observe, ft.StructType([self.state_type, takes[1]]))
            _check_gives("observe", observe.type_signature.result, self.state_type, "metrics")
            _check_takes("get_model_weights", get_model_weights, member_type(self.state_type))
            self.initialize_client, self.observe = initialize_client, observe
            self.get_model_weights, self.topology = get_model_weights, topology


def _check_takes(name: str, part: ft.Computation, argument: ft.Type) -> None:
    require_computation(name, part)
    parameter = part.type_signature.parameter
    require(
        parameter is not None and parameter.is_assignable_from(argument),
        f"`{name}` must take {argument}",
        parameter,
    )


def _check_gives(name: str, result: Any, *fields: ft.Type | str) -> None:
    """A field that is given as text may have any type."""
    fits = len(field_names(result)) == len(fields) and all(
        isinstance(wanted, str) or wanted.is_assignable_from(found) for wanted, found in zip(fields, result)
    )
    require(fits, f"`{name}` must return <{','.join(map(str, fields))}>", result)


@attrs.frozen
class ObserverState:
    """The mean of the clients' models when last observed, a random key, and the number of rounds so far."""

    global_model_weights: Any
    key: Any
    round_num: Any


def build_decentralized_sgd(
    model: Model,
    client_optimizer: Optimizer | ClientRule,
    topology: Topology,
    *,
    non_trainable: str = "average",
    seed: int = 0,
    client_settings: Mapping[str, Any] | None = None,
    client_learning_rate_fn: Callable[[Any], Any] | None = None,
    attack: Attack | None = None,
) -> DecentralizedProcess:
    """Each client trains its own copy of the model, and then takes a weighted mean with its neighbours.

    `observe` stores the mean model, and measures `consensus_distance`: the root mean square of the clients'
    distances from it, over the trainable weights. A client that is empty or not finite mixes the copy that
    it had before the round.

    Args:
        client_optimizer: Makes one pass over the data. Or a `ClientRule` that has no state and no message.
        non_trainable, seed, client_settings, client_learning_rate_fn: As in `build_algorithm`.
        attack: Likewise, if it needs nothing of the other clients.
    """
    check_integer("seed", seed)
    learner = Learner.of(
        model,
        client_optimizer,
        ClientWeighting.UNIFORM,
        non_trainable,
        client_settings=client_settings,
        client_learning_rate_fn=client_learning_rate_fn,
        attack=attack,
    )
    weights_type, data_type = weights_type_from_model(model), learner.data_type
    message = ft.numpy_computation(learner.message, np.int32)
    train = ft.numpy_computation(
        learner.trained, weights_type, data_type, np.uint64, message.type_signature.result
    )
    shared_type = train.type_signature.result.value

    def next_round(state: Any, client_data: Any, client_states: Any, mixing: Any) -> Any:
        key, now = next_key(state.key)
        sent = ft.federated_broadcast(ft.federated_map(message, state.round_num))
        trained = ft.federated_map(train, (client_states, client_data, ft.federated_split_key(now), sent))
        mixed = ft.federated_gossip(trained.value, mixing.neighbors, mixing.weights)
        metrics = ft.federated_map(
            learner.metrics, (ft.federated_sum(trained.sums), state.global_model_weights)
        )
        state = ObserverState(
            state.global_model_weights, key, ft.federated_map(lambda n: n + 1, state.round_num)
        )
        # What is never mixed goes around the map, which would copy it for each client.
        moved = ft.federated_map(
            lambda own, mean: structs.only(adopt(own, mean), mean), (client_states, mixed)
        )
        models = ft.federated_zip(structs.overlay(unzipped(client_states), unzipped(moved)))
        return StatefulLearningProcessOutput(at_server(state), at_server({"train": metrics}), models)

    def observe(state: Any, client_states: Any) -> Any:
        mean = ft.federated_mean(ft.federated_map(lambda own: shared_part(own, shared_type), client_states))
        squares = ft.federated_map(
            _squared_distance, (client_states.trainable, ft.federated_broadcast(mean.trainable))
        )
        distance = ft.federated_map(np.sqrt, ft.federated_mean(squares))
        weights = ft.federated_map(adopt, (state.global_model_weights, mean))
        state = ObserverState(weights, state.key, state.round_num)
        return LearningProcessOutput(at_server(state), at_server({"consensus_distance": distance}))

    initialize = initializer(lambda: ObserverState(model.initial_weights, first_key(seed, "clients"), 0))
    state_type, models_type = initialize.type_signature.result, ft.type_at_clients(weights_type)
    return DecentralizedProcess(
        initialize,
        ft.federated_computation(next_round, state_type, ft.type_at_clients(data_type), models_type, _MIXING),
        initialize_client=ft.numpy_computation(lambda: model.initial_weights),
        observe=ft.federated_computation(observe, state_type, models_type),
        get_model_weights=weight_accessors(state_type.member, weights_type)[0],
        topology=topology,
    )


def _squared_distance(a: Any, b: Any) -> Any:
    return np.square(trees.norm(trees.subtract(a, b)).astype(np.float64))
