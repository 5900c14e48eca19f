import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import ClientResult, aggregators
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import CLIENTS, MODEL, START, assert_weights, fed_avg_round, run

WEIGHTS = ft.learning.weights_type_from_model(MODEL)


def nothing():
    return ft.federated_value((), ft.SERVER)


STATELESS = ft.federated_computation(nothing)


def fed_avg_parts(**changes):
    return {
        "initial_model_weights_fn": ft.numpy_computation(lambda: MODEL.initial_weights),
        "model_weights_distributor": algorithms.build_broadcast_process(WEIGHTS),
        "client_work": algorithms.build_model_delta_client_work(MODEL, build_sgdm(0.1)),
        "model_update_aggregator": aggregators.MeanFactory().create(WEIGHTS.trainable, np.float32),
        "model_finalizer": algorithms.build_apply_optimizer_finalizer(build_sgdm(1.0), WEIGHTS),
        **changes,
    }


def test_fed_avg_from_its_parts():
    process = algorithms.compose_learning_process(*fed_avg_parts().values())
    assert_weights(process, run(process, CLIENTS)[0], fed_avg_round(START, 0.1))


def test_parts_of_ones_own_with_stateful_clients():
    @ft.federated_computation("<>@SERVER", "{float32}@CLIENTS", "{float32*}@CLIENTS", "{int32}@CLIENTS")
    def work(state, weights, data, client_states):
        visits = ft.federated_map(lambda n: n + 1, client_states)
        weight = ft.federated_map(lambda n: n.astype(np.float32), visits)
        result = ClientResult(ft.sequence_sum(data), weight, client_state=visits)
        return ft.MeasuredProcessOutput(state, result, {"visits": ft.federated_sum(visits)})

    @ft.federated_computation("<>@SERVER", "float32@SERVER", "float32@SERVER", "int32@SERVER")
    def finalize(state, weights, update, round_num):
        return ft.MeasuredProcessOutput(
            state, ft.federated_map(lambda w, u: w + u, (weights, update)), round_num
        )

    process = algorithms.compose_learning_process(
        ft.numpy_computation(lambda: 100.0),
        algorithms.build_broadcast_process(np.float32),
        algorithms.ClientWorkProcess(STATELESS, work, initialize_client=ft.numpy_computation(lambda: 0)),
        aggregators.MeanFactory().create(np.float32, np.float32),
        algorithms.FinalizerProcess(STATELESS, finalize),
    )
    state, metrics, visits = process.next(process.initialize(), [[1.0, 3.0], [8.0]], [2, 0])
    assert (process.get_model_weights(state), list(visits), metrics["train"]) == (105, [3, 1], {"visits": 4})
    assert metrics["finalizer"] == {"skipped": 0, "update_non_finite": 0, "measurements": 0}
    with pytest.raises(TypeError, match="initialize_client"):
        algorithms.ClientWorkProcess(STATELESS, work)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_update_aggregator": aggregators.MeanFactory()}, "factory.create"),
        (
            {"model_update_aggregator": aggregators.SumFactory().create("float32[5]")},
            "aggregator does not fit",
        ),
        (
            {"model_weights_distributor": algorithms.build_broadcast_process("int32")},
            "distributor does not fit",
        ),
        ({"client_work": algorithms.build_broadcast_process(WEIGHTS)}, "must be a ClientWorkProcess"),
        ({"initial_model_weights_fn": lambda: MODEL.initial_weights}, "must be a Computation"),
    ],
)
def test_parts_that_do_not_fit(changes, text):
    with pytest.raises(TypeError, match=text):
        algorithms.compose_learning_process(**fed_avg_parts(**changes))


def test_templates_check_placements():
    def keep(state, value):
        return ft.MeasuredProcessOutput(state, value, nothing())

    with pytest.raises(TypeError, match="the result of a DistributionProcess must be at CLIENTS"):
        algorithms.DistributionProcess(STATELESS, ft.federated_computation(keep, "<>@SERVER", "int32@SERVER"))


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (lambda state, data: (state, nothing()), "must return a LearningProcessOutput"),
        (lambda state, data: algorithms.LearningProcessOutput(state, data), "metrics must be at SERVER"),
        (
            lambda state, data: algorithms.LearningProcessOutput(state, nothing()),
            "`set_model_weights` must take",
        ),
    ],
)
def test_a_learning_process_checks_its_signatures(step, text):
    next_fn = ft.federated_computation(step, "<>@SERVER", "{int32*}@CLIENTS")
    getter = ft.numpy_computation(lambda state: state, "<>")
    with pytest.raises(TypeError, match=text):
        algorithms.LearningProcess(STATELESS, next_fn, getter, getter)
