"""The metrics of a model in inference mode, on the clients' data or on the server's."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import check_unweighted
from fedtypes.algorithms.aggregators.secure import SecureSumFactory, sum_once
from fedtypes.algorithms.placement import at_server, initializer, named_fields
from fedtypes.algorithms.rounds.frozen import FrozenWeights
from fedtypes.algorithms.rounds.local_weights import LocalWeights
from fedtypes.algorithms.rounds.process import (
    LearningProcess,
    LearningProcessOutput,
    StatefulLearningProcessOutput,
)
from fedtypes.algorithms.rounds.task import evaluate_dataset
from fedtypes.algorithms.rounds.weighting import ClientWeighting
from fedtypes.core.checks import check_instance
from fedtypes.learning import Model, ModelWeights, weights_type_from_model


class EvaluationProcess(LearningProcess):
    """A learning process whose state is the model's weights, and whose metrics are under `eval`."""

    def __call__(self, model_weights: ModelWeights, client_data: Any, *client_states: Any) -> Any:
        """The metrics of `model_weights`, in one call. Local weights need the clients' states too."""
        return self.next(model_weights, client_data, *client_states).metrics["eval"]


def build_fed_eval(
    model: Model,
    *,
    client_weighting: ClientWeighting | str = ClientWeighting.NUM_EXAMPLES,
    per_client: bool = False,
    local_weights: Iterable[str] = (),
    metrics_aggregator: Any = None,
) -> EvaluationProcess:
    """Evaluation on the clients' data: `build_fed_eval(model)(weights, datasets)` gives the metrics.

    Args:
        client_weighting: `"num_examples"` gives the metrics of all data together. `"uniform"` gives the mean
            of the metrics of each client that has any data. `num_examples` is the total in both.
        per_client: Adds `per_client`, a dataset of each client's metrics in the cohort's order.
        local_weights: The same names as in training. Each client then uses its own, from its state.
        metrics_aggregator: A factory without a state for the sums; by default `SumFactory()`. If a
            `SecureSumFactory` has to cut a client's sum to its thresholds, the call raises.
    """
    report = _reporter(model, client_weighting, per_client, metrics_aggregator)
    weights_type = weights_type_from_model(model)
    local, frozen = LocalWeights.select(model, local_weights), FrozenWeights.of(model)

    def score(weights: Any, dataset: Any, client_state: Any = None) -> Any:
        weights = weights if client_state is None else local.personalize(weights, client_state)
        return evaluate_dataset(model, weights, dataset)

    def evaluate(state: Any, client_data: Any, client_states: Any = None) -> Any:
        kept = [] if client_states is None else [client_states]
        sums = ft.federated_map(score, (frozen.broadcast(state), client_data, *kept))
        output = state, at_server({"eval": report(sums)})
        return StatefulLearningProcessOutput(*output, *kept) if kept else LearningProcessOutput(*output)

    types = [ft.type_at_server(weights_type), ft.type_at_clients(ft.SequenceType(model.input_type))]
    initialize_client = ft.numpy_computation(local.initial_state) if local.names else None
    if initialize_client is not None:
        types.append(ft.type_at_clients(initialize_client.type_signature.result))
    process = EvaluationProcess(
        initializer(lambda: model.initial_weights),
        ft.federated_computation(evaluate, *types),
        ft.numpy_computation(lambda state: state, weights_type),
        ft.numpy_computation(lambda state, model_weights: model_weights, weights_type, weights_type),
        initialize_client=initialize_client,
    )
    frozen.share_in(process.next, process.set_model_weights)
    return process


