import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import build_centralized_evaluation, build_fed_eval
from fedtypes.learning import layers, losses, metrics
from tests.algorithms.linear import CLIENTS, MODEL, SIZES, START, build_model, errors

LOSSES = [np.mean(np.concatenate([errors(START, batch) for batch in c]) ** 2) for c in CLIENTS]


@pytest.mark.parametrize(("weighting", "weights"), [("num_examples", SIZES), ("uniform", None)])
def test_federated_evaluation(weighting, weights, backend):
    model = build_model(layers.Dropout(0.5))  # Inference mode makes it the linear model.
    evaluate = build_fed_eval(model, client_weighting=weighting)
    expected = {"loss": np.average(LOSSES, 0, weights), "num_examples": 18}
    assert evaluate(MODEL.initial_weights, [*CLIENTS, []]) == pytest.approx(expected, rel=1e-5)
    assert evaluate(MODEL.initial_weights, []) == {"loss": 0, "num_examples": 0}


def test_evaluation_is_a_learning_process_with_metrics_for_each_client():
    process = build_fed_eval(MODEL, per_client=True)
    state = process.set_model_weights(process.initialize(), MODEL.initial_weights)
    each = list(process.next(state, CLIENTS).metrics["eval"]["per_client"])
    assert [client["loss"] for client in each] == pytest.approx(LOSSES, rel=1e-5)
    assert [client["num_examples"] for client in each] == SIZES


def test_centralized_evaluation(backend):
    zero = layers.Dense(1, kernel_initializer="zeros")
    batch_type = {"x": "float32[?,1]", "y": "float32[?,1]"}
    model = ft.learning.from_layers(
        [zero], batch_type, losses.MeanSquaredError(), [metrics.MeanSquaredError()]
    )
    data = ft.Dataset.from_tensor_slices({"x": np.ones((3, 1)), "y": np.float32([[1], [2], [0.5]])}).batch(2)
    evaluate = build_centralized_evaluation(model)
    assert evaluate(model.initial_weights, data) == {
        "loss": 1.75,
        "mean_squared_error": 1.75,
        "num_examples": 3,
    }
    assert str(evaluate.type_signature) == (
        "(<model_weights=<trainable=<float32[1,1],float32[1]>,non_trainable=<>>@SERVER,"
        "centralized_dataset=<x=float32[?,1],y=float32[?,1]>*@SERVER>"
        " -> <loss=float32,mean_squared_error=float32,num_examples=int64>@SERVER)"
    )
