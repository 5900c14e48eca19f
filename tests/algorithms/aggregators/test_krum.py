"""Krum tells whom it chose, and what it does when a cohort is too small for it."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms.aggregators import KrumFactory, clipping_factory
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import CLIENTS, MODEL, assert_same

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
VALUES = [9.0, 1.0, 1.5, 1.25, 2.5]


def aggregate(factory, values, weights=None):
    process = factory.create(np.float32, None if weights is None else np.float32)
    return process.next(process.initialize(), values, *([] if weights is None else [weights]))


def test_the_selected_are_positions_in_the_whole_cohort(backend):
    assert aggregate(KrumFactory(1), VALUES).measurements["selected"].tolist() == [3]
    values, weights = [1.25, *VALUES[:3], 1.25, *VALUES[3:]], [0, 1, 1, 1, 0, 1, 1]
    _, result, measured = aggregate(KrumFactory(1, 2), values, weights)
    assert (result, measured["selected"].tolist(), measured["too_few_clients"]) == (1.125, [5, 2], 0)


def test_fewer_clients_than_places_leave_some_empty():
    _, result, measured = aggregate(KrumFactory(0, 4), [1.0, 2.0, 6.0], [1, 1, 1])
    assert (result, measured["selected"].tolist()) == (3, [0, 1, 2, -1])


@pytest.mark.parametrize(("factory", "needed"), [(KrumFactory(2), 7), (KrumFactory(1, 5), 6)])
def test_it_warns_outside_its_guarantee(factory, needed, backend):
    with pytest.warns(ft.FedtypesWarning, match=f"may select an attacker.* needs {needed} clients") as caught:
        aggregate(factory, VALUES)
    assert caught[0].filename == __file__


def test_the_warning_survives_saving(tmp_path):
    ft.save(KrumFactory(2).create(np.float32).next, tmp_path / "krum.ft")
    with pytest.warns(ft.FedtypesWarning, match="may select an attacker"):
        ft.load(tmp_path / "krum.ft")((), VALUES)


def test_too_few_clients_give_zeros_and_say_so():
    with pytest.warns(ft.FedtypesWarning, match="skipped a round: it needs at least 4 clients"):
        _, result, measured = aggregate(KrumFactory(1), VALUES, [1, 1, 1, 0, 0])
    assert (result, measured["selected"].tolist(), measured["too_few_clients"]) == (0, [-1], 1)


@pytest.mark.parametrize("factory", [KrumFactory(0), clipping_factory(9.0, KrumFactory(0))])
def test_a_round_that_is_too_small_moves_neither_the_model_nor_its_momentum(factory):
    process = ft.algorithms.build_weighted_fed_avg(
        MODEL, build_sgdm(0.1), build_sgdm(1.0, 0.9), model_aggregator=factory
    )
    before, metrics = process.next(process.initialize(), [CLIENTS[0]] * 3)
    assert metrics["finalizer"]["skipped"] == 0
    with pytest.warns(ft.FedtypesWarning, match="skipped a round"):
        after, metrics = process.next(before, [CLIENTS[0]] * 2)
    assert (metrics["finalizer"]["skipped"], metrics["finalizer"]["update_non_finite"]) == (1, 0)
    assert_same(
        (after.global_model_weights, after.finalizer), (before.global_model_weights, before.finalizer)
    )
