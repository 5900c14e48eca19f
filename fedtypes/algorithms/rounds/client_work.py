"""Client work from a rule: what the server sends, and how it adds up the clients' metrics and reports."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.aggregators import SumFactory
from fedtypes.algorithms.aggregators.factory import check_unweighted
from fedtypes.algorithms.attacks.attack import Attack, CohortAttack
from fedtypes.algorithms.attacks.roles import HOSTILE
from fedtypes.algorithms.placement import at_server, first_key, initializer, measured, named_fields, next_key
from fedtypes.algorithms.privacy.dp_sgd import DPSGD
from fedtypes.algorithms.rounds.client import Client
from fedtypes.algorithms.rounds.parts import ClientWorkProcess
from fedtypes.algorithms.rounds.rules import ClientRule, defines
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.checks import check_instance, check_integer
from fedtypes.learning import Model, weights_type_from_model


class ClientWorkState(NamedTuple):
    """What client work keeps at the server."""

    rule: Any
    key: Any
    metrics_aggregator: Any


class SteppingState(NamedTuple):
    """The same for a rule that has a `server_step`, to which it hands on the round's summed reports."""

    rule: Any
    key: Any
    metrics_aggregator: Any
    report: Any


def build_client_work(
    model: Model,
    rule: ClientRule,
    client_weighting: Weighting = ClientWeighting.NUM_EXAMPLES,
    *,
    non_trainable: str = "average",
    local_weights: Iterable[str] = (),
    metrics_aggregator: Any = None,
    seed: int = 0,
    per_client: bool = False,
    client_settings: Mapping[str, Any] | None = None,
    client_learning_rate_fn: Callable[[Any], Any] | None = None,
    attack: Attack | None = None,
    dp_sgd: DPSGD | None = None,
    dataset_preprocess_comp: ft.Computation | None = None,
) -> ClientWorkProcess:
    """Runs `rule` at each client. The options are those of `build_algorithm`.

    A client whose result is not finite gives zeros with weight 0, keeps its old state, and counts in no
    metric but `non_finite_clients`.
    """
    client = Client.of(
        model,
        rule,
        client_weighting,
        non_trainable,
        local_weights,
        client_settings=client_settings,
        client_learning_rate_fn=client_learning_rate_fn,
        attack=attack,
        dp_sgd=dp_sgd,
        dataset_preprocess_comp=dataset_preprocess_comp,
    )
    check_integer("seed", seed)
    check_instance("per_client", per_client, bool)
    metrics_aggregator = SumFactory() if metrics_aggregator is None else metrics_aggregator
    check_unweighted("metrics_aggregator", metrics_aggregator)

    weights_type, data_type = weights_type_from_model(model), client.data_type
    rule_state = ft.numpy_computation(lambda: rule.initial_server_state(model))
    message = ft.numpy_computation(client.message, rule_state.type_signature.result, np.int32)
    initialize_client = client.initializer()
    client_state_type = () if initialize_client is None else initialize_client.type_signature.result
    work_types = weights_type, data_type, np.uint64, message.type_signature.result, client_state_type
    work = ft.numpy_computation(client.work, *work_types)
    sums_type = work.type_signature.result[1]
    summer = metrics_aggregator.create(sums_type)
    steps = defines(rule, "server_step")

    def to_state(rule_state: Any, key: Any, summer_state: Any, report: Any) -> Any:
        state = ClientWorkState(rule_state, key, summer_state)
        return SteppingState(*state, report) if steps else state

    def client_work(
        state: Any,
        weights: Any,
        client_data: Any,
        round_num: Any,
        server_weights: Any,
        client_states: Any = None,
    ) -> Any:
        key, now = next_key(state.key)
        sent = ft.federated_broadcast(ft.federated_map(message, (state.rule, round_num)))
        kept = ft.federated_value((), ft.CLIENTS) if client_states is None else client_states
        result, sums = ft.federated_map(work, (weights, client_data, ft.federated_split_key(now), sent, kept))
        summed = summer.next(state.metrics_aggregator, sums)
        rule_state, metrics = ft.federated_map(client.conclude, (state.rule, summed.result, server_weights))
        if isinstance(attack, CohortAttack):
            is_hostile = client_data.settings[HOSTILE]
            update, more = attack._forge_together(result.update, result.update_weight, is_hostile)
            result = ft.federated_map(lambda own, update: own._replace(update=update), (result, update))
            metrics = at_server({**named_fields(metrics), **more})
        if per_client:
            each = ft.federated_collect(ft.federated_map(client.metrics, sums))
            metrics = {**named_fields(metrics), "per_client": each}
        return measured(to_state(rule_state, key, summed.state, summed.result["report"]), result, metrics)

    def first_state() -> Any:
        no_report = trees.zeros_like(sums_type["report"]) if steps else ()
        return to_state(rule_state(), first_key(seed, "clients"), summer.initialize(), no_report)

    initialize = initializer(first_state)
    types = [initialize.type_signature.result, *map(ft.type_at_clients, (weights_type, data_type))]
    types += map(ft.type_at_server, (np.int32, weights_type))
    if initialize_client is not None:
        types.append(ft.type_at_clients(client_state_type))
    update_type = work.type_signature.result[0].update
    keeps_nothing = structs.is_empty(rule_state.type_signature.result)
    process = ClientWorkProcess(
        initialize,
        ft.federated_computation(client_work, *types),
        initialize_client=initialize_client,
        learns_from_clients=not structs.is_empty(sums_type["report"]) and (steps or not keeps_nothing),
    )
    process._sees_cohort = isinstance(attack, CohortAttack)
    if steps:
        process._server_step = _server_step(client, types[0].member, update_type)
    if client.has_personal_weights:
        process._personalize = functools.partial(_personalize, client)
    process._example_mechanism = client.example_mechanism(*map(ft.to_type, work_types))
    return process


def _server_step(client: Client, state_type: ft.Type, update_type: ft.Type) -> ft.Computation:
    def server_step(state: SteppingState, update: Any, weights: Any) -> Any:
        rule_state, update = client.rule.server_step(client.model, state.rule, update, state.report, weights)
        return state._replace(rule=rule_state), update

    types = state_type, update_type, weights_type_from_model(client.model)
    computation: ft.Computation = ft.numpy_computation(server_step, *types)
    return computation


def _personalize(
    client: Client, state: Any, weights: Any, client_data: Any, round_num: Any, client_states: Any = None
) -> Any:
    # All get one key, so that a client's model does not depend on who else is scored.
    key = ft.federated_broadcast(state.key)
    message = ft.federated_broadcast(ft.federated_map(client.rule.message, (state.rule, round_num)))
    kept = ft.federated_value((), ft.CLIENTS) if client_states is None else client_states
    return ft.federated_map(client.personal_weights, (weights, client_data, key, message, kept))
