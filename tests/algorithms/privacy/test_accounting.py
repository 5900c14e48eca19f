import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import (
    DisjointSampling,
    FixedSizeSampling,
    PoissonSampling,
    aggregators,
    calibrate_noise,
    privacy_spent,
)
from fedtypes.algorithms.aggregators import DifferentiallyPrivateFactory as Private
from fedtypes.learning import layers
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import CLIENTS, MODEL, START, assert_same, build_model, flat, run

dp = pytest.importorskip("dp_accounting")
SGD, POISSON, GAUSSIAN = build_sgdm(0.1), PoissonSampling(0.05), Private.gaussian_fixed(1.3, 10, 0.5)
ADAPTIVE_BOUND = aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.5, 0.2)


def private_fed_avg(aggregator=GAUSSIAN, model=MODEL, **options):
    return algorithms.build_unweighted_fed_avg(model, SGD, model_aggregator=aggregator, **options)


def tree(steps):
    return dp.SingleEpochTreeAggregationDpEvent(1.3, steps)


SAMPLED = dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.05, dp.GaussianDpEvent(1.3)), 20)
DRAWN = dp.SelfComposedDpEvent(dp.SampledWithoutReplacementDpEvent(200, 10, dp.GaussianDpEvent(0.65)), 20)


@pytest.mark.parametrize(
    ("aggregator", "sampling", "relation", "events"),
    [
        (GAUSSIAN, POISSON, "ADD_OR_REMOVE_ONE", [SAMPLED]),
        (Private.gaussian_adaptive(1.3, 10), POISSON, "ADD_OR_REMOVE_ONE", [SAMPLED]),
        (GAUSSIAN, FixedSizeSampling(200, 10), "REPLACE_ONE", [DRAWN]),
        (Private.tree_aggregation(1.3, 10, 1), DisjointSampling(), "REPLACE_SPECIAL", [tree(20)]),
        (
            Private.tree_aggregation(1.3, 10, 1, restart_every=8),
            DisjointSampling(),
            "REPLACE_SPECIAL",
            [tree(8), tree(8), tree(4)],
        ),
    ],
)
def test_epsilon_is_the_accountants_and_never_falls(aggregator, sampling, relation, events):
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation[relation])
    process = private_fed_avg(aggregator)
    spent = [privacy_spent(process, sampling, rounds, 1e-5).epsilon for rounds in range(21)]
    assert spent[-1] == pytest.approx(
        accountant.compose(dp.ComposedDpEvent(events)).get_epsilon(1e-5), rel=1e-12
    )
    assert spent == sorted(spent)
    assert spent[0] == 0


def test_the_report_lists_what_it_does_not_cover():
    report = privacy_spent(private_fed_avg(aggregators.zeroing_factory(9.0, GAUSSIAN)), POISSON, 3, 1e-6)
    names = "train.loss", "train.num_examples", "train.non_finite_clients", "aggregator.zeroed_count"
    assert (report.delta, report.uncovered) == (1e-6, names)
    assert str(report).endswith(f"at delta = 1e-06; not covered: {', '.join(names)}")


def test_no_noise_is_no_privacy():
    assert privacy_spent(Private.gaussian_fixed(0, 10, 1), POISSON, 1, 1e-5).epsilon == np.inf


@pytest.mark.parametrize(
    ("build", "sampling", "text"),
    [
        (lambda: private_fed_avg(None), POISSON, "not differentially private"),
        (lambda: private_fed_avg(Private.tree_aggregation(1, 10, 1)), POISSON, "twice in one tree"),
        (private_fed_avg, DisjointSampling(), "drawn afresh"),
        (lambda: private_fed_avg(aggregators.zeroing_factory(ADAPTIVE_BOUND, GAUSSIAN)), POISSON, "adaptive"),
        (lambda: private_fed_avg(local_weights=["dense/bias"]), POISSON, "carry a state"),
        (lambda: algorithms.build_scaffold(MODEL, SGD, model_aggregator=GAUSSIAN), POISSON, "without noise"),
        (
            lambda: algorithms.build_weighted_mime_lite(
                MODEL, build_sgdm(0.1, 0.9), model_aggregator=GAUSSIAN, client_weighting="uniform"
            ),
            POISSON,
            "without noise",
        ),
    ],
)
def test_an_epsilon_that_would_not_hold_is_refused(build, sampling, text):
    process = build()
    with pytest.raises(ValueError, match=text):
        privacy_spent(process, sampling, 0, 1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: algorithms.build_weighted_fed_avg(MODEL, SGD, model_aggregator=GAUSSIAN),
        lambda: algorithms.build_fed_sgd(MODEL, model_aggregator=aggregators.clipping_factory(1, GAUSSIAN)),
        lambda: aggregators.MeanFactory(GAUSSIAN),
        lambda: aggregators.UnweightedMeanFactory(aggregators.HadamardTransformFactory(GAUSSIAN)),
        lambda: GAUSSIAN.create(np.float32, np.float32),
    ],
)
def test_a_weighted_private_mean_is_refused(build):
    with pytest.raises(TypeError, match="differentially private"):
        build()