def build_personal_eval(
    model: Model,
    process: LearningProcess,
    *,
    client_weighting: ClientWeighting | str = ClientWeighting.NUM_EXAMPLES,
    per_client: bool = False,
    metrics_aggregator: Any = None,
) -> ft.Computation:
    """Scores each client's personal model on its test data. The options are those of `build_fed_eval`.

    The computation takes the process's `state`, the `client_data` for training, `test_data`, and any
    `client_states`, and gives the metrics. `ft.simulation.PersonalModels` calls it for clients with ids.
    """
    check_instance("model", model, Model)
    check_instance("process", process, LearningProcess)
    report = _reporter(model, client_weighting, per_client, metrics_aggregator)
    takes: Any = process._personalization.type_signature.parameter
    test_type = ft.type_at_clients(ft.SequenceType(model.input_type))

    def personal_evaluation(state: Any, client_data: Any, test_data: Any, client_states: Any = None) -> Any:
        kept = [] if client_states is None else [client_states]
        weights = process.get_personal_weights(state, client_data, *kept)
        sums = ft.federated_map(lambda own, test: evaluate_dataset(model, own, test), (weights, test_data))
        return at_server(report(sums))

    computation: ft.Computation = ft.federated_computation(
        personal_evaluation, takes[0], takes[1], test_type, *list(takes)[2:]
    )
    FrozenWeights.of(model).share_in(computation)
    return computation


def _reporter(
    model: Model, client_weighting: ClientWeighting | str, per_client: bool, metrics_aggregator: Any
) -> Callable[[Any], Any]:
    """The function from the clients' unfinalized metrics to the metrics at the server."""
    if metrics_aggregator is not None:
        check_unweighted("metrics_aggregator", metrics_aggregator)
    add = ft.federated_sum if metrics_aggregator is None else functools.partial(_add, metrics_aggregator)
    is_uniform = ClientWeighting(client_weighting) is ClientWeighting.UNIFORM

    def report(sums: Any) -> Any:
        if is_uniform:
            metrics = _mean_over_clients(ft.federated_map(model.finalize_metrics, sums), add)
        else:
            metrics = ft.federated_map(model.finalize_metrics, add(sums))
        if per_client:
            each = ft.federated_collect(ft.federated_map(model.finalize_metrics, sums))
            metrics = {**named_fields(metrics), "per_client": each}
        return metrics

    return report


def _add(factory: Any, sums: Any) -> Any:
    def checked(total: Any, measurements: Any) -> Any:
        if isinstance(factory, SecureSumFactory):
            cut = measurements["secure_upper_clipped_count"] + measurements["secure_lower_clipped_count"]
            ft.ops.check(
                cut == 0, f"a client's sum of a metric is beyond the thresholds of {factory}: widen them"
            )
        return total

    output = sum_once(factory, "metrics_aggregator", sums)
    return ft.federated_map(checked, (output.result, output.measurements))


def _mean_over_clients(metrics: Any, add: Callable[[Any], Any]) -> Any:
    def to_terms(metrics: Any) -> Any:
        has_data = metrics["num_examples"] > 0
        floats = ft.tree_map(lambda x: x.astype(np.promote_types(x.dtype, np.float32)), metrics)
        return trees.zero_unless(has_data, floats), has_data.astype(np.int32), metrics["num_examples"]

    def to_means(total: Any, clients: Any, examples: Any) -> Any:
        return {**trees.divide_no_nan(total, clients), "num_examples": examples}

    return ft.federated_map(to_means, add(ft.federated_map(to_terms, metrics)))


def build_centralized_evaluation(model: Model) -> ft.Computation:
    """`(<model_weights=W@SERVER,centralized_dataset=B*@SERVER> -> metrics@SERVER)`, without clients."""

    def score(weights: Any, dataset: Any) -> Any:
        return model.finalize_metrics(evaluate_dataset(model, weights, dataset))

    def centralized_evaluation(model_weights: Any, centralized_dataset: Any) -> Any:
        return ft.federated_map(score, (model_weights, centralized_dataset))

    types = map(ft.type_at_server, (weights_type_from_model(model), ft.SequenceType(model.input_type)))
    computation: ft.Computation = ft.federated_computation(centralized_evaluation, *types)
    FrozenWeights.of(model).share_in(computation)
    return computation
