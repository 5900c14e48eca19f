import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers
from tests.corpus import cases

LOSSES = {
    "mse": losses.MeanSquaredError(),
    "sparse_crossentropy": losses.SparseCategoricalCrossentropy(),
    "sparse_crossentropy_from_logits": losses.SparseCategoricalCrossentropy(from_logits=True),
}


def build_layer(layer, **arguments):
    return getattr(layers, layer)(**arguments)


@pytest.mark.parametrize("case", cases("learning"))
def test_training_follows_tff(case, backend):
    spec = case["model"]
    label_dtype = np.float32 if spec["loss"] == "mse" else np.int32
    clients = [
        [{"x": np.array(b["x"], spec["input_dtype"]), "y": np.array(b["y"], label_dtype)} for b in batches]
        for batches in case["clients"]
    ]
    batch_type = ft.tree_map(lambda x: ft.TensorType(x.dtype, [None, *x.shape[1:]]), clients[0][0])
    model = ft.learning.from_layers(
        [build_layer(**x) for x in spec["layers"]], batch_type, LOSSES[spec["loss"]]
    )
    params = {k: getattr(optimizers, f"build_{v['name']}")(**v["params"]) for k, v in case["params"].items()}
    process = getattr(ft.algorithms, f"build_{case['algorithm']}")(model, **params)
    start = ft.learning.ModelWeights(tuple(np.array(w, np.float32) for w in case["initial_weights"]), ())
    state = process.set_model_weights(process.initialize(), start)
    for expected in case["rounds"]:
        state, metrics = process.next(state, clients)
        assert metrics["train"]["num_examples"] == expected["num_examples"]
        assert metrics["train"]["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        for found, weight in zip(
            process.get_model_weights(state).trainable, expected["weights"], strict=True
        ):
            np.testing.assert_allclose(found, weight, rtol=1e-5, atol=5e-6)
