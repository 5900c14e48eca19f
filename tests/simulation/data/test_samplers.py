import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import EpochSampler, PoissonSampler, UniformSampler


def taken(sampler, rounds):
    """Whether each client takes part in each round."""
    return np.array([np.bincount(sampler.sample(r + 1), minlength=sampler.population) for r in range(rounds)])


@pytest.mark.parametrize(
    ("kind", "amount"), [(UniformSampler, 10), (PoissonSampler, 0.1), (EpochSampler, 10)]
)
def test_a_cohort_depends_only_on_the_seed_and_the_round(kind, amount):
    unbroken = taken(kind(100, amount, seed=3), 30)
    assert np.array_equal(kind(100, amount, seed=3).sample(25), np.flatnonzero(unbroken[24]))
    assert len(np.unique(unbroken, axis=0)) == 30
    assert not np.array_equal(unbroken, taken(kind(100, amount, seed=4), 30))


def test_uniform_cohorts_have_one_size_and_favour_nobody():
    rounds = taken(UniformSampler(20, 5), 2000)
    assert (set(rounds.sum(axis=1)), rounds.max()) == ({5}, 1)
    np.testing.assert_allclose(rounds.mean(axis=0), 0.25, atol=0.04)


def test_poisson_takes_each_client_independently():
    rounds = taken(PoissonSampler(10, 0.2), 3000)
    np.testing.assert_allclose(rounds.mean(axis=0), 0.2, atol=0.03)
    np.testing.assert_allclose(np.cov(rounds.T), 0.16 * np.eye(10), atol=0.02)
    assert np.mean(rounds.sum(axis=1) == 0) == pytest.approx(0.8**10, abs=0.02)
    assert PoissonSampler(3, 1).sample(1).tolist() == [0, 1, 2]


def test_nobody_takes_part_twice_in_an_epoch():
    epochs = taken(EpochSampler(23, 5), 40).reshape(10, 4, 23).sum(axis=1)
    assert (set(epochs.sum(axis=1)), epochs.max()) == ({20}, 1)
    assert epochs.any(axis=0).all()


def test_a_huge_population_costs_no_memory():
    assert len(UniformSampler(10**12, 5).sample(1)) == 5
    assert 50 < len(PoissonSampler(10**12, 1e-10).sample(1)) < 150


@pytest.mark.parametrize(
    "call",
    [
        lambda: UniformSampler(3, 4),
        lambda: UniformSampler(3, 0),
        lambda: UniformSampler(["a", "b"], 1),
        lambda: UniformSampler(3, 1, seed=-1),
        lambda: UniformSampler(3, 1).sample(-1),
        lambda: PoissonSampler(3, 1.5),
        lambda: PoissonSampler(3, 0),
        lambda: EpochSampler(3, 4),
    ],
)
def test_wrong_arguments_are_refused(call):
    with pytest.raises(ft.FedtypesError):
        call()
