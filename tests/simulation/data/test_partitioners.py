import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes.simulation import (
    partition_by_labels,
    partition_dirichlet,
    partition_iid,
    partition_power_law,
    partition_shards,
)

LABELS = np.arange(6000) % 10
each_partitioner = pytest.mark.parametrize(
    "partition",
    [partition_iid, partition_dirichlet, partition_by_labels, partition_shards, partition_power_law],
)


def label_counts(parts):
    return np.array([np.bincount(LABELS[part], minlength=10) for part in parts])


def is_disjoint_and_complete(parts, total):
    return np.array_equal(np.sort(np.concatenate(parts)), np.arange(total))


@each_partitioner
@settings(max_examples=40)
@given(st.lists(st.integers(-1, 4), min_size=1, max_size=40), st.integers(1, 12), st.integers(0, 9))
def test_a_partition_is_disjoint_and_complete_or_says_why_not(partition, labels, num_clients, seed):
    counts = np.unique(labels, return_counts=True)[1]
    possible = {
        partition_shards: len(labels) >= 2 * num_clients,
        partition_by_labels: np.minimum(counts, num_clients).sum() >= 2 * num_clients >= len(counts),
    }.get(partition, len(labels) >= num_clients)
    if not possible:
        with pytest.raises(ft.FedtypesError, match=r"too few|only \d labels|cannot hold all"):
            partition(labels, num_clients, seed=seed)
        return
    parts = partition(labels, num_clients, seed=seed)
    assert len(parts) == num_clients
    assert all(map(len, parts))
    assert is_disjoint_and_complete(parts, len(labels))
    if partition is partition_by_labels:
        assert {len(set(np.take(labels, part))) for part in parts} == {2}


@each_partitioner
def test_the_seed_fixes_the_partition(partition):
    first, again, other = ([part.tolist() for part in partition(LABELS, 20, seed=seed)] for seed in (1, 1, 2))
    assert first == again != other


@each_partitioner
def test_a_clients_examples_are_not_sorted_by_label(partition):
    part = max(partition(np.sort(LABELS), 5), key=len)
    assert np.count_nonzero(np.diff(np.sort(LABELS)[part])) > len(part) / 10


@each_partitioner
def test_labels_may_be_a_column_or_text(partition):
    expected = np.concatenate(partition(LABELS, 7))
    for labels in (LABELS[:, None], LABELS.astype(str), LABELS.astype(np.float32)):
        assert np.array_equal(np.concatenate(partition(labels, 7)), expected)


def test_iid_parts_are_even():
    assert {len(part) for part in partition_iid(100, 7)} == {14, 15}


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_dirichlet_shares_have_the_variance_of_their_distribution(alpha):
    shares = [label_counts(partition_dirichlet(LABELS, 10, alpha, seed=seed)) / 600 for seed in range(20)]
    assert np.var(shares) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("alpha", [1e-9, 0.01, 1e9])
@pytest.mark.parametrize("min_size", [10, 20])
def test_dirichlet_meets_a_minimum_that_luck_never_would(alpha, min_size, balance):
    parts = partition_dirichlet(LABELS, 300, alpha, min_size=min_size, balance=balance)
    assert min(map(len, parts)) >= min_size
    assert is_disjoint_and_complete(parts, 6000)


def test_a_balanced_client_takes_no_label_once_it_has_the_mean_size():
    counts = label_counts(partition_dirichlet(LABELS, 10, 0.5, balance=True))
    was_full = np.cumsum(counts, axis=1) - counts >= 600
    assert was_full.any()
    assert not counts[was_full].any()


def test_labels_are_shared_evenly_in_many_combinations():
    counts = label_counts(partition_by_labels(LABELS, 100, 3))
    assert set(counts.ravel()) == {0, 20}
    assert set(np.count_nonzero(counts, axis=1)) == {3}
    assert len(np.unique(counts, axis=0)) > 50


def test_shards_hold_one_label_each():
    counts = label_counts(partition_shards(LABELS, 100, 2))
    assert set(counts.ravel()) == {0, 30, 60}
    assert set(counts.sum(axis=1)) == {60}


def test_sizes_follow_the_power_law():
    sizes = sorted(map(len, partition_power_law(6000, 20, 1.5, min_size=5)), reverse=True)
    shares = np.arange(1, 21) ** -1.5
    np.testing.assert_allclose(sizes, 5 + 5900 * shares / shares.sum(), atol=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: partition_iid(LABELS, 0), "at least 1"),
        (lambda: partition_iid(LABELS, 2.0), "must be an integer"),
        (lambda: partition_iid(LABELS, 2, seed=None), "`seed` must be an integer"),
        (lambda: partition_iid({"y": LABELS}, 2), "labels"),
        (lambda: partition_dirichlet(LABELS, 2, 0), r"a number in \(0, inf\)"),
        (lambda: partition_dirichlet(LABELS, 2, np.nan), r"a number in \(0, inf\)"),
        (lambda: partition_dirichlet(np.eye(3), 2), "argmax"),
        (lambda: partition_dirichlet([0.5, 1.0], 2), "whole numbers"),
        (lambda: partition_dirichlet([np.nan, 1.0], 2), "whole numbers"),
        (lambda: partition_dirichlet([None, 1], 2), "one kind"),
        (lambda: partition_dirichlet(LABELS, 100, min_size=61), "at most 98 clients"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ft.FedtypesError, match=message):
        call()
