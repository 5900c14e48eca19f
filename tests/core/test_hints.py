"""A hint, when followed, gives a right program."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import federated_broadcast as broadcast
from fedtypes import federated_map as fmap
from fedtypes.algorithms import aggregators
from fedtypes.learning import layers, losses, optimizers

pytestmark = [pytest.mark.quotes_source, pytest.mark.usefixtures("plain")]

FLOATS, INTS, ONE = "{float32}@CLIENTS", "{int32}@CLIENTS", "float32@SERVER"
KEY = ft.ops.random.key(0)


@pytest.fixture
def plain():
    with ft.LocalExecutor(backend="numpy"):
        yield


def halve(w, n):
    for _ in range(n):
        w = w / 2
    return w


def squared(w, v):
    return (w - v) ** 2


# The types, the mistake, words of its hint, the program that follows them, its arguments and its result.
FEDERATED = [
    (
        [ONE],
        lambda w: ft.federated_sum(broadcast(broadcast(w))),
        "at CLIENTS already",
        lambda w: broadcast(w),
        [2.0],
        2,
    ),
    (
        [ONE, FLOATS],
        lambda w, x: fmap(lambda v: v * w, x),
        "argument of the map, through `federated_broadcast`",
        lambda w, x: fmap(np.multiply, (x, broadcast(w))),
        [2.0, [1.0, 3.0]],
        [2, 6],
    ),
    ([FLOATS], lambda x: np.mean(x), "`federated_mean`", ft.federated_mean, [[1.0, 3.0]], 2),
    ([FLOATS], lambda x: x.max(), "`federated_max`", ft.federated_max, [[1.0, 3.0]], 3),
    ([FLOATS], lambda x: sum(x), "`federated_sum`", ft.federated_sum, [[1.0, 3.0]], 4),
    (
        [FLOATS],
        lambda x: len(x),
        "`federated_sum(federated_value(1, ft.CLIENTS))`",
        lambda x: ft.federated_sum(ft.federated_value(1, ft.CLIENTS)),
        [[1.0, 3.0]],
        2,
    ),
    (
        [FLOATS],
        lambda x: fmap(lambda v: v - ft.federated_mean(v), x),
        "in the body of a `federated_computation`, and pass their results",
        lambda x: fmap(np.subtract, (x, broadcast(ft.federated_mean(x)))),
        [[1.0, 3.0]],
        [-1, 1],
    ),
    (
        ["{bool}@CLIENTS"],
        lambda x: ft.federated_secure_sum(x, 1),
        "`x.astype(np.int32)` in a `federated_map`",
        lambda x: ft.federated_secure_sum(fmap(lambda x: x.astype(np.int32), x), 1),
        [[True, False, True]],
        2,
    ),
    (
        ["float32", FLOATS],
        lambda w, x: ft.grad(lambda w: fmap(lambda v: squared(w, v), x))(w),
        "gradient inside `federated_map`",
        lambda w, x: ft.federated_mean(fmap(lambda v: ft.grad(squared)(w, v), x)),
        [0.0, [1.0, 3.0]],
        -4,
    ),
    (
        ["float32"],
        lambda s: np.random.normal(0, s),
        "`scale * ft.ops.random.normal(key",
        lambda s: s * ft.ops.random.normal(KEY, s.shape),
        [2.0],
        2 * ft.ops.random.normal(KEY),
    ),
    (
        ["float32[?]"],
        lambda x: np.random.default_rng(0).normal(size=x.shape),
        "`ft.ops.random`",
        lambda x: ft.ops.random.normal(KEY, x.shape),
        [[0.0, 0.0]],
        ft.ops.random.normal(KEY, (2,)),
    ),
    (
        ["float32", "int32"],
        halve,
        "`ft.ops.while_loop`",
        lambda w, n: ft.ops.while_loop(lambda s: s[1] < n, lambda s: (s[0] / 2, s[1] + 1), (w, 0))[0],
        [8.0, 2],
        2,
    ),
    (["float32"], lambda x: np.full((2,), x), "`ft.ops.full`", lambda x: ft.ops.full((2,), x), [3.0], [3, 3]),
]


@pytest.mark.parametrize(("types", "wrong", "words", "right", "args", "result"), FEDERATED)
def test_following_a_hint_of_tracing(types, wrong, words, right, args, result):
    with pytest.raises(ft.FedtypesError) as caught:
        ft.federated_computation(wrong, *types)
    assert words in caught.value.hint
    assert np.allclose(ft.federated_computation(right, *types)(*args), result)


def test_following_the_hint_for_forgotten_braces():
    with pytest.raises(ft.FedtypesError) as caught:
        ft.federated_computation(ft.federated_sum, "int32@CLIENTS")([1, 2])
    assert ft.federated_computation(ft.federated_sum, caught.value.hint.split()[-1])([1, 2]) == 3


def select(intrinsic):
    def total(keys, table):
        rows = intrinsic(keys, ft.federated_value(8, ft.SERVER), table, lambda table, key: table[key])
        return ft.federated_secure_sum(ft.sequence_sum(rows), 99)

    return ft.federated_computation(total, "{int32[2]}@CLIENTS", "int32[9]@SERVER")


def keep(pack):
    return ft.federated_computation(
        lambda x, client_states: pack(fmap(np.add, (x, client_states))), INTS, INTS
    )


def send(again):
    def step(w):
        sent = broadcast(w)
        return ft.federated_sum(fmap(np.add, (sent, broadcast(w) if again else sent)))

    return ft.federated_computation(step, ONE)


SECURE = aggregators.SecureSumFactory(10.0)
MEAN = aggregators.MeanFactory(SECURE, SECURE)
MODEL = ft.learning.from_layers(
    [layers.Dense(1)], dict.fromkeys("xy", "float32[?,1]"), losses.MeanSquaredError()
)


def fed_avg(**options):
    sgd = optimizers.build_sgdm(0.1)
    return ft.algorithms.build_weighted_fed_avg(MODEL, sgd, model_aggregator=MEAN, **options).next


@pytest.mark.parametrize(
    ("wrong", "words", "right"),
    [
        (
            lambda: select(ft.federated_select),
            "federated_secure_select",
            lambda: select(ft.federated_secure_select),
        ),
        (lambda: keep(lambda x: (x,)), "named `client_states`", lambda: keep(lambda x: {"client_states": x})),
        (fed_avg, "`metrics_aggregator=SecureSumFactory", lambda: fed_avg(metrics_aggregator=SECURE)),
        (
            lambda: ft.federated_computation(ft.federated_mean, FLOATS, FLOATS),
            "`MeanFactory` a `SecureSumFactory` for each",
            lambda: MEAN.create("float32", "float32").next,
        ),
        (lambda: send(again=True), "broadcast it once", lambda: send(again=False)),
    ],
)
def test_following_a_hint_of_a_rule(wrong, words, right):
    rules = {"max_download": 4} if "once" in words else {"secure_aggregation_only": True}
    with pytest.raises(AssertionError, match=f"hint: .*{words}"):
        ft.testing.assert_policy(wrong(), **rules)
    ft.testing.assert_policy(right(), **rules)


def test_following_the_hint_for_an_abbreviated_rate():
    build = ft.algorithms.build_weighted_fed_avg_with_optimizer_schedule
    with pytest.raises(ft.FedtypesError) as caught:
        build(MODEL, client_lr=0.01)
    assert isinstance(build(MODEL, **{caught.value.hint.split("'")[1]: 0.01}), ft.algorithms.LearningProcess)