def test_non_trainable_weights_are_frozen():
    model = build_model(layers.BatchNormalization())
    with pytest.warns(ft.FedtypesWarning, match="moving_mean' keep their first values"):
        state, _ = run(private_fed_avg(model=model), CLIENTS)
    assert_same(state.global_model_weights.non_trainable, model.initial_weights.non_trainable)
    with pytest.raises(TypeError, match="cannot be averaged without noise"):
        private_fed_avg(model=model, non_trainable="average")


def test_an_empty_round_adds_its_noise():
    state, metrics = run(private_fed_avg(), [])
    noise = GAUSSIAN.create(ft.learning.weights_type_from_model(MODEL).trainable)
    expected = START - flat(noise.next(noise.initialize(), []).result)
    assert np.all(expected != START)
    np.testing.assert_allclose(flat(state.global_model_weights), expected, atol=1e-6)
    assert metrics["finalizer"]["skipped"] == 0


@pytest.mark.parametrize(
    ("sampling", "make"), [(POISSON, Private.gaussian_fixed), (DisjointSampling(), Private.tree_aggregation)]
)
def test_calibration_finds_the_least_noise(sampling, make):
    noise = calibrate_noise(2.0, 1e-5, sampling, 100)
    enough, less = (
        privacy_spent(make(z, 10, 1), sampling, 100, 1e-5).epsilon for z in (noise, noise / 1.002)
    )
    assert enough <= 2.0 < less


def test_a_budget_that_no_noise_meets():
    with pytest.raises(ValueError, match="no noise multiplier"):
        calibrate_noise(1e-6, 1e-9, DisjointSampling(), 100)


@pytest.mark.filterwarnings("error")
def test_weights_that_are_meant_to_be_frozen_give_no_warning():
    assert private_fed_avg(model=build_model(layers.BatchNormalization()), non_trainable="frozen").mechanism
    assert private_fed_avg(model=build_model(layers.Dense(2, trainable=False))).mechanism


def epsilon(noise, sampling, rounds=10, **options):
    return privacy_spent(Private.gaussian_fixed(noise, 10, 1), sampling, rounds, 1e-5, **options).epsilon


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("accountant", ["rdp", "pld"])
@pytest.mark.parametrize("sampling", [POISSON, FixedSizeSampling(100, 10)])
def test_extreme_noise_overflows_to_the_safe_side(sampling, accountant):
    for noise in (1e-300, 1e-160, 1e-90, 1e-10):
        assert epsilon(noise, sampling, accountant=accountant) > 1e18
    assert 0 <= epsilon(1e200, sampling, accountant=accountant) < 0.01


@pytest.mark.parametrize("sampling", [FixedSizeSampling(100, 90), FixedSizeSampling(100, 60)])
def test_sampling_never_costs_more_than_taking_everyone(sampling):
    everyone = dp.rdp.RdpAccountant().compose(dp.GaussianDpEvent(5.0), 100).get_epsilon(1e-5)
    assert everyone / 2 < epsilon(10.0, sampling, 100) <= everyone * (1 + 1e-12)


@pytest.mark.parametrize(("rounds", "trees"), [(3, [3]), (12, [4]), (14, [4, 2]), (30, [4, 4, 4])])
def test_the_trees_of_one_epoch_cost_as_much_as_one(rounds, trees):
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_SPECIAL)
    expected = accountant.compose(dp.ComposedDpEvent([tree(size) for size in trees])).get_epsilon(1e-5)
    private = Private.tree_aggregation(1.3, 10, 1, restart_every=4)
    assert privacy_spent(private, DisjointSampling(12), rounds, 1e-5).epsilon == pytest.approx(expected)


def test_a_tree_must_end_with_its_epoch():
    private = Private.tree_aggregation(1.3, 10, 1, restart_every=5)
    assert privacy_spent(private, DisjointSampling(12), 12, 1e-5).epsilon > 0
    with pytest.raises(ValueError, match="twice in one tree"):
        privacy_spent(private, DisjointSampling(12), 13, 1e-5)


def test_privacy_loss_distributions_give_a_lower_epsilon():
    expected = dp.pld.PLDAccountant().compose(SAMPLED).get_epsilon(1e-5)
    assert epsilon(1.3, POISSON, 20, accountant="pld") == pytest.approx(expected)
    assert expected < epsilon(1.3, POISSON, 20)
    five_levels = dp.pld.PLDAccountant().compose(dp.GaussianDpEvent(9.0), 5).get_epsilon(1e-5)
    found = privacy_spent(
        Private.tree_aggregation(9.0, 10, 1), DisjointSampling(), 20, 1e-5, accountant="pld"
    )
    assert found.epsilon == pytest.approx(five_levels)
    drawn = FixedSizeSampling(200, 10)
    assert epsilon(9.0, drawn, accountant="pld") == epsilon(9.0, drawn)
    noise = calibrate_noise(0.02, 1e-5, POISSON, 20, accountant="pld")
    assert epsilon(noise, POISSON, 20, accountant="pld") <= 0.02 < epsilon(noise, POISSON, 20)
    with pytest.raises(ValueError, match="did you mean 'pld'"):
        epsilon(1.0, POISSON, accountant="plt")
