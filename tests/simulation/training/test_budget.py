"""Epsilon pays for each round as it was really trained, however often a run is resumed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms.aggregators import DifferentiallyPrivateFactory as Private
from fedtypes.learning import layers, losses, optimizers
from fedtypes.program import FileProgramStateManager, MemoryReleaseManager
from fedtypes.simulation import ClientData, ClientSelection, EpochSampler, PoissonSampler, UniformSampler

dp = pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")

ROWS = np.ones((8, 1), np.float32)
DATA = ClientData.from_arrays({"x": ROWS, "y": ROWS}, range(8))
MODEL = ft.learning.from_layers(
    [layers.Dense(1)], "<x=float32[?,1],y=float32[?,1]>", losses.MeanSquaredError()
)
POISSON, EPOCHS = PoissonSampler(8, 0.25), EpochSampler(8, 2)


@pytest.fixture
def train(tmp_path):
    def train(private, sampler, rounds, data=DATA, **options):
        sgd, memory = optimizers.build_sgdm(0.1), MemoryReleaseManager()
        with ft.LocalExecutor(backend="numpy"):
            ft.simulation.run_training_process(
                ft.algorithms.build_unweighted_fed_avg(MODEL, sgd, model_aggregator=private),
                ClientSelection(data, sampler, batch_size=1),
                rounds,
                program_state_manager=FileProgramStateManager(tmp_path),
                metrics_managers=[memory],
                **{"delta": 1e-5} | options,
            )
        return {number: metrics.get("privacy") for number, metrics in memory.values().items()}

    return train


def gaussian(noise):
    return Private.gaussian_fixed(noise, 2, 1.0)


def tree(noise):
    return Private.tree_aggregation(noise, 2, 1.0, restart_every=2)


def sampled(noise, rate=0.25):
    return dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))


def spent(*events, accountant=dp.rdp.RdpAccountant):
    return pytest.approx(accountant().compose(dp.ComposedDpEvent(list(events))).get_epsilon(1e-5))


def test_each_round_is_paid_for_at_its_own_noise_and_sampling(train):
    train(gaussian(np.float32(0.5)), POISSON, 2, delta=None)
    assert train(gaussian(5.0), POISSON, 3)[3]["epsilon"] == spent(sampled(0.5), sampled(0.5), sampled(5.0))
    earlier = sampled(0.5), sampled(0.5), sampled(5.0), sampled(5.0, 0.5)
    assert train(gaussian(5.0), PoissonSampler(8, 0.5), 4)[4]["epsilon"] == spent(*earlier)
    assert train(gaussian(2.0), UniformSampler(8, 8), 5)[5]["epsilon"] == spent(
        *earlier, dp.GaussianDpEvent(1)
    )


def test_a_target_counts_what_was_spent_before(train):
    epsilon = train(gaussian(1.0), POISSON, 2)[2]["epsilon"]
    assert train(gaussian(5.0), POISSON, 9, target_epsilon=epsilon) == {}


def test_the_other_accountant_composes_too(train):
    train(gaussian(4.0), POISSON, 1)
    expected = spent(sampled(4.0), sampled(6.0), accountant=dp.pld.PLDAccountant)
    assert train(gaussian(6.0), POISSON, 2, accountant="pld")[2]["epsilon"] == expected


def test_rounds_for_which_no_epsilon_held_are_not_forgotten(train):
    class Biased(UniformSampler):
        pass

    train(gaussian(1.0), Biased(8, 2), 1, delta=None)
    with pytest.raises(ValueError, match="how clients are sampled"):
        train(gaussian(1.0), POISSON, 2)


def test_an_epoch_costs_one_tree_until_its_order_changes(train):
    levels = [dp.GaussianDpEvent(2.0)] * 2
    assert train(tree(2.0), EPOCHS, 3)[3]["epsilon"] == spent(*levels)
    assert train(tree(2.0), EPOCHS, 4)[4]["epsilon"] == spent(*levels)
    assert train(tree(2.0), EPOCHS, 6)[6]["epsilon"] == spent(*levels * 2)
    assert train(tree(2.0), EpochSampler(8, 2, seed=1), 8)[8]["epsilon"] == spent(*levels * 3)


def test_a_change_inside_a_tree(train):
    train(tree(1.0), EPOCHS, 1)
    with pytest.raises(ValueError, match="changes inside a tree, after round 1"):
        train(tree(1.0), EpochSampler(8, 2, seed=1), 2)
    assert train(tree(9.0), EPOCHS, 2)[2]["epsilon"] == spent(*[dp.GaussianDpEvent(1.0)] * 2)


def test_a_checkpoint_without_an_account_resumes_and_says_what_is_assumed(train, tmp_path):
    shutil.copytree(Path(__file__).with_name("stored") / "private", tmp_path, dirs_exist_ok=True)
    with pytest.warns(ft.FedtypesWarning, match="no privacy account of rounds 1 to 2"):
        assert train(gaussian(1.0), POISSON, 3)[3]["epsilon"] == spent(*[sampled(1.0)] * 3)
    assert train(gaussian(2.0), POISSON, 4)[4]["epsilon"] == spent(*[sampled(1.0)] * 3, sampled(2.0))


@pytest.mark.parametrize(("scaling", "is_named"), [("standard", True), ({"x": (0, 1)}, False)])
def test_a_schema_that_is_fitted_to_the_clients_is_not_covered(train, scaling, is_named):
    pytest.importorskip("pyarrow")
    table = {"user": range(8), "x": np.arange(8.0), "y": [[1.0]] * 8}
    data = ClientData.from_dataframe(table, "user", label="y", scaling=scaling)
    assert ("schema" in train(gaussian(1.0), POISSON, 1, data)[1]["not_covered"]) == is_named
