"""Attacks on the data, against honest training on data that the test has poisoned itself."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import attacks
from fedtypes.learning import layers, losses
from fedtypes.learning.optimizers import build_sgdm, schedule_learning_rate
from tests.algorithms import linear
from tests.algorithms.linear import assert_weights, flat, run

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
SGD = build_sgdm(0.1)
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True)


def classifier(x="float32[?,4,4]", y="int32[?]", loss=SPARSE, outputs=3):
    return ft.learning.from_layers([layers.Flatten(), layers.Dense(outputs)], {"x": x, "y": y}, loss)


def make_client(*sizes):
    rng = np.random.default_rng(sizes)
    return [
        {"x": rng.standard_normal((n, 4, 4), "f4"), "y": rng.integers(3, size=n, dtype="i4")} for n in sizes
    ]


def stamped(batch):
    x, y, half = batch["x"].copy(), batch["y"].copy(), -(-len(batch["y"]) // 2)
    x[:half, -2:, -2:], y[:half] = 1, 1
    return {"x": x, "y": y}


MODEL, CLIENTS = classifier(), [make_client(4, 3), make_client(5, 2), make_client(1), make_client(2, 2)]


def cohort_of(roles):
    return [algorithms.ClientInput(CLIENTS[i], {"hostile": role}) for i, role in roles.items()]


def test_a_backdoor_on_ragged_clients_that_take_turns(backend):
    assert_trains_on(stamped, attacks.Backdoor(1, patch_size=2))


def test_flipped_labels_on_ragged_clients_that_take_turns(backend):
    assert_trains_on(lambda batch: {**batch, "y": 2 - batch["y"]}, attacks.LabelFlip())


def assert_trains_on(poison, attack):
    turns = [{0: False, 1: True, 2: False}, {3: True, 1: True, 0: False}]
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, attack=attack)
    state, _ = run(process, *map(cohort_of, turns))
    plain = algorithms.build_weighted_fed_avg(MODEL, SGD)
    data = [[list(map(poison, CLIENTS[i])) if role else CLIENTS[i] for i, role in x.items()] for x in turns]
    with ft.LocalExecutor(backend="numpy"):
        assert_weights(process, state, flat(plain.get_model_weights(run(plain, *data)[0])))


@pytest.mark.parametrize("rate", [1.0, 0.25])
@pytest.mark.parametrize("attackers", [[1], [1, 2]])
def test_model_replacement_survives_the_mean(rate, attackers):
    def step(roles, attack, rate):
        process = algorithms.build_weighted_fed_avg(MODEL, SGD, build_sgdm(rate), attack=attack)
        return flat(process.get_model_weights(run(process, cohort_of(roles))[0])) - flat(
            MODEL.initial_weights
        )

    backdoor, sizes = attacks.Backdoor(1, patch_size=2), [7, 7, 1, 4]
    wanted = np.mean([step({i: True}, backdoor, 1.0) for i in attackers], 0)
    honest = sum(sizes[i] / 19 * step({i: False}, backdoor, rate) for i in range(4) if i not in attackers)
    found = step({i: i in attackers for i in range(4)}, attacks.ModelReplacement(1, patch_size=2), rate)
    np.testing.assert_allclose(found, wanted + honest, atol=1e-6)


def test_model_replacement_asks_for_a_rate_that_it_cannot_tell():
    server = schedule_learning_rate(SGD, lambda n: 1.0)
    with pytest.raises(ValueError, match="cannot tell the server's rate"):
        algorithms.build_weighted_fed_avg(MODEL, SGD, server, attack=attacks.ModelReplacement(1))
    algorithms.build_weighted_fed_avg(
        MODEL, SGD, server, attack=attacks.ModelReplacement(1, server_learning_rate=1)
    )


@pytest.mark.parametrize(
    ("attack", "loss", "outputs", "y", "expected"),
    [
        (attacks.LabelFlip(0, 2), SPARSE, 3, np.uint8([[0], [1], [2]]), [[2], [1], [2]]),
        (attacks.LabelFlip(num_classes=2), SPARSE, 3, np.int64([0, 1]), [1, 0]),
        (
            attacks.LabelFlip(),
            losses.SparseCategoricalCrossentropy(True, 255),
            3,
            np.uint8([0, 255]),
            [2, 255],
        ),
        (attacks.LabelFlip(), losses.BinaryCrossentropy(True), 1, np.float32([0, 1]), [1, 0]),
        (
            attacks.LabelFlip(),
            losses.CategoricalCrossentropy(True),
            3,
            np.eye(3, dtype="f4"),
            np.eye(3)[::-1],
        ),
    ],
)
def test_labels_in_each_form(attack, loss, outputs, y, expected):
    model = classifier(y=ft.TensorType(y.dtype, [None, *y.shape[1:]]), loss=loss, outputs=outputs)
    found = attack.poison(model, {"x": np.zeros((len(y), 4, 4), "f4"), "y": y})["y"]
    assert (found.dtype, found.tolist()) == (y.dtype, np.asarray(expected).tolist())


@pytest.mark.parametrize(
    ("shape", "corner"),
    [((5, 6), np.s_[:, 2:, 3:]), ((5, 6, 3), np.s_[:, 2:, 3:]), ((3, 5, 6), np.s_[:, :, 2:, 3:])],
)
@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("u1", 255)])
def test_the_patch_is_white_in_each_layout(shape, corner, dtype, white):
    images, expected = np.zeros((2, 2, *shape), dtype)
    expected[corner] = white
    np.testing.assert_array_equal(attacks.Backdoor(0).stamp(images), expected, strict=True)


def test_flattened_images_and_a_trigger_of_ones_own():
    found = attacks.Backdoor(0, patch_size=2, patch_value=-5).stamp(np.zeros((1, 9), "f4"))
    assert found.tolist() == [[0, 0, 0, 0, -5, -5, 0, -5, -5]]
    assert attacks.Backdoor(0, trigger_fn=lambda x: x + 1).stamp(np.int32([[1, 2]])).tolist() == [[2, 3]]


def test_the_success_rate_counts_only_other_classes(backend):
    batches, weights = make_client(30, 7), MODEL.initial_weights
    x, y = (np.concatenate([batch[name] for batch in batches]) for name in "xy")
    x[:, -1, -1] = 1
    predicted = np.argmax(x.reshape(-1, 16) @ weights.trainable[0], axis=1)
    target = int(np.argsort(np.bincount(predicted, minlength=3))[1])
    success_rate = attacks.Backdoor(target, patch_size=1).build_success_rate(MODEL)
    assert 0 < success_rate(weights, batches) == pytest.approx(np.mean(predicted[y != target] == target))
    assert np.isnan(success_rate(weights, [{"x": x, "y": np.full_like(y, target)}]))


@pytest.mark.parametrize(
    ("attack", "model", "words"),
    [
        (attacks.LabelFlip(), linear.MODEL, "needs a classifier"),
        (attacks.LabelFlip(), classifier(loss=losses.MeanSquaredError(), outputs=1), "needs a classifier"),
        (attacks.LabelFlip(0, 3), MODEL, "`target` must be one of the model's 3 classes"),
        (attacks.Backdoor(3), MODEL, "`target` must be one of the model's 3 classes"),
        (attacks.Backdoor(0, patch_size=4), MODEL, "smaller than the 4×4 images"),
        (attacks.Backdoor(0), classifier("float32[?,15]"), "a patch needs images"),
    ],
)
def test_refusals(attack, model, words):
    with pytest.raises(ft.FedtypesError, match=words):
        algorithms.build_weighted_fed_avg(model, SGD, attack=attack)
