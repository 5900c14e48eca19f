import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.learning import layers, losses, optimizers

pytestmark = pytest.mark.usefixtures("evaluator")

BATCH = {"x": "float32[?,1]", "y": "float32[?,1]"}
MODEL = ft.learning.from_layers(
    [layers.Dense(1, kernel_initializer="zeros")], BATCH, losses.MeanSquaredError()
)
RATE = algorithms.create_reduce_lr_on_plateau(learning_rate=0.01)
COHORT = [ft.Dataset.range(5), ft.Dataset.range(0), ft.Dataset.range(2, 4)]


@ft.numpy_computation("int64*")
def preprocess(numbers):
    return numbers.map(lambda n: {"y": [1.0], "x": [n.astype(np.float32)]}).repeat().batch(2).take(3)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: algorithms.build_weighted_fed_avg_with_optimizer_schedule(MODEL, 0.01, **options),
        lambda **options: algorithms.build_adaptive_fed_avg(MODEL, RATE, RATE, **options),
    ],
    ids=["schedule", "adaptive"],
)
def test_a_round_preprocesses_as_its_caller_would(build, backend):
    inside, outside = build(dataset_preprocess_comp=preprocess), build()
    assert str(inside.next.type_signature.parameter[1]) == "{int64*}@CLIENTS"
    found = inside.next(inside.initialize(), COHORT)
    with ft.LocalExecutor(backend="numpy"):
        expected = outside.next(outside.initialize(), list(map(preprocess, COHORT)))
    compared = [(output.state.global_model_weights, output.metrics) for output in (found, expected)]
    ft.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), *compared)


def test_preprocessing_may_take_a_key_of_the_client_and_the_round():
    @ft.numpy_computation("int32", "uint64")
    def draw(count, key):
        def example(_, key):
            return {"x": [0.0], "y": ft.ops.random.uniform(key, [1])}

        return ft.Dataset.range(count).map(example, key=key).batch(2)

    process = algorithms.build_weighted_fed_avg(
        MODEL, optimizers.build_sgdm(0.0), dataset_preprocess_comp=draw, per_client=True
    )
    state, found = process.initialize(), set()
    for _ in range(2):
        state, metrics = process.next(state, [3, 3])
        found |= {float(client["loss"]) for client in metrics["train"]["per_client"]}
    assert len(found) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_preprocess_comp": lambda data: data}, "must be a Computation"),
        ({"dataset_preprocess_comp": ft.numpy_computation(np.negative, "int32")}, "into a sequence"),
        ({"dataset_preprocess_comp": ft.numpy_computation(lambda d: d, "int32*")}, "the model's batches"),
        ({"dataset_preprocess_comp": preprocess, "dp_sgd": algorithms.DPSGD(1.0, 1.0, 2)}, "how often"),
    ],
)
def test_preprocessing_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        algorithms.build_weighted_fed_avg(MODEL, optimizers.build_sgdm(0.1), **options)


def test_a_model_finalizes_the_sum_of_its_clients_metrics():
    batches = [{"x": np.zeros((n, 1), "f"), "y": np.full((n, 1), y, "f")} for n, y in ((1, 2), (3, 0))]
    sums = [MODEL.evaluate(MODEL.initial_weights, batch).metrics for batch in batches]
    assert MODEL.federated_output_computation(sums) == {"loss": 1, "num_examples": 4}
