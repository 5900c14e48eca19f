"""DP-SGD's steps, against plain NumPy, and the rules under which its epsilon holds."""

import attrs
import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.algorithms.privacy import dp_sgd
from fedtypes.learning import layers, losses, optimizers

SGD = optimizers.build_sgdm(1.0)


def regression(width=2, penalty=0.0):
    """An example's loss is `(x·w − y)²/2`, from weights of 1 if there is a penalty and otherwise of 0."""

    def forward(weights, batch, *, training, key):
        regularizer = penalty * np.sum(weights.trainable**2) / 2 if penalty else None
        return ft.learning.ForwardOutput(batch["x"] @ weights.trainable, penalty=regularizer)

    batch = {"x": f"float32[?,{width}]", "y": "float32[?]"}
    start = np.full(width, bool(penalty), np.float32)
    return ft.learning.Model(start, batch, forward, lambda y, prediction: (prediction - y) ** 2 / 2)


def batch_of(x, y):
    return {"x": np.float32(x), "y": np.float32(y)}


def trained(process, *cohorts):
    state = process.initialize()
    for cohort in cohorts:
        state, metrics = process.next(state, cohort)
    return np.asarray(process.get_model_weights(state).trainable), metrics["train"]


def test_the_worked_values(backend):
    process = algorithms.build_weighted_fed_avg(regression(), SGD, dp_sgd=algorithms.DPSGD(0, 1, 4))
    weights, metrics = trained(process, [[batch_of([[3, 4], [0.3, 0.4]], [-1, -1])]])
    np.testing.assert_allclose(weights, [-0.225, -0.3], 1e-6)
    assert (metrics["loss"], metrics["num_examples"]) == (0.5, 4)


@pytest.mark.parametrize("in_microbatches", [False, True])
def test_ragged_clients_with_a_regularizer_and_a_proximal_term(backend, in_microbatches, monkeypatch):
    if in_microbatches:
        monkeypatch.setattr(dp_sgd, "_MOST_ELEMENTS", 6)
    rng = np.random.default_rng(0)
    sizes = [[20, 0, 3], [1], [], [7, 25]]
    clients = [[batch_of(rng.normal(size=(n, 2)), rng.normal(size=n)) for n in own] for own in sizes]
    process = algorithms.build_weighted_fed_prox(
        regression(penalty=0.3), 0.2, optimizers.build_sgdm(0.5), dp_sgd=algorithms.DPSGD(0, 0.7, 16)
    )

    def local(start, batches):
        w = start
        for x, y in (batch.values() for batch in batches):
            each = x * (x @ w - y)[:, None]
            clipped = each * 0.7 / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 0.7)
            w = w - 0.5 * (clipped.sum(0) / 16 + 0.3 * w + 0.2 * (w - start))
        return w

    cohorts, expected = [clients[:3], clients[1:]], np.ones(2)
    for cohort in cohorts:
        expected = np.average([local(expected, x) for x in cohort], 0, list(map(len, cohort)))
    np.testing.assert_allclose(trained(process, *cohorts)[0], expected, 1e-5)


def test_an_empty_batch_adds_noise_that_is_new_for_each_step_client_and_round():
    process = algorithms.build_weighted_fed_avg(regression(20_000), SGD, dp_sgd=algorithms.DPSGD(3, 2, 12))
    empty = batch_of(np.zeros((0, 20_000)), [])
    for cohorts, variance in (
        ([[[empty]]], 1),
        ([[[empty] * 4]], 4),
        ([[[empty]] * 4], 0.25),
        ([[[empty]]] * 4, 4),
    ):
        weights, _ = trained(process, *cohorts)
        assert np.var(weights) == pytest.approx(variance * (3 * 2 / 12) ** 2, rel=0.04)


def test_an_example_that_is_not_finite_moves_nothing_and_shows_in_the_loss():
    process = algorithms.build_weighted_fed_avg(regression(), SGD, dp_sgd=algorithms.DPSGD(0, 1, 1))
    weights, metrics = trained(process, [[batch_of([[np.nan, 1], [0.3, 0.4]], [1, 1])]])
    np.testing.assert_allclose(weights, [0.3, 0.4])
    assert np.isnan(metrics["loss"])


def test_a_convolutional_model_is_clipped_over_all_its_weights():
    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(5, 6, 6, 1)).astype("f"), "y": np.int32([0, 1, 2, 1, 0])}
    stack = [layers.Conv2D(3, 3, strides=2, activation="tanh"), layers.Flatten(), layers.Dense(3)]
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ft.learning.from_layers(stack, {"x": "float32[?,6,6,1]", "y": "int32[?]"}, loss)
    rows = [ft.tree_map(lambda x, i=i: x[i : i + 1], batch) for i in range(5)]
    each = np.stack([ft.trees.to_vector(model.loss_and_gradients(model.initial_weights, x)[1]) for x in rows])
    norms = np.linalg.norm(each, axis=1, keepdims=True)
    clip = float(np.median(norms))
    process = algorithms.build_fed_sgd(model, SGD, dp_sgd=algorithms.DPSGD(0, clip, 8))
    after = process.get_model_weights(process.next(process.initialize(), [[batch]]).state)
    moved = ft.trees.to_vector(ft.trees.subtract(model.initial_weights.trainable, after.trainable))
    np.testing.assert_allclose(moved, np.sum(each * np.minimum(1, clip / norms), 0) / 8, atol=1e-6)


