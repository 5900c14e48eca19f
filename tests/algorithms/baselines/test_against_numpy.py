"""The usual baselines, against worked values and plain NumPy on ragged clients that take turns."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.learning import Model, layers, optimizers
from tests.algorithms import linear
from tests.algorithms.linear import MODEL, START, flat, gradient, iterates, make_client

SGD = optimizers.build_sgdm(0.1)
CLIENTS = [*linear.CLIENTS, make_client(3, 2, 2, 2, 1)]
SIZES = np.array([9, 3, 6, 7])
TURNS = [[0, 1], [1, 2, 3], [0, 3]]
SCALAR_BATCH = {"x": "float32[?]", "y": "float32[?]"}
MEDIAN = algorithms.aggregators.CoordinateMedianFactory()


def train(process, clients=CLIENTS, turns=TURNS):
    """The last state and metrics, and what all clients keep. An empty and a diverging client join in."""
    cohort, state = [*clients, [], [ft.tree_map(lambda x: x * np.nan, clients[0][0])]], process.initialize()
    kept = [process.initialize_client() for _ in cohort] if process.initialize_client else None
    for turn in turns:
        turn = [*turn, -2, -1]
        states = [[kept[i] for i in turn]] if kept else []
        state, metrics, *states = process.next(state, [cohort[i] for i in turn], *states)
        for i, new in zip(turn, *states) if kept else ():
            kept[i] = new
    assert metrics["train"]["non_finite_clients"] == 1
    return state, metrics, [kept[:-2]] if kept else []


def assert_models(process, shared, personal=None, clients=CLIENTS, turns=TURNS, tolerance=2e-5):
    state, metrics, kept = train(process, clients, turns)
    close = {"rtol": tolerance, "atol": tolerance / 4}
    np.testing.assert_allclose(flat(process.get_model_weights(state)), shared, **close)
    assert process.has_personal_weights == (personal is not None)
    if personal is not None:
        found = process.get_personal_weights(state, clients, *kept)
        np.testing.assert_allclose(list(map(flat, found)), np.reshape(personal, (len(clients), -1)), **close)
    return state, metrics


def loss(w, batches):
    return np.mean(np.concatenate([linear.errors(w, batch) for batch in batches]) ** 2)


def scalar_model(start=0.0):
    """Its loss is `(x·w - y)²/2`."""

    def forward(weights, batch, *, training, key):
        return batch["x"] * weights.trainable["w"]

    return Model({"w": np.float32(start)}, SCALAR_BATCH, forward, lambda y, p: (p - y) ** 2 / 2)


def two_factors():
    def forward(weights, batch, *, training, key):
        return batch["x"] * weights.trainable["body"] * weights.trainable["head"]

    weights = {"body": np.float32(1), "head": np.float32(0.5)}
    return Model(weights, SCALAR_BATCH, forward, lambda y, p: (p - y) ** 2 / 2)


def scalar_client(rows, optimum, scale=1.0):
    return [{"x": np.full(rows, scale, "f4"), "y": np.full(rows, scale * optimum, "f4")}]


SCALAR = scalar_model()
ONCE = [scalar_client(1, 1), scalar_client(3, 3, 2**0.5)]  # The losses (w - 1)²/2 and (w - 3)².
PAIR = [2 * batches for batches in ONCE]
FACTORS = [scalar_client(1, 1), scalar_client(3, 3)]
WORKED = {
    "fed_dyn": (algorithms.build_fed_dyn, {"alpha": 0.1, "num_clients": 4}, PAIR, [0.94725, 1.804543], None),
    "ditto": (
        algorithms.build_ditto,
        {"proximal_strength": 1},
        PAIR,
        [0.8575, 1.442744],
        [[0.18, 1.02], [0.44955, 1.665575]],
    ),
    "pfedme": (
        algorithms.build_pfedme,
        {"proximal_strength": 2, "personal_steps": 2, "personal_learning_rate": 0.1},
        PAIR,
        [0.25359],
        [[0.26486, 1.36704]],
    ),
    "per_fed_avg": (
        algorithms.build_per_fed_avg,
        {"personal_learning_rate": 0.05},
        [2 * batches for batches in PAIR],
        [0.581888],
        [[0.95 * 0.581888 + 0.05, 0.9 * 0.581888 + 0.3]],
    ),
}


@pytest.mark.parametrize(("build", "options", "clients", "shared", "personal"), WORKED.values(), ids=WORKED)
def test_worked_values(build, options, clients, shared, personal):
    process = build(SCALAR, SGD, **options)
    for index, value in enumerate(shared):
        assert_models(process, value, personal and personal[index], clients, [[0, 1]] * (index + 1))


@pytest.mark.parametrize(("momentum", "expected"), [(None, 0.9775), (0.9, 1.788363)])
def test_worked_values_of_fed_nova(momentum, expected):
    sgd = optimizers.build_sgdm(0.1, momentum)
    process = algorithms.build_fed_nova(SCALAR, sgd, client_settings={"steps": np.int32})
    cohort = [(ONCE[0], {"steps": 1}), (ONCE[1], {"steps": 3}), (ONCE[1], {"steps": 0})]
    linear.assert_weights(process, linear.run(process, cohort)[0], expected)


@pytest.mark.parametrize(("q", "expected"), [(0, 0.635), (1, 0.455981)])
def test_worked_values_of_q_fed_avg(q, expected):
    assert_models(algorithms.build_q_fed_avg(SCALAR, 0.1, q=q), expected, None, PAIR, [[0, 1]])


def test_worked_values_of_fed_rep():
    personal = [[1.277306, 0.592703], [1.277306, 0.993591]]
    assert_models(
        algorithms.build_fed_rep(two_factors(), SGD), [1.277306, 0.5], personal, FACTORS, [[0, 1]] * 2
    )


def test_worked_values_of_fed_recon():
    process = algorithms.build_fed_recon(two_factors(), SGD)
    assert_models(process, [1.13275, 0.5], [[1.13275, 0.549119], [1.13275, 0.775669]], FACTORS, [[0, 1]])
    linear.assert_weights(process, linear.run(process, FACTORS, FACTORS)[0], [1.26135, 0.5])


def test_worked_values_of_ifca():
    process = algorithms.build_ifca([scalar_model(start) for start in (0, 2.5, 9)], SGD)
    state, metrics = assert_models(process, 0.19, [0.19, 2.68], PAIR, [[0, 1]])
    np.testing.assert_allclose(flat(state.client_work.rule["models"]), [2.68, 9], rtol=1e-6)
    assert list(metrics["train"]["cluster_sizes"]) == [1, 1, 0]


def test_fed_nova_with_a_proximal_term():
    test_fed_nova(None, momentum=None, strength=2.0)


def test_fed_nova(backend, momentum=0.9, strength=0.0):
    w, m = START, momentum or 0
    for turn in TURNS:
        p, deltas, a = SIZES[turn] / SIZES[turn].sum(), [], []
        for i in turn:
            v, velocity, steps = w, 0, len(CLIENTS[i])
            for batch in CLIENTS[i]:
                velocity = m * velocity + gradient(v, batch) + strength * (v - w) + 0.3 * v
                v = v - 0.1 * velocity
            with_momentum = (steps - m * (1 - m**steps) / (1 - m)) / (1 - m)
            a.append((1 - (1 - 0.1 * strength) ** steps) / (0.1 * strength) if strength else with_momentum)
            deltas.append((v - w) / a[-1])
        w = w + (p @ a) * (p @ deltas)
    sgd = optimizers.build_sgdm(0.1, momentum, weight_decay=0.3)
    assert_models(algorithms.build_fed_nova(MODEL, sgd, proximal_strength=strength), w)


def test_fed_dyn(backend):
    w, h, g = START, 0, np.zeros((4, 8))
    for turn in TURNS:
        deltas = [iterates(w, CLIENTS[i], 0.1, lambda v: 0.3 * (v - w) - g[i])[-1] - w for i in turn]  # noqa: B023
        g[turn] -= 0.3 * np.array(deltas)
        h = h - 0.3 * np.sum(deltas, 0) / 5
        w = w + np.mean(deltas, 0) - h / 0.3
    assert_models(algorithms.build_fed_dyn(MODEL, SGD, alpha=0.3, num_clients=5), w)


def test_q_fed_avg(backend):
    w, q = START, 2.5
    for turn in TURNS:
        f = np.array([loss(w, CLIENTS[i]) for i in turn])
        d = np.array([10 * (w - iterates(w, CLIENTS[i], 0.1)[-1]) for i in turn])
        w = w - f**q @ d / np.sum(q * f ** (q - 1) * np.sum(d**2, 1) + 10 * f**q)
    assert_models(algorithms.build_q_fed_avg(MODEL, 0.1, q=q), w)


def test_q_fed_avg_goes_on_when_the_powers_of_the_loss_are_below_a_float32():
    process, w = algorithms.build_q_fed_avg(scalar_model(0.9), 0.1, q=15), 0.9
    for _ in range(30):
        w += 0.1 * (1 - w) / (15 * 0.2 + 1)
    linear.assert_weights(process, linear.run(process, *[ONCE[:1]] * 30)[0], w)


def test_ditto(backend):
    w, own = START, [START] * 4
    for turn in TURNS:
        for i in turn:
            own[i] = iterates(own[i], 2 * CLIENTS[i], 0.1, lambda v: 0.5 * (v - w))[-1]  # noqa: B023
        w = linear.fed_avg_round(w, 0.1, SIZES[turn], [CLIENTS[i] for i in turn])
    assert_models(algorithms.build_ditto(MODEL, SGD, proximal_strength=0.5, personal_epochs=2), w, own)


IS_BIAS = np.arange(8) >= 6


def partly(w, batches, moves, rate=0.1):
    for batch in batches:
        w = w - rate * gradient(w, batch) * moves
    return w


def test_fed_rep(backend):
    w, own = START, [START] * 4
    for turn in TURNS:
        for i in turn:
            own[i] = partly(
                partly(np.where(IS_BIAS, own[i], w), 3 * CLIENTS[i], IS_BIAS), CLIENTS[i], ~IS_BIAS
            )
        w = np.where(IS_BIAS, w, np.average([own[i] for i in turn], 0, SIZES[turn]))
    process = algorithms.build_fed_rep(MODEL, SGD, head=["dense/bias"], head_epochs=3)
    assert_models(process, w, [np.where(IS_BIAS, each, w) for each in own])


def test_fed_recon(backend):
    w = START
    for turn in TURNS:
        ends = [partly(partly(w, CLIENTS[i][::2], IS_BIAS, 0.3), CLIENTS[i][1::2], ~IS_BIAS) for i in turn]
        queries = [sum(len(batch["x"]) for batch in CLIENTS[i][1::2]) for i in turn]
        w = np.where(IS_BIAS, w, np.average(ends, 0, queries))
    process = algorithms.build_fed_recon(
        MODEL, SGD, head="*/bias", head_optimizer=optimizers.build_sgdm(0.3), split_batches=True
    )
    state, metrics = linear.run(process, *([CLIENTS[i] for i in turn] for turn in TURNS))
    linear.assert_weights(process, state, w)
    assert (metrics["train"]["num_examples"], process.initialize_client) == (7, None)
    found = process.get_personal_weights(state, CLIENTS[:1])[0]
    np.testing.assert_allclose(flat(found), partly(w, CLIENTS[0], IS_BIAS, 0.3), rtol=2e-5)


def test_per_fed_avg(backend):
    def trained(w, batches):
        for first, second in zip(batches[::2], [*batches[1::2], batches[0]]):
            w = w - 0.1 * gradient(w - 0.05 * gradient(w, first), second)
        return w

    w = START
    for turn in TURNS:
        w = np.mean([trained(w, CLIENTS[i]) for i in turn], 0)
    whole = [ft.tree_map(lambda *parts: np.concatenate(parts), *batches) for batches in CLIENTS]
    process = algorithms.build_per_fed_avg(MODEL, SGD, personal_learning_rate=0.05)
    assert_models(process, w, [w - 0.05 * gradient(w, batch) for batch in whole])


def test_pfedme_with_one_step():
    test_pfedme(None, steps=1)


def test_pfedme(backend, steps=3):
    w, own = START, {}
    for turn in TURNS[::2]:
        ends = []
        for i in turn:
            v = own[i] = w
            for batch in CLIENTS[i]:
                own[i] = iterates(own[i], steps * [batch], 0.05, lambda theta: 4 * (theta - v))[-1]  # noqa: B023
                v = v - 0.1 * 4 * (v - own[i])
            ends.append(v)
        w = w + 2 * (np.mean(ends, 0) - w)
    process = algorithms.build_pfedme(
        MODEL,
        SGD,
        optimizers.build_sgdm(2.0),
        proximal_strength=4,
        personal_learning_rate=0.05,
        personal_steps=steps,
    )
    assert_models(process, w, [own.get(i, w) for i in range(4)], turns=TURNS[::2])


def test_ifca(backend):
    models = [linear.build_model(seed=seed) for seed in (1, 2, 3)]
    ws = [flat(model.initial_weights) for model in models]

    def best(i):
        return np.argmin([loss(w, CLIENTS[i]) for w in ws])

    picked = set()
    for turn in TURNS:
        picks = {i: best(i) for i in turn}
        for k in set(picks.values()):
            mean = np.mean([iterates(ws[k], CLIENTS[i], 0.1)[-1] for i in turn if picks[i] == k], 0)
            ws[k] = (ws[k] + mean) / 2
            picked.add(k)
    assert len(picked) > 1
    assert_models(
        algorithms.build_ifca(models, SGD, optimizers.build_sgdm(0.5)), ws[0], [ws[best(i)] for i in range(4)]
    )


def test_ifca_makes_different_models_of_one():
    others = algorithms.build_ifca(MODEL, SGD, num_clusters=3).initialize().client_work.rule["models"]
    assert len({tuple(w) for w in (START, *map(flat, others))}) == 3
    assert all(sorted(flat(other)) == sorted(START) for other in others)


def test_the_controls(backend):
    w, own = START, [START] * 4
    for turn in TURNS:
        w = linear.fed_avg_round(w, 0.1, SIZES[turn], [CLIENTS[i] for i in turn])
        for i in turn:
            own[i] = iterates(own[i], CLIENTS[i], 0.1)[-1]
    tuning = algorithms.build_fed_avg_with_fine_tuning(MODEL, SGD, fine_tuning_epochs=2, fine_tuned="*/bias")
    assert_models(tuning, w, [partly(w, 2 * batches, IS_BIAS) for batches in CLIENTS])
    alone = algorithms.build_local_training(MODEL, SGD, model_aggregator=MEDIAN)
    assert_models(alone, START, own)
    assert ft.analyze_traffic(alone.next).upload < 64


def contrast(z, server, last):
    def cosine(a, b):
        return np.sum(a * b, 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    return np.mean(np.logaddexp(0, (cosine(z, last) - cosine(z, server)) / 0.5))


def test_moon(backend):
    assert contrast(*np.array([[[1, 0]], [[1, 1]], [[0, 1]]])) == pytest.approx(0.217622, abs=1e-6)
    model = linear.build_model(layers.Dense(3, activation="tanh", use_bias=False))

    def features(w, batch):
        return np.tanh(batch["x"] @ w[:9].reshape(3, 3))

    def slope(w, batch, server, last):
        def total(w):
            z = features(w, batch)
            term = contrast(z, features(server, batch), features(last, batch))
            return loss(w[9:], [{**batch, "x": z}]) + 5 * term

        return np.array([total(w + h) - total(w - h) for h in 1e-6 * np.eye(len(w))]) / 2e-6

    w = flat(model.initial_weights)
    own = [w] * 4
    for turn in TURNS:
        for i in turn:
            v = w
            for batch in CLIENTS[i]:
                v = v - 0.1 * slope(v, batch, w, own[i])
            own[i] = v
        w = np.average([own[i] for i in turn], 0, SIZES[turn])
    assert_models(algorithms.build_moon(model, SGD, contrastive_strength=5), w, tolerance=2e-4)


NORMALIZED = linear.build_model(layers.BatchNormalization())
REFUSALS = {
    "must be linear": lambda: algorithms.build_fed_nova(MODEL, optimizers.build_adam(0.1)),
    "linear in them": lambda: algorithms.build_scaffold(MODEL, optimizers.build_sgdm(0.1, clip_norm=10)),
    "`alpha` must be": lambda: algorithms.build_fed_dyn(MODEL, SGD, alpha=0, num_clients=3),
    "larger than `num_clients`": lambda: train(algorithms.build_fed_dyn(MODEL, SGD, num_clients=2)),
    "`q` must be": lambda: algorithms.build_q_fed_avg(MODEL, 0.1, q=-1),
    "and not all": lambda: algorithms.build_fed_rep(MODEL, SGD),
    "no layer 'hidden'": lambda: algorithms.build_moon(MODEL, SGD, layer="hidden"),
    "does not tell its features": lambda: algorithms.build_moon(SCALAR, SGD),
    "different weights": lambda: algorithms.build_ifca([MODEL, MODEL], SGD),
    "of one type": lambda: algorithms.build_ifca([MODEL, NORMALIZED], SGD),
    "share the statistics": lambda: algorithms.build_ifca(NORMALIZED, SGD),
    "no argument `head_epoch`": lambda: algorithms.build_fed_recon(MODEL, SGD, head_epoch=2),
    "cannot be robust": lambda: algorithms.build_ifca(MODEL, SGD, model_aggregator=MEDIAN),
    "cannot be masked": lambda: algorithms.build_ifca(
        MODEL, SGD, model_aggregator=algorithms.aggregators.MaskedMeanFactory()
    ),
    "expected a Model": lambda: algorithms.build_ifca([], SGD),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ft.FedtypesError, match=message):
        REFUSALS[message]()
