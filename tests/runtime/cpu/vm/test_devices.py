"""What a user can rely on, however many devices run the clients."""

import asyncio
import concurrent.futures
import threading
import traceback

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import simple_fedavg
from fedtypes.learning import layers, losses, optimizers
from tests.runtime.rounds import WEIGHTS, Lazy, bits, dataset, datasets, local_steps, summed, train


def on(devices, computation, *args, **settings):
    with ft.LocalExecutor(devices=devices, **settings):
        return computation(*args)


@pytest.mark.parametrize("count", [0, 1, 2, 13, 257, 3001])
def test_the_bits_are_the_same_on_any_number_of_devices(count):
    cohort = datasets(count)
    first = on(1, train, WEIGHTS, 0.1, cohort)
    for devices, clients in [(2, cohort), (8, cohort), (8, Lazy(count, dataset))]:
        assert bits(on(devices, train, WEIGHTS, 0.1, clients)) == bits(first)
    plain = [local_steps(WEIGHTS, 0.1, each) for each in cohort]
    np.testing.assert_allclose(first, np.mean(plain, axis=0) if count else np.nan, rtol=1e-4)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("count", [5, 700])
def test_groups_of_clients_are_merged_in_order(devices, count):
    @ft.federated_computation("{int64}@CLIENTS")
    def digits(values):
        def merge(left, right):
            return (left[0] * right[1] + right[0]) % 1009, left[1] * right[1] % 1009

        zero = np.int64(0), np.int64(1)
        return ft.federated_aggregate(values, zero, lambda s, x: merge(s, (x, 10)), merge, lambda s: s[0])

    values = np.random.default_rng(0).integers(10, size=count)
    assert on(devices, digits, values) == int("".join(map(str, values))) % 1009


def test_devices_run_at_the_same_time():
    everyone = threading.Barrier(4, timeout=60)
    assert on(4, summed(lambda x: everyone.wait()), [0] * 4) == 0 + 1 + 2 + 3


@pytest.mark.parametrize("devices", [1, 8])
def test_the_error_raised_is_the_first_in_the_cohort(devices):
    later_has_failed = threading.Event()

    def inverse(x):
        if x == -1:
            later_has_failed.set()
            raise KeyError("later")
        if x == 0 and devices > 1:
            later_has_failed.wait(60)
        return 12 // int(x)

    total = summed(inverse)
    with ft.LocalExecutor(devices=devices):
        with pytest.raises(ft.FedtypesError, match="client 3: ZeroDivisionError") as raised:
            total([1, 1, 1, 0, 1, -1, 1])
        assert "return 12 // int(x)" in "".join(traceback.format_exception(raised.value.__cause__))
        assert total([3, 4]) == 7


@pytest.mark.parametrize("bad", [-4, 3, 2**31 - 1])
def test_an_index_out_of_range_in_a_kernel_names_the_client(bad):
    @ft.federated_computation("{int32[?]}@CLIENTS")
    def lookup(indices):
        return ft.federated_sum(ft.federated_map(lambda i: np.sum(ft.ops.asarray(WEIGHTS)[i]), indices))

    cohort = [[0, 2]] * 600
    with ft.LocalExecutor(devices=8):
        with pytest.raises(ft.FedtypesError, match=r"client 411: .*\n.*test_devices\.py"):
            lookup([*cohort[:411], [1, bad], *cohort, [bad]])
        assert lookup(cohort) == 1500


def test_an_error_in_a_lazy_cohort_names_the_client():
    def make(position):
        return dataset(position) if position < 500 else {}[position]

    with pytest.raises(ft.FedtypesError, match="client 500: KeyError: 500"):
        on(8, train, WEIGHTS, 0.1, Lazy(2000, make))


def test_a_wrong_value_on_any_device_points_at_the_call():
    caller, another_has_fetched = threading.current_thread(), threading.Event()

    def make(position):
        if threading.current_thread() is caller:
            another_has_fetched.wait(0.01)
            return dataset(position)
        another_has_fetched.set()
        return "no dataset"

    with pytest.raises(TypeError, match=r"found a str\n.*test_devices\.py"):
        on(8, train, WEIGHTS, 0.1, Lazy(2000, make))


def test_several_threads_call_one_computation_at_once():
    def rounds(count):
        return [bits(on(2, train, WEIGHTS, rate, datasets(count))) for rate in np.linspace(0, 0.2, 10)]

    counts = [3, 50, 301, 8] * 2
    with concurrent.futures.ThreadPoolExecutor(len(counts)) as pool:
        assert list(pool.map(rounds, counts)) == list(map(rounds, counts))


def test_a_call_works_in_a_running_event_loop():
    async def cell():
        return train(WEIGHTS, 0.1, datasets(9))

    assert bits(asyncio.run(cell())) == bits(train(WEIGHTS, 0.1, datasets(9)))


def test_a_client_may_call_a_computation_itself():
    inner = summed(abs)
    assert on(4, summed(lambda x: inner([x, -x, 1])), range(10)) == 2 * 45 + 10


def cnn(random):
    stack = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPool2D(2), layers.Flatten(), layers.Dense(40)]
    return stack, random.random((37, 18, 18, 1), np.float32), random.integers(40, size=37, dtype=np.int32)


def lstm(random):
    stack = [layers.Embedding(9, 4), layers.LSTM(72), layers.Dense(9)]
    return (
        stack,
        random.integers(9, size=(37, 3), dtype=np.int32),
        random.integers(9, size=37, dtype=np.int32),
    )


@pytest.mark.parametrize("use_sequence_reduce", [False, True])
@pytest.mark.parametrize("make", [cnn, lstm])
def test_meshes_do_not_change_the_bits(make, use_sequence_reduce):
    stack, x, y = make(np.random.default_rng(0))
    cohort = [ft.Dataset.from_tensor_slices({"x": x[i:], "y": y[i:]}).batch(32) for i in range(3)]
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ft.learning.from_layers(stack, cohort[0].element_type, loss)
    process = simple_fedavg.build_federated_averaging_process(
        model, optimizers.build_sgdm(1.0, 0.5), optimizers.build_sgdm(0.05), use_sequence_reduce
    )

    def two_rounds():
        state, first = process.next(process.initialize(), cohort)
        state, second = process.next(state, cohort)
        assert second["loss"] < first["loss"]
        return bits((state, second))

    expected = on(8, two_rounds)
    for server, client in [(ft.Mesh(8), None), (None, ft.Mesh(8)), (ft.Mesh(2), ft.Mesh(3))]:
        assert on(8, two_rounds, server_mesh=server, client_mesh=client) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 0},
        {"devices": 2.0},
        {"num_clients": -1},
        {"backend": "gpu"},
        {"server_mesh": 2},
        {"devices": 2, "client_mesh": ft.Mesh(4)},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ft.FedtypesError, match="FT108"):
        ft.LocalExecutor(**settings)
