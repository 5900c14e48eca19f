"""Each client's account under DP-SGD, against dp-accounting itself."""

import collections

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from tests.algorithms.privacy.test_dp_sgd import SGD, batch_of, regression

dp_accounting = pytest.importorskip("dp_accounting")
SIZES = [40, 12, 3, 100]
DATA = simulation.ClientData.from_arrays(
    batch_of(np.ones((sum(SIZES), 2)), np.arange(sum(SIZES))), np.repeat(np.arange(4), SIZES)
)


def selection(**options):
    options = {"batch_size": 4, "poisson_batches": True} | options
    return simulation.ClientSelection(DATA, simulation.UniformSampler(4, 2, seed=1), **options)


def private(noise, **options):
    return algorithms.build_weighted_fed_avg(
        regression(), SGD, dp_sgd=algorithms.DPSGD(noise, 1, 4), **options
    )


def epsilons(process, select, rounds, folder=None, **options):
    manager = ft.program.MemoryReleaseManager()
    saving = folder and ft.program.FileProgramStateManager(folder)
    options = {"delta": 1e-5, "metrics_managers": [manager], "program_state_manager": saving} | options
    simulation.run_training_process(process, select, rounds, **options)
    return [metrics["privacy"]["epsilon"] for metrics in manager.values().values() if "privacy" in metrics]


def expected(noises, epochs=1):
    """The largest epsilon after each round, whose noise multipliers these are."""
    accountants, found = collections.defaultdict(dp_accounting.rdp.RdpAccountant), []
    for number, noise in enumerate(noises, 1):
        for i in selection().sampler.sample(number):
            step = dp_accounting.PoissonSampledDpEvent(
                min(1, 4 / SIZES[i]), dp_accounting.GaussianDpEvent(noise)
            )
            accountants[i].compose(step, epochs * max(1, round(SIZES[i] / 4)))
        found.append(max(each.get_epsilon(1e-5) for each in accountants.values()))
    return found


def test_poisson_batches_take_each_example_independently():
    select = simulation.ClientSelection(DATA, batch_size=4, epochs=300, poisson_batches=True)
    batches = [batch["y"].astype(int) for batch in select(1)[0]]
    taken = np.array([np.bincount(batch, minlength=40) for batch in batches])
    assert taken.shape == (3000, 40) and taken.max() == 1
    np.testing.assert_allclose(taken.mean(0), 0.1, atol=0.025)
    assert np.var(taken.sum(1)) == pytest.approx(40 * 0.1 * 0.9, rel=0.1)
    assert np.mean(taken.sum(1) == 0) == pytest.approx(0.9**40, rel=0.4)
    assert abs(np.corrcoef(taken[1:].ravel(), taken[:-1].ravel())[0, 1]) < 0.02
    assert [len(batch["y"]) for batch in select(1)[2]] == [3] * 300
    assert [len(batch["y"]) for batch in select(2)[0]] != list(map(len, batches))


def test_the_back_ends_agree_on_poisson_batches(backend):
    found = simulation.run_training_process(private(0.5), selection(epochs=3), 2)
    with ft.LocalExecutor(backend="numpy"):
        wanted = simulation.run_training_process(private(0.5), selection(epochs=3), 2)
    np.testing.assert_allclose(
        found.global_model_weights.trainable, wanted.global_model_weights.trainable, 1e-4
    )


def test_the_loop_reports_the_largest_epsilon_of_any_client():
    np.testing.assert_allclose(epsilons(private(2), selection(epochs=2), 6), expected([2] * 6, 2), 1e-3)


def test_the_published_setting():
    data = simulation.ClientData.from_arrays({"x": np.zeros(60_000, np.uint8)}, np.zeros(60_000, int))
    select = simulation.ClientSelection(data, batch_size=2048, poisson_batches=True)
    assert simulation.calibrate_dp_sgd(2.591, 1e-5, select, 40) == pytest.approx(2.15, rel=2e-3)


def test_a_resumed_run_pays_for_each_round_as_it_was_trained(tmp_path):
    assert epsilons(private(1.5), selection(), 3, tmp_path, delta=None) == []
    found = epsilons(private(4), selection(), 6, tmp_path)
    np.testing.assert_allclose(found, expected([1.5] * 3 + [4] * 3)[3:], 1e-3)


def test_the_loop_stops_before_a_client_would_pass_the_budget():
    spent = expected([2] * 12)
    found = epsilons(private(2), selection(), 12, target_epsilon=0.999 * spent[-1])
    assert len(found) == spent.index(spent[-1]) > 1


def test_calibrated_noise_just_meets_the_target():
    noise = simulation.calibrate_dp_sgd(3.0, 1e-5, selection(), 5)
    assert 2.98 < epsilons(private(noise), selection(), 5, target_epsilon=3.0)[4] <= 3.0


def test_a_client_s_own_epochs_repeat_its_batches_and_are_paid_for():
    select = selection(settings={"epochs": 4})
    found = epsilons(private(4, client_settings=select.settings_type), select, 3)
    np.testing.assert_allclose(found, expected([2] * 3), 1e-3)


def test_shuffled_batches_have_no_epsilon_even_after_a_resume(tmp_path):
    shuffled = selection(poisson_batches=False, shuffle=True)
    with pytest.raises(ValueError, match="independently"):
        epsilons(private(1), shuffled, 1)
    epsilons(private(1), shuffled, 1, tmp_path, delta=None)
    with pytest.raises(ValueError, match="in earlier rounds"):
        epsilons(private(1), selection(), 2, tmp_path)


def test_a_run_without_noise_cannot_resume_as_a_private_one(tmp_path):
    epsilons(algorithms.build_weighted_fed_avg(regression(), SGD), selection(), 1, tmp_path, delta=None)
    with pytest.raises(ft.FedtypesError, match="example_accounts"):
        epsilons(private(1), selection(), 2, tmp_path)


def test_two_batch_sizes_are_refused():
    with pytest.raises(ValueError, match="selection's is 5"):
        epsilons(private(1), selection(batch_size=5), 1)


def test_the_report_names_fine_tuning_and_attackers_as_not_covered():
    options = {"dp_sgd": algorithms.DPSGD(1, 1, 4), "attack": algorithms.attacks.SignFlip()}
    process = algorithms.build_fed_avg_with_fine_tuning(regression(), SGD, **options)
    select, manager = selection(settings={"hostile": True}), ft.program.MemoryReleaseManager()
    simulation.run_training_process(process, select, 1, metrics_managers=[manager], delta=1e-5)
    names = manager.values()[1]["privacy"]["not_covered"]
    assert "personal models" in names and "hostile clients" in names


def test_examples_that_preprocessing_repeats_have_no_epsilon():
    def after(step):
        return simulation.ClientSelection(DATA.preprocess(step), batch_size=4, poisson_batches=True)

    assert epsilons(private(1), after(lambda data: data.shuffle(0)), 1)
    twice = after(lambda data: data.repeat(2))
    assert epsilons(private(1), twice, 1, delta=None) == []
    with pytest.raises(ValueError, match="more elements than it gets"):
        epsilons(private(1), twice, 1)
    with pytest.raises(ValueError, match="more elements than it gets"):
        simulation.calibrate_dp_sgd(1.0, 1e-5, twice, 1)
