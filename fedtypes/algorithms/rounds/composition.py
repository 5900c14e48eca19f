"""One round of learning from four parts: distribute, work at the clients, aggregate, finalize."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.aggregators.robust import TOO_FEW_CLIENTS
from fedtypes.algorithms.placement import at_server, initializer, member_type, named_fields, unzipped
from fedtypes.algorithms.privacy.dp_sgd import ExampleMechanism
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, mechanism_of
from fedtypes.algorithms.rounds.parts import ClientWorkProcess, DistributionProcess, FinalizerProcess
from fedtypes.algorithms.rounds.process import (
    LearningProcess,
    LearningProcessOutput,
    StatefulLearningProcessOutput,
    field_names,
    require,
)
from fedtypes.core.checks import check_instance
from fedtypes.core.errors import Code, FedtypesTypeError, error_prefix

_READS_METRICS = "the finalizer reads the training metrics"


@attrs.frozen
class LearningAlgorithmState:
    """The server's state: the model, the state of each part, and the number of rounds so far."""

    global_model_weights: Any
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any
    round_num: Any


def compose_learning_process(
    initial_model_weights_fn: ft.Computation,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: ft.AggregationProcess,
    model_finalizer: FinalizerProcess,
    *,
    parameter_names: tuple[str, str] = ("state", "client_data"),
) -> LearningProcess:
    """The learning process whose round runs these parts in order.

    If no client has any weight, or the aggregate is not finite, the model and the finalizer's state stay as
    they were, and `metrics["finalizer"]["skipped"]` is 1. Under differential privacy an empty round still
    takes its step, of noise alone. Non-trainable updates are averaged apart from aggregator and finalizer.

    Args:
        initial_model_weights_fn: `( -> W)`, unplaced.
        parameter_names: What `next` calls the state and the clients' data.
    """
    check_instance("initial_model_weights_fn", initial_model_weights_fn, ft.Computation)
    check_instance("model_weights_distributor", model_weights_distributor, DistributionProcess)
    check_instance("client_work", client_work, ClientWorkProcess)
    hint = "make one with `factory.create(value_type, weight_type)`"
    check_instance("model_update_aggregator", model_update_aggregator, ft.AggregationProcess, hint)
    check_instance("model_finalizer", model_finalizer, FinalizerProcess)
    signature = initial_model_weights_fn.type_signature
    require(signature.parameter is None, "`initial_model_weights_fn` must take no argument", signature)
    parts = _Parts(model_weights_distributor, client_work, model_update_aggregator, model_finalizer)
    mechanism = parts.mechanism()

    def first_state() -> LearningAlgorithmState:
        states = {name: part.initialize() for name, part in attrs.asdict(parts, recurse=False).items()}
        weights = ft.federated_eval(initial_model_weights_fn, ft.SERVER)
        return LearningAlgorithmState(weights, **states, round_num=0)

    initialize = initializer(first_state)
    state_type, takes = initialize.type_signature.result, _parameters(client_work)
    parameters = list(zip(parameter_names, (state_type, takes[2]), strict=True))
    if client_work.initialize_client is not None:
        parameters.append(("client_states", takes.client_states))
    process = LearningProcess(
        initialize,
        ft.federated_computation(parts.run_round, ft.StructType(parameters)),
        *weight_accessors(state_type.member, signature.result),
        initialize_client=client_work.initialize_client,
        mechanism=mechanism,
        personal_weights_fn=None if client_work._personalize is None else parts.get_personal_weights,
    )
    process._example_mechanism = parts.example_mechanism()
    return process


def weight_accessors(state_type: ft.Type, weights_type: ft.Type) -> tuple[Any, Any]:
    """`get_model_weights` and `set_model_weights` for a state with the field `global_model_weights`."""

    def get_model_weights(state: Any) -> Any:
        return state.global_model_weights

    def set_model_weights(state: Any, model_weights: Any) -> Any:
        return ft.update_struct(state, global_model_weights=model_weights)

    getter = ft.numpy_computation(get_model_weights, state_type)
    return getter, ft.numpy_computation(set_model_weights, state_type, weights_type)


