import numpy as np
import pytest

import fedtypes as ft
from fedtypes.ops import random

KEY, COUNT = random.key(0), 20_000


def shares(draws, size):
    return np.bincount(draws, minlength=size) / len(draws)


def test_randint_is_even_over_any_range():
    np.testing.assert_allclose(shares(random.randint(KEY, COUNT, -2, 3) + 2, 5), 0.2, atol=0.01)
    # The remainder of 64 bits would give the lowest third of this range half of the draws.
    wide = random.randint(KEY, COUNT, -(2**63), 2**62, np.int64)
    np.testing.assert_allclose(shares(wide // 2**62 + 2, 3), 1 / 3, atol=0.01)
    assert set(random.randint(KEY, 99, 254, 256, np.uint8).tolist()) == {254, 255}
    assert random.randint(KEY, (2, 2), [0, 5], [1, 6]).tolist() == [[0, 5], [0, 5]]


def test_categorical_follows_the_softmax():
    logits = np.float32([[0, 1e30], [np.log(3), 0], [-np.inf, 0]])
    draws = random.categorical(KEY, logits, axis=0, shape=(COUNT, 2))
    np.testing.assert_allclose(shares(draws[:, 0], 3), [0.25, 0.75, 0], atol=0.01)
    assert draws.dtype == np.int32 and draws[:, 0].max() == 1 and not draws[:, 1].any()


def test_laplace_has_its_distribution():
    draws, points = random.laplace(KEY, COUNT), np.float32([-3, -1, 0, 0.5, 2])
    expected = np.where(points < 0, np.exp(points) / 2, 1 - np.exp(-points) / 2)
    np.testing.assert_allclose(np.mean(draws[:, None] < points, axis=0), expected, atol=0.01)


def test_every_backend_draws_the_same(backend):
    def draw(key, logits, most):
        size = logits.shape[0]
        return random.randint(key, size, -3, most), random.categorical(key, logits), random.laplace(key, size)

    arguments = KEY, np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3), np.int32(10**9)
    found = ft.numpy_computation(draw, "uint64", "float32[?,3]", "int32")(*arguments)
    expected = draw(*arguments)
    np.testing.assert_array_equal(found[:2], expected[:2])
    np.testing.assert_allclose(found[2], expected[2], rtol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: random.randint(KEY, (), 3, 3), "below `maxval`"),
        (lambda: random.randint(KEY, (), 0, 2**31 + 1), "does not fit int32"),
        (lambda: random.randint(KEY, (), 0, 2.5), "must be integers"),
        (lambda: random.randint(KEY, (), 0, 2, np.float32), "gives integers"),
        (lambda: random.randint(KEY, (2,), [0, 1, 2], 5), "broadcast"),
        (lambda: random.categorical(KEY, [0.0, np.nan]), "without NaN"),
        (lambda: random.categorical(KEY, [-np.inf]), "above -inf"),
        (lambda: random.categorical(KEY, np.zeros((3, 2)), shape=(4,)), "broadcast"),
        (lambda: random.categorical(KEY, np.zeros(0)), "one class"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ft.FedtypesError, match=message):
        mistake()
