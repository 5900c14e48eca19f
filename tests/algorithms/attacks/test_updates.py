"""Attacks on the update, against their worked values and plain NumPy."""

import statistics

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import aggregators, attacks
from fedtypes.learning import Model, losses
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import DIVERGING, MODEL, START, assert_weights, flat, iterates, make_client, run

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
SGD = build_sgdm(0.1)
CLIENTS = [make_client(seed, *sizes) for seed, sizes in enumerate([(4, 1), (3,), (2, 2), (1,), (4,), (2, 1)])]
HOSTILE = {1, 4}


def member(data, is_hostile):
    return algorithms.ClientInput(data, {"hostile": is_hostile})


def cohort_of(ids):
    return [member(CLIENTS[i], i in HOSTILE) for i in ids]


def mean_delta(attack, honest, hostile):
    """The result of a round in which each client's own delta is the given one, and its metrics."""

    def forward(weights, batch, *, training, key):
        return batch["x"] * weights.trainable

    size = len(honest[0])
    batch_type = dict.fromkeys("xy", f"float32[?,{size}]")
    model = Model(np.zeros(size, "f4"), batch_type, forward, losses.MeanSquaredError())
    process = algorithms.build_weighted_fed_avg(model, build_sgdm(size / 2), attack=attack)
    roles = [False] * len(honest) + [True] * len(hostile)
    data = [[{"x": np.ones((1, size), "f4"), "y": np.float32([delta])}] for delta in [*honest, *hostile]]
    state, metrics = run(process, list(map(member, data, roles)))
    return process.get_model_weights(state).trainable, metrics["train"]


@pytest.mark.parametrize(
    ("attack", "sent"),
    [
        (attacks.ALittleIsEnough(), [1.569273, 1.138545]),
        (attacks.ALittleIsEnough(z=1.5), [0.5, -1]),
        (attacks.InnerProductManipulation(0.5), [-1, -1]),
        (attacks.SignFlip(), [-7, 5]),
        (attacks.Attack(), [7, -5]),
    ],
)
def test_worked_values(attack, sent):
    mean, metrics = mean_delta(attack, [[1, 0], [2, 2], [3, 4]], [[7, -5]] * 2)
    np.testing.assert_allclose((5 * mean - 6) / 2, sent, atol=2e-6)
    assert metrics["hostile_clients"] == 2


def little(honest, attackers):
    supporters = (len(honest) + attackers) // 2 + 1 - attackers
    z = statistics.NormalDist().inv_cdf((len(honest) - supporters) / len(honest))
    return np.mean(honest, 0) - z * np.std(honest, 0, ddof=1)


@pytest.mark.parametrize(
    ("attack", "send"),
    [
        (attacks.SignFlip(2.0), lambda own, honest, attackers: -2 * own),
        (attacks.InnerProductManipulation(2.0), lambda own, honest, attackers: -2 * np.mean(honest, 0)),
        (attacks.ALittleIsEnough(), lambda own, honest, attackers: little(honest, attackers)),
    ],
)
def test_ragged_clients_that_take_turns(attack, send, backend):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, attack=attack)
    state, weights = process.initialize(), START
    idle = [member([], True), member(DIVERGING, True), member(DIVERGING, False)]
    for ids in ([0, 1, 2, 3, 4], [0, 2, 5, 3], [4, 5, 3, 0]):
        state, metrics = process.next(state, cohort_of(ids) + idle)
        own = {i: iterates(weights, CLIENTS[i], 0.1)[-1] - weights for i in ids}
        honest, attackers = [own[i] for i in ids if i not in HOSTILE], len(HOSTILE & set(ids))
        sent = [send(own[i], honest, attackers) if i in HOSTILE else own[i] for i in ids]
        weights = weights + np.average(sent, 0, [sum(len(b["x"]) for b in CLIENTS[i]) for i in ids])
        assert_weights(process, state, weights)
        assert metrics["train"]["hostile_clients"] == attackers


def test_the_worked_value_of_model_replacement():
    class AlreadyPoisoned(attacks.ModelReplacement):
        def poison(self, model, batch):
            return batch

    mean, _ = mean_delta(AlreadyPoisoned(0), [[0.1], [-0.1]], [[2]])
    assert mean == pytest.approx([2], abs=1e-6)


def test_the_back_ends_draw_the_same_noise(backend):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, attack=attacks.GaussianNoise())
    turns = cohort_of([0, 1, 2]), cohort_of([4, 3, 1])
    state, _ = run(process, *turns)
    with ft.LocalExecutor(backend="numpy"):
        assert_weights(process, state, flat(process.get_model_weights(run(process, *turns)[0])))


def test_noise_differs_by_entry_client_and_round():
    noise, _ = mean_delta(attacks.GaussianNoise(3.0), [[0] * 2000], [[9] * 2000] * 2)
    assert (np.mean(noise), np.std(noise)) == (pytest.approx(0, abs=0.1), pytest.approx(2**0.5, rel=0.05))
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, attack=attacks.GaussianNoise())
    first, second = (flat(process.get_model_weights(run(process, *[cohort_of([1])] * n)[0])) for n in (1, 2))
    assert np.all(np.abs((second - first) - (first - START)) > 1e-4)


