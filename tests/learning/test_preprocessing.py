"""Layers in front of any model."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import from_layers, layers, losses, optimizers, with_preprocessing

RANDOM = np.random.default_rng(0)
BATCH = {"x": RANDOM.integers(256, size=(6, 2, 2, 1), dtype=np.uint8), "y": np.int32([0, 1, 2, 0, 1, 2])}
FLOATS = BATCH | {"x": BATCH["x"] / np.float32(255)}
LOSS = losses.SparseCategoricalCrossentropy(from_logits=True)


def native(input_type):
    return from_layers([layers.Flatten(), layers.Dense(4, "tanh"), layers.Dense(3)], input_type, LOSS)


def opaque(input_type):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3))
    return ft.learning.from_torch_module(module, input_type, LOSS, convert=False)


def wrapped(make, *more):
    return with_preprocessing([*more, layers.Rescaling(1 / 255)], ft.type_from_tensors(BATCH), make)


def assert_close(found, expected):
    for a, b in zip(ft.tree_leaves(found), ft.tree_leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize("make", [native, opaque])
def test_a_model_of_bytes_trains_as_the_same_of_floats(make):
    def trained(model, batch):
        process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.5))
        with ft.LocalExecutor(backend="numpy"):
            weights = process.get_model_weights(process.next(process.initialize(), [[batch, batch]]).state)
        return model.weights_by_name(weights), model.predict(weights, batch["x"])

    found, expected = trained(wrapped(make), BATCH), trained(make(ft.type_from_tensors(FLOATS)), FLOATS)
    assert found[0].keys() == expected[0].keys()
    assert_close(found, expected)


def test_an_extra_loss_gets_the_raw_batch_and_the_models_features():
    def gradients(model, batch):
        def extra(weights, batch, forward):
            return np.sum(forward.features() * model.features(model.initial_weights, batch))

        return model.loss_and_gradients(model.initial_weights, batch, extra_loss=extra)[1]

    assert_close(gradients(wrapped(native), BATCH), gradients(native(ft.type_from_tensors(FLOATS)), FLOATS))


def test_every_epoch_and_round_has_its_own_augmentation_and_evaluation_has_none():
    def forward(weights, batch, *, training, key):
        corners = batch["x"][:, 0, 0, 0]
        seen = weights.non_trainable[0]
        latest = np.concatenate([seen[1:], (corners @ np.float32(2.0 ** np.arange(12)))[None]])
        return ft.learning.ForwardOutput(corners[:, None] * weights.trainable[0], non_trainable=(latest,))

    def recorder(input_type):
        weights = ft.learning.ModelWeights((np.float32(1),), (np.zeros(6, np.float32),))
        return ft.learning.Model(weights, input_type, forward, losses.MeanSquaredError())

    batch = {"x": np.tile(np.float32([[[[0], [1]]]]), (12, 1, 1, 1)), "y": np.zeros((12, 1), np.float32)}
    model = with_preprocessing([layers.RandomFlip("horizontal")], ft.type_from_tensors(batch), recorder)
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.0))
    state = process.initialize()
    with ft.LocalExecutor(backend="numpy"):
        for _ in range(2):
            state, _ = process.next(state, [[batch] * 3])
    assert len(set(process.get_model_weights(state).non_trainable[0].round().tolist()) - {0, 4095}) == 6
    assert not model.predict(model.initial_weights, batch["x"]).any()


def test_preprocessing_has_no_weights():
    with pytest.raises(TypeError, match="no weights, found dense/kernel"):
        wrapped(native, layers.Dense(1))


def test_images_that_nothing_scales_bring_a_warning():
    with pytest.warns(ft.FedtypesWarning, match="the layer dense gets images as bytes"):
        native(ft.type_from_tensors(BATCH))
