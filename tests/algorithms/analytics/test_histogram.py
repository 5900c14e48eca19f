"""The histogram with a threshold, against `collections.Counter` and the Laplace distribution."""

import collections
import math

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms.analytics import build_histogram


def released(process, clients):
    return dict(process.next(process.initialize(), clients).result)


def test_worked_values():
    process = build_histogram("str", 2, threshold=2)
    assert released(process, [["a", "a", "b"], ["a", "c"], ["a", "b"]]) == {"a": 3, "b": 2}
    assert (process.epsilon, process.delta) == (math.inf, 0)
    private = build_histogram("str", epsilon=1, delta=1e-5)
    assert (private.threshold, private.epsilon, private.delta) == (pytest.approx(11.819778), 1, 1e-5)
    with pytest.raises(ValueError, match="read its `epsilon`"):
        ft.algorithms.privacy_spent(private, ft.algorithms.PoissonSampling(1.0), 1, 1e-5)
    assert str(process.next.type_signature) == (
        "(<state=uint64@SERVER,client_keys={str*}@CLIENTS>"
        " -> <state=uint64@SERVER,result=<key=str,clients=int64>*@SERVER,measurements=<>@SERVER>)"
    )


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize(
    ("key_type", "keys"), [("int64", [0, -1, 2**62, 7, 8, 9]), ("str", ["", "a", "A", "a ", "größer", "字"])]
)
def test_each_client_gives_its_first_distinct_keys(key_type, keys, backend):
    rng = np.random.default_rng(0)
    clients = [[keys[i] for i in rng.integers(6, size=size)] for size in rng.integers(8, size=30)]
    counts = collections.Counter(key for own in clients for key in list(dict.fromkeys(own))[:3])
    least = sorted(counts.values())[2]
    found = released(build_histogram(key_type, 3, threshold=least), clients)
    assert list(found.items()) == sorted((key, n) for key, n in counts.items() if n >= least)


@pytest.mark.parametrize("clients", [[], [[], []]])
def test_no_keys_release_nothing_even_under_a_threshold_that_noise_reaches(clients):
    assert released(build_histogram("str", 1, epsilon=0.1, delta=0.99), clients) == {}


def test_the_noise_is_laplace_of_scale_k_over_epsilon_and_fresh_in_each_call():
    process = build_histogram("int32", 1000, epsilon=2000, delta=1e-3)
    clients = [ft.Dataset.from_tensor_slices(np.arange(1000, dtype=np.int32))] * 14
    state, first, _ = process.next(process.initialize(), clients)
    noise = np.array([count for _, count in first]) - 14
    assert (len(noise), np.mean(np.abs(noise))) == (1000, pytest.approx(0.5, rel=0.1))
    assert np.std(noise) == pytest.approx(0.5 * 2**0.5, rel=0.1)
    assert dict(process.next(state, clients).result) != dict(first)


def test_a_lone_clients_keys_show_as_seldom_as_delta_allows():
    process = build_histogram("int32", 50, epsilon=1, delta=0.25)
    state, shown = process.initialize(), 0
    for _ in range(100):
        state, bins, _ = process.next(state, [ft.Dataset.from_tensor_slices(np.arange(50, dtype=np.int32))])
        shown += len(list(bins))
    assert 12 <= shown <= 38


@pytest.mark.parametrize(
    ("key_type", "options", "words"),
    [
        ("str", {}, "either a `threshold`"),
        ("str", {"epsilon": 1}, "either a `threshold`"),
        ("str", {"threshold": 2, "epsilon": 1, "delta": 0.1}, "either a `threshold`"),
        ("str", {"epsilon": 0, "delta": 0.1}, "`epsilon` must"),
        ("str", {"threshold": 2, "max_keys_per_client": 10**9}, "`max_keys_per_client` must"),
        ("float32", {"threshold": 2}, "one string or one integer"),
    ],
)
def test_refusals(key_type, options, words):
    with pytest.raises(ft.FedtypesError, match=words):
        build_histogram(key_type, **options)
