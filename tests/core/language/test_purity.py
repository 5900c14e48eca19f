"""Tracing warns of what it would get wrong in silence, and of nothing else."""

import datetime
import functools
import os
import random
import secrets
import time
from time import perf_counter

import numpy as np
import pytest

import fedtypes as ft

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")


RNG, LEGACY, OWN = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)


def helper():
    return RNG.normal()


class Noise:
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def draw(self):
        return self._rng.normal()

    def add(self, x):
        return x + self.draw()

    def __call__(self, x):
        return x + self.draw()


IMPURE = [
    lambda x: x + np.random.normal(),
    lambda x: x + random.random(),
    lambda x: x + RNG.normal(),
    lambda x: x + LEGACY.rand(),
    lambda x: x + OWN.gauss(0, 1),
    lambda x: x + helper(),
    lambda x: x + np.random.default_rng().normal(),
    lambda x: x + secrets.randbits(8),
    lambda x: x + secrets.randbelow(8),
    lambda x: x + os.urandom(1)[0],
    lambda x: x + time.time(),
    lambda x: x + perf_counter(),
    lambda x: x + datetime.datetime.now().hour,
    lambda x: x + datetime.date.today().day,
    functools.partial(lambda rng, x: x + rng.normal(), RNG),
    Noise().add,
    Noise(),
]
WAYS = [
    lambda f: ft.numpy_computation(f, "float32"),
    lambda f: ft.federated_computation(lambda x: ft.federated_map(f, x), "{float32}@CLIENTS"),
    lambda f: ft.Dataset.from_tensor_slices(np.zeros(2, np.float32)).map(f),
]


@pytest.mark.parametrize("trace", WAYS)
@pytest.mark.parametrize("function", IMPURE)
def test_a_draw_or_a_clock_is_warned_of_once(function, trace):
    with pytest.warns(ft.FedtypesWarning, match="FT420") as caught:
        trace(function)
    assert [each.filename for each in caught] == [__file__]


def timed(x):
    start = time.time()
    x = x + 1
    print(time.time() - start)
    return x


def opaque(x):
    return ft.python_computation(lambda v: v + np.float32(time.time()), "float32", returns="float32")(x) + 1


FIXED = RNG.normal()


@pytest.mark.parametrize("trace", WAYS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + FIXED,
        lambda x: x + np.random.default_rng(0).normal(),
        lambda x: x + (RNG.normal() if x.ndim else 1),
        lambda x: x + ft.ops.random.normal(ft.ops.random.key(0)),
        timed,
        opaque,
    ],
)
def test_what_is_fixed_on_purpose_or_not_traced_is_quiet(function, trace):
    assert trace(function) is not None


def test_a_traced_value_in_an_f_string_is_warned_of():
    with pytest.warns(ft.FedtypesWarning, match="FT421"):
        ft.numpy_computation(lambda n: f"round {n}", "int32")
    with pytest.warns(ft.FedtypesWarning, match="FT421"):
        ft.federated_computation(lambda n: f"round {n}", "int32@SERVER")
    assert ft.numpy_computation(
        lambda x: f"{x.dtype} {x.shape}", "int32[?]"
    ).type_signature.result == ft.to_type("str")


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda p, y: p - y, ("float32[?,1]", "float32[?]")),
        (lambda p, y: np.where(y > 0, p, 0), ("float32[?,1]", "float32[?]")),
        (lambda x, y: y - np.tanh(x @ np.ones((3, 1), np.float32)), ("float32[?,3]", "float32[?]")),
        (lambda p, y: ft.ops.one_hot(y, 10) * p, ("float32[?,10]", "int32[?,1]")),
        (lambda x: x[:, :1] - x[:, 1], ("float32[?,3]",)),
        (lambda p, y: p - y, ("float32[?,?,1]", "float32[?,?]")),
    ],
)
def test_a_column_that_spreads_over_the_batch_is_warned_of(function, types):
    with pytest.warns(ft.FedtypesWarning, match="FT422"):
        ft.numpy_computation(function, *types)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a[:, None] - b[None],
        lambda a, b: 2 * a[:, None] - b,
        lambda a, b: np.expand_dims(a, 1) - b,
        lambda a, b: a[:, 0].reshape(-1, 1) == b[:, 0],
        lambda a, b: np.sum(a * a, 1, keepdims=True) + np.sum(b * b, 1) - 2 * a @ b.T,
        lambda a, b: a * b[:, :1],
        lambda a, b: np.outer(a[:, 0], b[:, 0]),
        lambda a, b: a[:, :1] - b[:, :1].T,
    ],
)
def test_an_axis_that_is_spelt_out_is_quiet(function):
    a, b = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    with ft.LocalExecutor(backend="numpy"):
        assert np.allclose(ft.numpy_computation(function, *["float32[?,3]"] * 2)(a, b), function(a, b))
