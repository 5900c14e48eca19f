import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedtypes as ft

GRAPH = "{int32[?]}@CLIENTS", "{float32[?]}@CLIENTS"
gossip = ft.federated_computation(ft.federated_gossip, "{float32[2]}@CLIENTS", *GRAPH)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 6), max_size=7), st.integers(0, 100))
def test_each_client_adds_its_neighbours_in_the_order_that_it_lists(degrees, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(len(degrees), 2)).astype(np.float32)
    neighbors = [rng.integers(len(degrees), size=degree) for degree in degrees]
    weights = [rng.normal(size=degree).astype(np.float32) for degree in degrees]
    expected = [
        sum((w * values[j] for j, w in zip(*own)), np.zeros(2, np.float32)) for own in zip(neighbors, weights)
    ]
    np.testing.assert_array_equal(gossip(values, neighbors, weights), expected)


def test_a_neighbour_of_weight_zero_adds_nothing(backend):
    mixed = gossip([[1.0, 2.0], [np.nan, np.inf]], [[0, 1], [1]], [[0.5, 0.0], [0.0]])
    np.testing.assert_array_equal(mixed, [[0.5, 1.0], [0.0, 0.0]])


def test_structs_and_shared_operands_mix_too(backend):
    @ft.federated_computation("{float64}@CLIENTS", "{float32[70000]}@CLIENTS")
    def complete(small, large):
        everyone = ft.federated_value(np.arange(2), ft.CLIENTS)
        halves = ft.federated_value(np.full(2, 0.5), ft.CLIENTS)
        return ft.federated_gossip({"small": small, "large": large}, everyone, halves)

    large = np.arange(140000, dtype=np.float32).reshape(2, -1)
    for client in complete([1.0, 2.0], large):
        assert client["small"] == 1.5
        np.testing.assert_array_equal(client["large"], large.mean(0))


def test_a_ring_of_ten_thousand_needs_no_dense_matrix():
    count = 10_000
    values = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    neighbors = (np.arange(count)[:, None] + [-1, 1]).astype(np.int32) % count
    with ft.LocalExecutor(backend="numpy"):
        tracemalloc.start()
        mixed = gossip(values, neighbors, np.full((count, 2), 0.5, np.float32))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    np.testing.assert_array_equal(mixed, (np.roll(values, 1, 0) + np.roll(values, -1, 0)) / 2)
    assert peak < count * count / 4


@pytest.mark.parametrize(
    ("neighbors", "message"),
    [([2], "neighbor 2 is no position"), ([-1], "neighbor -1"), ([0, 1], "2 neighbors and 1 weights")],
)
def test_a_wrong_neighbourhood_names_its_client(neighbors, message, backend):
    with pytest.raises(ValueError, match=f"client 1: .*{message}"):
        gossip(np.zeros((2, 2)), [[1], neighbors], [[1.0], [1.0]])


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (("{int32}@CLIENTS", *GRAPH), "needs floats"),
        (("float32@SERVER", *GRAPH), "needs a value at CLIENTS"),
        (("{float32}@CLIENTS", *GRAPH[::-1]), "neighbors must be a vector of integers"),
        (("{float32}@CLIENTS", GRAPH[0], "{float32}@CLIENTS"), "weights must be a vector of floats"),
        (("{float32}@CLIENTS", "{int32[2]}@CLIENTS", "{float32[3]}@CLIENTS"), "one weight for each neighbor"),
    ],
)
def test_the_type_rule_refuses(types, message):
    with pytest.raises(TypeError, match=message):
        ft.federated_computation(ft.federated_gossip, *types)
