"""The variables of a frozen Keras layer are never uploaded, and running statistics still are."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import ModelWeights, losses, optimizers
from tests.learning.frameworks.keras.test_models import keras

BATCH = {"x": np.random.default_rng(0).normal(size=(4, 300)).astype("f"), "y": np.ones((4, 1), "f")}


@pytest.mark.parametrize("convert", [True, False])
def test_they_are_downloaded_once_and_used_as_they_are_set(convert):
    frozen = keras.layers.Dense(300, use_bias=False, trainable=False)
    stack = [keras.Input([300]), frozen, keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    source, batch_type = keras.Sequential(stack), ft.type_from_tensors(BATCH)
    model = ft.learning.from_keras_model(source, batch_type, losses.MeanSquaredError(), convert=convert)
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))
    traffic = ft.analyze_traffic(process.next)
    assert traffic.download_once == 300 * 300 * 4 and traffic.upload < 10_000

    trainable, (kernel, *statistics) = model.initial_weights
    for factor in (1, 2):
        weights = ModelWeights(trainable, (factor * kernel, *statistics))
        with ft.LocalExecutor(backend="numpy"):
            state, _ = process.next(process.set_model_weights(process.initialize(), weights), [[BATCH]])
        found, mean, _ = state.global_model_weights.non_trainable
        np.testing.assert_array_equal(found, factor * kernel)
        np.testing.assert_allclose(mean, 0.01 * (BATCH["x"] @ found).mean(0), atol=1e-5)