@attrs.frozen
class _Parts:
    distributor: DistributionProcess
    client_work: ClientWorkProcess
    aggregator: ft.AggregationProcess
    finalizer: FinalizerProcess

    def run_round(self, state: Any, client_data: Any, client_states: Any = None) -> Any:
        weights, round_num = state.global_model_weights, state.round_num
        sent = _step("distributor", self.distributor, state.distributor, weights)
        extras = {"round_num": round_num, "server_weights": weights, "client_states": client_states}
        work = _step("client work", self.client_work, state.client_work, sent.result, client_data, **extras)
        update, weight, non_trainable_update, client_states = work.result
        mean = _step(
            "aggregator", self.aggregator, state.aggregator, update, *[weight] * self.aggregator.is_weighted
        )
        work_state, step = work.state, mean.result
        if self.client_work._server_step is not None:
            work_state, step = ft.federated_map(self.client_work._server_step, (work_state, step, weights))
        extras = {"round_num": round_num, "train_metrics": work.measurements}
        final = _step("finalizer", self.finalizer, state.finalizer, weights, step, **extras)

        new_weights = final.result
        if self._averages_non_trainable():
            average = ft.federated_mean(non_trainable_update, weight)
            new_weights = ft.federated_map(move_non_trainable, (new_weights, average))
        has_weight = at_server(True) if mechanism_of(self.aggregator) else _anyone_has(weight)
        has_weight = _unless_too_few(has_weight, mean.measurements)
        old, new = (weights, state.finalizer, work.state), (new_weights, final.state, work_state)
        (weights, finalizer_state, work_state), verdict = ft.federated_map(
            accept_step, (old, new, step, has_weight)
        )

        round_num = ft.federated_map(lambda n: n + 1, round_num)
        state = LearningAlgorithmState(
            weights, sent.state, work_state, mean.state, finalizer_state, round_num
        )
        finalizer_metrics = {**_named(verdict, "verdict"), **_named(final.measurements, "measurements")}
        metrics = {
            "train": work.measurements,
            "aggregator": mean.measurements,
            "finalizer": finalizer_metrics,
        }
        if distributor_metrics := _named(sent.measurements, "measurements"):
            metrics["distributor"] = distributor_metrics
        if self.client_work.initialize_client is None:
            return LearningProcessOutput(at_server(state), at_server(metrics))
        return StatefulLearningProcessOutput(at_server(state), at_server(metrics), client_states)

    def get_personal_weights(self, state: Any, client_data: Any, client_states: Any = None) -> Any:
        assert self.client_work._personalize is not None
        weights = ft.federated_broadcast(state.global_model_weights)
        kept = [] if client_states is None else [client_states]
        return self.client_work._personalize(state.client_work, weights, client_data, state.round_num, *kept)

    def _averages_non_trainable(self) -> bool:
        return not structs.is_empty(member_type(_output(self.client_work).result).non_trainable_update)

    def _finalizer_reads_metrics(self) -> bool:
        return "train_metrics" in field_names(_parameters(self.finalizer))

    def example_mechanism(self) -> ExampleMechanism | None:
        """That of the clients' DP-SGD, whose noise does not cover their metrics."""
        mechanism = self.client_work._example_mechanism
        if mechanism is None or not self._finalizer_reads_metrics():
            return mechanism
        return mechanism.with_flaw(_READS_METRICS)

    def mechanism(self) -> PrivacyMechanism | None:
        """That of the aggregator, with all that reaches the server by another way."""
        if (mechanism := mechanism_of(self.aggregator)) is None:
            return None
        if self._averages_non_trainable():
            message = "under differential privacy, non-trainable weights cannot be averaged without noise"
            hint = 'use `non_trainable="frozen"`, or a layer without them such as `GroupNormalization`'
            raise FedtypesTypeError(message, Code.PRIVACY, hint=hint)
        flaws = {
            "the client work learns from the clients without noise": self.client_work.learns_from_clients,
            "some clients' updates depend on those of others": self.client_work._sees_cohort,
            "clients carry a state from round to round": self.client_work.initialize_client is not None,
            _READS_METRICS: self._finalizer_reads_metrics(),
        }
        train_metrics = _paths("train", member_type(_output(self.client_work).measurements))
        return attrs.evolve(
            mechanism,
            uncovered=(*train_metrics, *(f"aggregator.{name}" for name in mechanism.uncovered)),
            flaws=(*mechanism.flaws, *(flaw for flaw, applies in flaws.items() if applies)),
        )