@pytest.mark.parametrize(
    ("stack", "loss", "message"),
    [
        ([layers.BatchNormalization()], {}, "moving_mean"),
        ([], {"class_weight": [1, 5], "reduction": "mean_with_sample_weight"}, "cancels"),
    ],
)
def test_models_whose_examples_have_no_gradient_of_their_own_are_refused(stack, loss, message):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, **loss)
    model = ft.learning.from_layers([*stack, layers.Dense(2)], {"x": "float32[?,2]", "y": "int32[?]"}, loss)
    with pytest.raises(ValueError, match=message):
        algorithms.build_weighted_fed_avg(model, SGD, dp_sgd=algorithms.DPSGD(1, 1, 4))


def rule_of(run):
    return type("Rule", (algorithms.ClientRule,), {"run": lambda self, task: run(task)})()


def scaled_by_loss(task):
    result, _ = task.train(SGD)
    return result._replace(update=result.weights.trainable * result.metrics["loss"][0])


def in_a_loop(task):
    def turn(weights, _):
        return task.train(SGD, weights=weights)[0].weights, ()

    weights, _ = ft.ops.scan(turn, task.weights, np.arange(3))
    return algorithms.LocalResult(weights, task.model.zero_metrics(), num_examples=1)


def raw_batches(task):
    def on_batch(state, weights, batch, key):
        return state, weights.trainable + np.sum(batch["x"], 0), task.gradients(weights, batch, key)[0]

    return task.fold(on_batch, ())[0]


def epsilon_of(process):
    data = simulation.ClientData.from_arrays(batch_of(np.ones((8, 2)), np.ones(8)), [0] * 8)
    selection = simulation.ClientSelection(data, batch_size=4, poisson_batches=True)
    manager = ft.program.MemoryReleaseManager()
    simulation.run_training_process(process, selection, 1, metrics_managers=[manager], delta=1e-5)
    return manager.values()[1]["privacy"]["epsilon"]


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (scaled_by_loss, "without noise"),
        (raw_batches, "without noise"),
        (lambda task: task.train(SGD)[0]._replace(report=task.evaluate()["loss"][0]), "without noise"),
        (lambda task: task.train(SGD, steps=5)[0], "cannot be counted"),
        (in_a_loop, "cannot be counted"),
        (lambda task: attrs.evolve(task, settings={"epochs": 50}).train(SGD)[0], "changes the client's"),
    ],
)
def test_a_rule_that_goes_around_the_noise_has_no_epsilon(run, reason):
    pytest.importorskip("dp_accounting")
    process = algorithms.build_algorithm(regression(), rule_of(run), dp_sgd=algorithms.DPSGD(1, 1, 4))
    with pytest.raises(ValueError, match=reason):
        epsilon_of(process)


@pytest.mark.parametrize("second", [lambda task: task.full_gradient(), lambda task: task.train(SGD)[0]])
def test_the_noise_of_a_full_gradient_does_not_cancel_that_of_another_pass(second):
    def difference(task):
        first, other = task.full_gradient(), second(task)
        update = -other.weights.trainable if other.update is None else other.update
        return first._replace(update=first.update - update)

    process = algorithms.build_algorithm(
        regression(20_000), rule_of(difference), dp_sgd=algorithms.DPSGD(1, 1, 1)
    )
    weights, _ = trained(process, [[batch_of(np.zeros((0, 20_000)), [])]])
    assert np.var(weights) == pytest.approx(2, rel=0.04)


@pytest.mark.parametrize("dp", [None, algorithms.DPSGD(0, 100, 1)])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"steps": 1}, [1, 0]), ({"steps": 3}, [0.5, 0.5]), ({"steps": 0}, [0, 0]), ({"epochs": 0}, [0, 0])],
)
def test_a_full_gradient_reads_no_more_batches_than_the_settings_allow(dp, settings, expected):
    types = dict.fromkeys(settings, np.int32)
    process = algorithms.build_fed_sgd(
        regression(), SGD, client_weighting="uniform", client_settings=types, dp_sgd=dp
    )
    batches = [batch_of([[1, 0]], [1]), batch_of([[0, 1]], [1])]
    np.testing.assert_allclose(trained(process, [(batches, settings)])[0], expected)


def test_weighting_by_the_loss_has_no_epsilon():
    pytest.importorskip("dp_accounting")
    options = {"dp_sgd": algorithms.DPSGD(1, 1, 4), "client_weighting": lambda metrics: metrics["loss"]}
    with pytest.raises(ValueError, match="without noise"):
        epsilon_of(
            algorithms.build_algorithm(regression(), rule_of(lambda task: task.train(SGD)[0]), **options)
        )


def test_four_passes_over_the_same_batches_cost_as_much_as_half_the_noise():
    pytest.importorskip("dp_accounting")

    def four_passes(task):
        return task.train(SGD, weights=task.train(SGD, passes=3)[0].weights)[0]

    four = algorithms.build_algorithm(regression(), rule_of(four_passes), dp_sgd=algorithms.DPSGD(2, 1, 4))
    one = algorithms.build_scaffold(regression(), SGD, dp_sgd=algorithms.DPSGD(1, 1, 4))
    assert epsilon_of(four) == epsilon_of(one)


def test_batches_that_a_dataset_computation_has_changed_have_no_epsilon():
    model = regression()
    process = algorithms.build_weighted_fed_avg(model, SGD, dp_sgd=algorithms.DPSGD(1, 1, 4))
    twice = ft.numpy_computation(lambda batches: batches.repeat(2), ft.SequenceType(model.input_type))
    pytest.importorskip("dp_accounting")
    with pytest.raises(ValueError, match="may repeat"):
        epsilon_of(simulation.compose_dataset_computation_with_learning_process(twice, process))
