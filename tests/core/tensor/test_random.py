import collections
import math

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.tensor.operands import apply
from fedtypes.core.tensor.primitives.elementwise import THREEFRY
from fedtypes.ops import random
from tests.core.tensor.cases import assert_gradient, assert_same

KEY = random.key(7)
COUNT = 40_000
KOLMOGOROV_SMIRNOV_LIMIT = 1.95 / math.sqrt(COUNT)  # A true distribution exceeds it once in a thousand.


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(key, counter, expected):
    assert apply(THREEFRY, np.uint64(key), np.uint64(counter)) == expected


def draw_all(key, x):
    first, second = random.split(random.fold_in(key, x.shape[0]))
    return (
        random.uniform(first, x.shape, minval=-1, maxval=x + 1),
        random.normal(second, x.shape),
        random.normal(second, (), np.float64),
        random.bernoulli(first, x),
        random.permutation(key, x),
        random.permutation(key, x.shape[0]),
    )


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_key_gives_the_same_numbers_traced_or_not(rows):
    x = np.linspace(0, 1, rows * 3, dtype=np.float32).reshape(rows, 3)
    traced = ft.numpy_computation(lambda seed, x: draw_all(random.key(seed), x), "int32", "float32[?,3]")
    assert_same(traced(-7, x), draw_all(random.key(-7), x), slack=0)


def distance(samples, cdf):
    return np.max(
        np.abs(cdf(np.sort(samples).astype(np.float64)) - (np.arange(len(samples)) + 0.5) / len(samples))
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_and_normal_have_their_distributions(dtype):
    uniform, normal = random.uniform(KEY, COUNT, dtype, 2, 5), random.normal(KEY, COUNT, dtype)
    assert uniform.dtype == normal.dtype == dtype
    assert 2 <= uniform.min() < uniform.max() < 5
    assert distance(uniform, lambda x: (x - 2) / 3) < KOLMOGOROV_SMIRNOV_LIMIT
    assert distance(normal, np.vectorize(lambda x: (1 + math.erf(x / 2**0.5)) / 2)) < KOLMOGOROV_SMIRNOV_LIMIT
    assert np.mean(normal.astype(np.float64) ** 4) == pytest.approx(3, abs=4 * math.sqrt(96 / COUNT))


def test_bernoulli_has_its_probability():
    means = random.bernoulli(KEY, np.float32([0, 0.1, 1]), (COUNT, 3)).mean(0)
    assert (means[0], means[2]) == (0, 1)
    assert means[1] == pytest.approx(0.1, abs=4 * 0.3 / math.sqrt(COUNT))


def test_all_permutations_are_as_likely():
    counts = collections.Counter(tuple(random.permutation(key, 3)) for key in random.split(KEY, 600))
    assert len(counts) == 6
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 20.5  # χ² at one in a thousand.


def test_related_keys_give_unrelated_numbers():
    keys = [KEY, random.key(8), *random.split(KEY, 3), *(random.fold_in(KEY, i) for i in range(3))]
    correlations = np.corrcoef([random.normal(key, 10_000) for key in keys]) - np.eye(len(keys))
    assert np.abs(correlations).max() < 0.04


def test_a_gradient_flows_through_bounds_and_permutations():
    def loss(x):
        return np.sum(random.uniform(KEY, 3, np.float64, x, x + 2) * random.permutation(KEY, x))

    assert_gradient(loss, ["float64[3]"], [np.array([0.1, 0.5, 2.0])])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: random.normal(7), "random.key"),
        (lambda: random.normal(random.split(KEY)), r"found uint64\[2\]"),
        (lambda: random.key(0.5), "one integer"),
        (lambda: random.fold_in(KEY, [1, 2]), "one integer"),
        (lambda: random.uniform(KEY, 2, np.int32), "must be floats"),
        (lambda: random.normal(KEY, 2, np.int32), "must be floats"),
        (lambda: random.split(KEY, -1), "negative"),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises(ft.FedtypesError, match=message):
        attempt()