def _parameters(part: ft.MeasuredProcess) -> Any:
    return part.next.type_signature.parameter


def _output(part: ft.MeasuredProcess) -> Any:
    return part.next.type_signature.result


def _step(role: str, part: ft.MeasuredProcess, *args: Any, **offered: Any) -> Any:
    """Calls `part.next` with `args`, and with those of the offered values that it asks for by name."""
    wanted = field_names(_parameters(part))[len(args) :]
    with error_prefix(f"the {role} does not fit the other parts", FedtypesTypeError):
        return part.next(*args, **{name: value for name, value in offered.items() if name in wanted})


def _anyone_has(weight: Any) -> Any:
    # The sum is secure, so that it is no obstacle to a process whose every other sum is.
    count = ft.federated_secure_sum(ft.federated_map(lambda w: (w != 0).astype(np.int32), weight), 1)
    return ft.federated_map(lambda count: count > 0, count)


def is_robust(aggregator: ft.AggregationProcess) -> bool:
    """Whether it collects all values, or can report too few clients, as the robust ones that stream do."""
    intrinsics = {transfer.intrinsic for transfer in ft.analyze_traffic(aggregator.next).transfers}
    paths = _paths("", member_type(_output(aggregator).measurements))
    return "federated_collect" in intrinsics or any(path.endswith(f".{TOO_FEW_CLIENTS}") for path in paths)


def _unless_too_few(has_weight: Any, measurements: Any) -> Any:
    """False also where an aggregator, or one inside it, reports too few clients to give a result."""
    paths = _paths("", member_type(ft.type_from_tensors(measurements)))
    for index, path in enumerate(paths):
        if path.endswith(f".{TOO_FEW_CLIENTS}"):
            too_few = ft.tree_leaves(unzipped(at_server(measurements)))[index]
            has_weight = ft.federated_map(lambda has, too_few: has & (too_few == 0), (has_weight, too_few))
    return has_weight


def move_non_trainable(weights: Any, average: Any) -> Any:
    """`weights` after the mean of the clients' non-trainable updates, in their own dtypes."""

    def move(weight: Any, update: Any) -> Any:
        return weight if structs.is_empty(update) else structs.shifted(weight, -np.nan_to_num(update))

    return ft.update_struct(weights, non_trainable=ft.tree_map(move, weights.non_trainable, average))


def accept_step(old: Any, new: Any, update: Any, has_weight: Any) -> Any:
    """`new` if the update has weight and is finite, else `old`, and the metrics that say which."""
    is_finite = trees.all_finite(update)
    verdict = {"skipped": ~(has_weight & is_finite), "update_non_finite": has_weight & ~is_finite}
    return trees.where(verdict["skipped"], old, new), ft.tree_map(lambda x: x.astype(np.int32), verdict)


def _named(value: Any, fallback: str) -> dict[Any, Any]:
    """The fields of a placed struct by name, or else all of it under `fallback`."""
    type_ = member_type(ft.type_from_tensors(value))
    if isinstance(type_, ft.StructType) and all(field_names(type_)):
        return named_fields(at_server(value))
    return {fallback: value}


def _paths(path: str, type_: Any) -> Iterator[str]:
    if not isinstance(type_, ft.StructType):
        yield path
        return
    for index, (name, field) in enumerate(type_.items()):
        yield from _paths(f"{path}.{name}" if name else f"{path}[{index}]", field)
