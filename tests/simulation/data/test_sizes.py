"""Partitions of set sizes, and the limit on a population's examples."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import ClientData, partition_by_sizes, partition_inner_dirichlet

LABELS = np.arange(3000) % 10


def sizes(partition):
    return [len(part) for part in partition]


def test_sizes_take_consecutive_rows_unless_they_are_shuffled():
    assert [part.tolist() for part in partition_by_sizes(7, [1, 3, 2])] == [[0], [1, 2, 3], [4, 5]]
    rows = np.concatenate(partition_by_sizes(LABELS, [1000, 2000], shuffle=True))
    assert np.array_equal(np.sort(rows), np.arange(3000)) and rows[:1000].max() > 1000


@pytest.mark.parametrize(
    ("rule", "expected"), [("linear", [16, 33, 51]), ("square", [7, 28, 65]), ("exponential", [9, 24, 67])]
)
def test_growing_sizes_round_down_and_the_last_client_gets_the_rest(rule, expected):
    assert sizes(partition_by_sizes(100, rule, num_clients=3)) == expected


@pytest.mark.parametrize("alpha", [1e-6, 0.5, 1e6])
def test_inner_dirichlet_fills_every_client_with_examples_of_its_own(alpha):
    even = partition_inner_dirichlet(LABELS, 7, alpha)
    assert sizes(even) == [429] * 4 + [428] * 3
    assert np.array_equal(np.sort(np.concatenate(even)), np.arange(3000))
    given = partition_inner_dirichlet(LABELS, alpha=alpha, sizes=[5, 900, 40])
    assert sizes(given) == [5, 900, 40] and len(set(np.concatenate(given))) == 945
    assert np.array_equal(even[0], partition_inner_dirichlet(LABELS, 7, alpha)[0])
    assert not np.array_equal(even[0], partition_inner_dirichlet(LABELS, 7, alpha, seed=1)[0])


def test_inner_dirichlet_is_distributed_as_the_plain_loop():
    labels, room = np.repeat([0, 1, 2], [4, 10, 16]), [4, 26]

    def plain(random):
        shares, left, held = random.dirichlet([0.5] * 3, 2), np.bincount(labels), np.zeros((2, 3))
        for _ in labels:
            client = random.choice(np.flatnonzero(held.sum(axis=1) < room))
            weights = shares[client] * (left > 0)
            label = random.choice(3, p=weights / weights.sum())
            held[client, label] += 1
            left[label] -= 1
        return held[0]

    expected = np.array([plain(np.random.default_rng(seed)) for seed in range(600)])
    parts = (partition_inner_dirichlet(labels, sizes=room, seed=seed)[0] for seed in range(600))
    found = np.array([np.bincount(labels[part], minlength=3) for part in parts])
    np.testing.assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.2)
    np.testing.assert_allclose(found.std(axis=0), expected.std(axis=0), atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [2000, 1001]}, "add up to 3001"),
        ({"sizes": [5, 0]}, "at least 1"),
        ({"sizes": [0.5, 0.5]}, "must be an integer"),
        ({"sizes": 5}, "must list"),
        ({"sizes": [5], "num_clients": 2}, "1 sizes for 2 clients"),
        ({"sizes": "linear"}, "give `num_clients`"),
        ({"sizes": "squares", "num_clients": 2}, "did you mean 'square'"),
        ({"sizes": "exponential", "num_clients": 1000}, "the first gets none"),
    ],
)
@pytest.mark.parametrize("partition", [partition_by_sizes, partition_inner_dirichlet])
def test_sizes_that_cannot_be_met_are_refused(partition, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        partition(LABELS, **options)


def test_a_limit_keeps_every_client_and_a_share_of_its_own_examples():
    parts = [[], [0], np.arange(1, 102), np.arange(102, 1003)]
    data = ClientData.from_partition(np.arange(1003), parts)
    limited = data.limit(103)
    assert limited.client_sizes.tolist() == [0, 1, 11, 91]
    for dataset, part in zip(limited.datasets(), parts):
        assert len(set(dataset) & set(part)) == len(dataset)
    assert not np.array_equal(limited.to_arrays(), data.limit(103, seed=1).to_arrays())
    assert data.limit(5000).client_sizes.tolist() == [0, 1, 101, 901]
    with pytest.raises(ValueError, match="2 examples are too few for 3 clients"):
        data.limit(2)