@pytest.mark.parametrize(
    ("attack", "honest", "hostile"),
    [(attacks.ALittleIsEnough(), 2, 3), (attacks.ALittleIsEnough(1.0), 1, 1)],
)
def test_where_an_attack_is_not_defined_it_says_so(attack, honest, hostile):
    with pytest.warns(ft.FedtypesWarning, match="ALittleIsEnough did not attack in a round: it needs two"):
        mean, metrics = mean_delta(attack, [[1]] * honest, [[1]] * hostile)
    assert (mean, metrics["attack_skipped"]) == (pytest.approx([1]), 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: algorithms.build_scaffold(MODEL, SGD, **options),
        lambda **options: algorithms.build_fed_sgd(MODEL, **options),
        lambda **options: algorithms.build_weighted_fed_avg(MODEL, SGD, local_weights=["*/bias"], **options),
        lambda **options: algorithms.build_fed_pa(MODEL, SGD, num_epochs=1, **options),
    ],
)
@pytest.mark.parametrize("attack", [attacks.SignFlip(), attacks.InnerProductManipulation(1.0)])
def test_under_other_algorithms_an_attacker_cancels_its_honest_twin(build, attack):
    process = build(attack=attack)
    kept = [[process.initialize_client()] * 2] if process.initialize_client else []
    output = process.next(process.initialize(), [member(CLIENTS[0], False), member(CLIENTS[0], True)], *kept)
    assert_weights(process, output.state, START)


@pytest.mark.parametrize(
    "build",
    [
        lambda attack: algorithms.build_fed_async(MODEL, SGD, 1.0, attack=attack),
        lambda attack: algorithms.build_fed_buff(MODEL, SGD, buffer_size=1, attack=attack),
        lambda attack: algorithms.build_semi_sync(MODEL, SGD, attack=attack),
        lambda attack: algorithms.build_decentralized_sgd(
            MODEL, SGD, algorithms.topologies.complete(1), attack=attack
        ),
    ],
)
def test_without_synchronous_rounds_only_a_lone_attack_works(build):
    data = ft.simulation.ClientData.from_arrays(CLIENTS[1][0])
    selection = ft.simulation.ClientSelection(data, batch_size=3, settings={"hostile": True})
    process = build(attacks.SignFlip())
    state = ft.simulation.run_training_process(process, selection, 1)
    assert_weights(process, state, 2 * START - iterates(START, CLIENTS[1], 0.1)[-1])
    with pytest.raises(ValueError, match="sees the whole cohort"):
        build(attacks.ALittleIsEnough())


def test_an_attack_and_its_setting_never_come_alone():
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, attack=attacks.SignFlip())
    with pytest.raises(ft.FedtypesError):
        run(process, CLIENTS)
    selection = ft.simulation.ClientSelection(
        ft.simulation.ClientData.from_arrays(CLIENTS[1][0]), batch_size=3
    )
    with pytest.raises(TypeError, match="needs the setting 'hostile'"):
        ft.simulation.run_training_process(process, selection, 1)
    with pytest.raises(ValueError, match="there is no attack"):
        algorithms.build_weighted_fed_avg(MODEL, SGD, client_settings={"hostile": bool})


def test_an_attack_that_cannot_strike_is_refused():
    with pytest.raises(ValueError, match="clients send none"):
        algorithms.build_local_training(MODEL, SGD, attack=attacks.SignFlip())
    data = ft.simulation.ClientData.from_arrays(CLIENTS[1][0], [0, 1, 2])
    with pytest.raises(ValueError, match="makes none of the 3 clients hostile"):
        ft.simulation.ClientSelection(
            data, settings={"hostile": ft.simulation.ByShare([True, False], [0.1, 0.9])}
        )


class Misspelt(attacks.Attack):
    def forged(self, update, key):
        return update


class Lossy(attacks.Attack):
    def forge(self, update, key):
        return update[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attack": attacks.SignFlip}, "`attack` must be"),
        ({"attack": Misspelt()}, "neither `poison` nor `forge`"),
        ({"attack": Lossy()}, "`forge` must keep the update's type"),
        ({"attack": attacks.SignFlip(), "client_settings": {"hostile": "float32"}}, "must be true or false"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(TypeError, match=words):
        algorithms.build_weighted_fed_avg(MODEL, SGD, **options)


def test_attackers_that_see_the_cohort_void_epsilon():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 10, 1.0)
    lone, colluding = (
        algorithms.build_unweighted_fed_avg(MODEL, SGD, model_aggregator=private, attack=attack)
        for attack in (attacks.SignFlip(), attacks.InnerProductManipulation())
    )
    assert not lone.mechanism.flaws
    with pytest.raises(ValueError, match="depend on those of others"):
        algorithms.privacy_spent(colluding, algorithms.PoissonSampling(0.1), 1, 1e-5)
