"""Gradients of random federated programs, against finite differences."""

import numpy as np
import pytest

import fedtypes as ft
from tests.core.gradients.differences import assert_gradient, with_gradient

# The kinds of value. Each is a float64[2], but for data, which is batches of them.
SERVER, CLIENTS, DATA = "float64[2]@SERVER", "{float64[2]}@CLIENTS", "{float64[?,2]*}@CLIENTS"


def mapped(function):
    return lambda *values: ft.federated_map(function, values if len(values) > 1 else values[0])


def mixed(a, b):
    return np.sin(a) * b[::-1] + a / 2


def trained(w, rate, data):
    def loss(w, batch):
        return np.mean(np.tanh(batch @ w - 1) ** 2)

    return data.reduce(w, lambda w, batch: w - np.cos(rate) / 2 * ft.grad(loss)(w, batch))


def weighted_mean(values, others):
    return ft.federated_mean(values, ft.federated_map(lambda x: 1 + x @ x, others))


def mean_of_a_struct(a, b):
    means = ft.federated_mean(ft.federated_zip({"a": a, "b": b}))
    return ft.federated_map(mixed, (means.a, means.b))


def selected(table, data):
    keys = ft.federated_map(lambda data: np.stack([data.reduce(0, lambda n, _: 1 - n), 1]), data)
    slices = ft.federated_select(
        keys, ft.federated_value(1, ft.SERVER), table, lambda x, key: np.sin(x * x[key])
    )
    return ft.sequence_reduce(slices, np.ones(2), mixed)


def summed(data):
    return ft.sequence_sum(ft.sequence_map(lambda batch: np.mean(np.sin(batch), 0), data))


def inner_gradient(w, data):
    def loss(w):
        own = ft.federated_map(
            trained, (ft.federated_broadcast(w), ft.federated_value(ONES, ft.CLIENTS), data)
        )
        return ft.federated_mean(ft.federated_map(lambda x: np.sum(np.sin(x)), own))

    return ft.grad(loss)(w)


ONES = np.ones(2)
# Each step's function, the kinds that it takes, and the kind that it gives.
STEPS = [
    (mapped(mixed), [SERVER, SERVER], SERVER),
    (mapped(mixed), [CLIENTS, CLIENTS], CLIENTS),
    (mapped(lambda a, b: ft.ops.cond(a[0] > b[1], mixed, np.multiply, a, b)), [CLIENTS, CLIENTS], CLIENTS),
    (mapped(trained), [CLIENTS, CLIENTS, DATA], CLIENTS),
    (mapped(lambda w, data: data.map(lambda batch: np.tanh(batch + w))), [CLIENTS, DATA], DATA),
    (mapped(lambda data: data.shuffle(0).repeat(2).skip(1).take(3)), [DATA], DATA),
    (
        lambda data, zero: ft.sequence_reduce(data, zero, lambda w, x: mixed(w, x[0])),
        [DATA, CLIENTS],
        CLIENTS,
    ),
    (summed, [DATA], CLIENTS),
    (ft.federated_broadcast, [SERVER], CLIENTS),
    (ft.federated_sum, [CLIENTS], SERVER),
    (ft.federated_mean, [CLIENTS], SERVER),
    (weighted_mean, [CLIENTS, CLIENTS], SERVER),
    (mean_of_a_struct, [CLIENTS, CLIENTS], SERVER),
    (selected, [SERVER, DATA], CLIENTS),
    (inner_gradient, [SERVER, DATA], SERVER),
]


def random_program(seed):
    def program(parameters, values, data):
        rng = np.random.default_rng(seed)
        made = {
            SERVER: list(parameters),
            CLIENTS: [values, ft.federated_broadcast(parameters[0])],
            DATA: [data],
        }
        for position in rng.integers(len(STEPS), size=8):
            step, takes, gives = STEPS[position]
            # Recent values are likelier, so that the steps build on each other.
            made[gives].append(
                step(*(made[kind][-min(rng.geometric(0.6), len(made[kind]))] for kind in takes))
            )
        last = ft.federated_mean(ft.federated_map(mixed, (made[CLIENTS][-1], summed(made[DATA][-1]))))
        return ft.federated_map(lambda a, b: np.sum(mixed(a, b)), (made[SERVER][-1], last))

    return program


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    clients = rng.integers(1, 4)
    data = [
        [rng.normal(size=(rng.integers(1, 4), 2)) for _ in range(rng.integers(4))] for _ in range(clients)
    ]
    computations = with_gradient(random_program(seed), "<float64[2],float64[2]>@SERVER", CLIENTS, DATA)
    with ft.LocalExecutor(backend="numpy"):
        assert_gradient(
            computations, tuple(rng.normal(size=(2, 2))), list(rng.normal(size=(clients, 2))), data
        )
