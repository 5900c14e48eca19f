"""Gradients through the local training of a built model."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import ModelWeights, layers, losses, optimizers

RNG = np.random.default_rng(0)
# The last feature is 0, and so are the gradients and the second moments of its weights.
CLIENTS = [
    ft.Dataset.from_tensor_slices(
        {"x": np.float32(RNG.normal(size=(n, 3)) * [1, 1, 0]), "y": np.arange(n, dtype="i") % 2}
    ).batch(4)
    for n in (6, 3, 0)
]
MODEL = ft.learning.from_layers(
    [layers.Dense(6, activation="tanh"), layers.Dense(2)],
    CLIENTS[0].element_type,
    losses.SparseCategoricalCrossentropy(from_logits=True),
)
DATA = ft.type_at_clients(CLIENTS[0].type_signature)
WEIGHTS = ft.type_at_server(ft.type_from_tensors(MODEL.initial_weights))


def mean_loss(weights, dataset):
    def add(sums, batch):
        return sums[0] + MODEL.evaluate(weights, batch, training=False).loss, sums[1] + 1

    total, batches = dataset.reduce((0.0, 0.0), add)
    return total / batches, batches


def assert_slopes(function, point, types):
    """Along a random direction for each leaf in turn, since float32 is too coarse for single elements."""
    plain = ft.federated_computation(function, *types)
    slope = ft.federated_computation(lambda x, data: ft.grad(plain)(x, data), *types)
    leaves, rng = ft.tree_leaves(point), np.random.default_rng(0)
    with ft.LocalExecutor(backend="numpy"):
        for i, found in enumerate(ft.tree_leaves(slope(point, CLIENTS))):
            step = 3e-4 * rng.choice([-1, 1], np.shape(found))
            moved = ([*leaves[:i], np.float32(leaves[i] + x), *leaves[i + 1 :]] for x in (step, -step))
            above, below = (plain(ft.pack_sequence_as(point, x), CLIENTS) for x in moved)
            np.testing.assert_allclose(np.sum(found * step), (above - below) / 2, rtol=0.02, atol=2e-7)


@pytest.mark.parametrize("build", [optimizers.build_sgdm, optimizers.build_adam, optimizers.build_rmsprop])
def test_an_initialization_and_a_rate(build):
    def adapted_loss(trainable, rate, dataset):
        optimizer = build(rate)

        def step(state, batch):
            _, gradients = MODEL.loss_and_gradients(ModelWeights(state[1], ()), batch)
            return optimizer.next(*state, gradients)

        first = optimizer.initialize(ft.type_from_tensors(trainable)), trainable
        return mean_loss(ModelWeights(dataset.reduce(first, step)[1], ()), dataset)

    def function(parameters, data):
        return ft.federated_mean(*ft.federated_map(adapted_loss, (*ft.federated_broadcast(parameters), data)))

    point = MODEL.initial_weights.trainable, np.float32(0.05)
    assert_slopes(function, point, (ft.type_at_server(ft.type_from_tensors(point)), DATA))


def after_a_round(weights, data, **options):
    process = ft.algorithms.build_weighted_fed_avg(MODEL, optimizers.build_sgdm(0.1), **options)
    first = ft.federated_map(process.set_model_weights, (process.initialize(), weights))
    return ft.federated_map(process.get_model_weights, process.next(first, data).state)


def slope_of_a_round(**options):
    def function(weights, data):
        return ft.federated_map(ft.trees.norm, after_a_round(weights, data, **options))

    return ft.federated_computation(lambda weights, data: ft.grad(function)(weights, data), WEIGHTS, DATA)


def test_a_round_of_a_built_algorithm():
    def function(weights, data):
        trained = ft.federated_broadcast(after_a_round(weights, data))
        return ft.federated_mean(*ft.federated_map(mean_loss, (trained, data)))

    assert_slopes(function, MODEL.initial_weights, (WEIGHTS, DATA))


@pytest.mark.filterwarnings("ignore::fedtypes.FedtypesWarning")
def test_a_client_that_diverges_adds_nothing_to_the_gradient_of_a_round():
    slope, broken = slope_of_a_round(), CLIENTS[0].map(lambda batch: {**batch, "x": batch["x"] * np.nan})
    with ft.LocalExecutor(backend="numpy"):
        found, expected = (slope(MODEL.initial_weights, data) for data in ([*CLIENTS, broken], CLIENTS))
    np.testing.assert_array_equal(ft.trees.to_vector(found), ft.trees.to_vector(expected))
    assert ft.trees.all_finite(found)


def test_a_gradient_through_dp_sgd_warns_that_it_has_no_noise():
    with pytest.warns(ft.FedtypesWarning, match="FT402.*has no noise"):
        slope_of_a_round(dp_sgd=ft.algorithms.DPSGD(1.0, 1.0, 4))


def test_clipping_an_update_of_zeros():
    slope = ft.grad(lambda x: np.sum(ft.ops.clip_by_global_norm([x], 1.0)[0][0]))
    assert slope(np.zeros(2, np.float32)).tolist() == [1, 1]
