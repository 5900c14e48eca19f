"""Clients in lockstep: padding, order, errors, memory and devices."""

import jax
import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers
from fedtypes.runtime.xla import cohorts, compilation, windows
from tests.algorithms.rounds import test_frozen
from tests.core.tensor.cases import assert_same
from tests.runtime.rounds import ROWS, WEIGHTS, Lazy, bits, centered, dataset, datasets, summed, train
from tests.runtime.xla.comparing import EVALUATOR, assert_agrees, assert_on_device, xla


@pytest.mark.parametrize(("devices", "lanes"), [(1, None), (1, 1), (1, 3), (8, None)])
def test_clients_of_any_size_train_as_they_would_alone(devices, lanes):
    assert assert_agrees(train, WEIGHTS, 0.1, datasets(37), devices=devices, clients_per_step=lanes)


def test_padding_changes_no_batch_statistic_or_dropout_mask():
    rng = np.random.default_rng(0)
    stack = [
        layers.Conv2D(3, 3, strides=2, padding="same"),
        layers.BatchNormalization(),
        layers.MaxPool2D(2),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(4),
    ]
    rows = [
        {"x": rng.normal(size=(n, 8, 8, 2)).astype("f4"), "y": rng.integers(0, 4, n)} for n in (11, 0, 3, 7)
    ]
    cohort = [ft.Dataset.from_tensor_slices(each).batch(4) for each in rows]
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ft.learning.from_layers(stack, cohort[0].element_type, loss)
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1, 0.9))
    with EVALUATOR:
        state = process.initialize()
    assert assert_agrees(process.next, state, cohort, clients_per_step=4)


def test_a_neighbours_nan_does_not_reach_a_short_batch():
    total = ft.federated_computation(
        lambda xs: ft.federated_map(lambda d: d.reduce(np.zeros((3, 3), "f4"), lambda s, x: s + x.T @ x), xs),
        "{float32[?,3]*}@CLIENTS",
    )
    cohort = [ft.Dataset.from_tensor_slices(x).batch(4) for x in (ROWS[:5], ROWS[:6] * np.nan, ROWS[:1])]
    assert assert_agrees(total, cohort)


@pytest.mark.parametrize("name", test_frozen.BUILDERS)
def test_every_algorithm_runs_on_eight_devices(name):
    process = test_frozen.BUILDERS[name](test_frozen.embedding(test_frozen.TABLE))
    with EVALUATOR:
        expected = test_frozen.train(process)
    with xla(8):
        found = test_frozen.train(process)
        assert_on_device(process)
    assert_same(found.trainable, expected.trainable, slack=10)


def test_elements_of_any_shapes():
    @ft.federated_computation("{<int32[?,?],float32[?]>*}@CLIENTS")
    def totals(cohort):
        def step(total, element):
            return total + np.sum(np.max(element[0], 1, initial=0)) * np.sum(element[1], dtype="f8")

        return ft.federated_map(lambda elements: elements.reduce(np.float64(0), step), cohort)

    def element(n, m, k):
        return np.arange(n * m, dtype="i4").reshape(n, m), ROWS[:k, 0]

    table = ft.Dataset.from_tensor_slices((np.ones((5, 9), "i4"), ROWS[:5, 1])).batch(2)
    assert assert_agrees(totals, [[element(2, 3, 4), element(5, 1, 0), element(0, 2, 1)], [], table])


def test_pipelines_inside_a_computation_shuffle_as_on_the_cpu():
    @ft.federated_computation("uint64@SERVER", "{float32[3]*}@CLIENTS")
    def shuffled(key, cohort):
        def fold(key, rows):
            batches = rows.filter(lambda x: x[0] < 1).shuffle(key).repeat(2).batch(3).map(lambda x: 2 * x)
            return batches.reduce(np.zeros(3, "f4"), lambda total, x: total / 2 + x[-1])

        return ft.federated_map(fold, (ft.federated_split_key(key), cohort))

    assert assert_agrees(shuffled, 7, [ft.Dataset.from_tensor_slices(ROWS[:n]) for n in (9, 0, 4)])


@ft.federated_computation("{int64}@CLIENTS")
def polynomial(digits):
    """The clients' values as the digits of a number, which any other order would change."""

    def merge(a, b):
        return (a[0] * b[1] + b[0]) % 1009, a[1] * b[1] % 1009

    zero = np.int64(0), np.int64(1)
    return ft.federated_aggregate(digits, zero, lambda a, x: merge(a, (x, 10)), merge, lambda a: a[0])


@pytest.mark.parametrize(("devices", "lanes"), [(1, 5), (8, 2)])
def test_a_merge_need_not_commute(devices, lanes, monkeypatch):
    digits = [int(x) for x in np.random.default_rng(0).integers(0, 10, 75)]
    for most in (1000, 32):
        monkeypatch.setattr(windows, "_MOST_CLIENTS", most)
        with xla(devices, clients_per_step=lanes):
            assert polynomial(digits) == int("".join(map(str, digits))) % 1009


def test_kept_values_come_back_in_order_across_windows(monkeypatch):
    monkeypatch.setattr(windows, "_MOST_CLIENTS", 16)
    assert assert_agrees(centered, [ROWS[: i % 5, 0] for i in range(48)], devices=8)


@ft.federated_computation("{int32[?]*}@CLIENTS")
def looked_up(cohort):
    def total(batches):
        return batches.reduce(np.float32(0), lambda s, x: s + np.sum(ft.ops.asarray(WEIGHTS)[x]))

    return ft.federated_sum(ft.federated_map(total, cohort))


@pytest.mark.parametrize("devices", [1, 8])
def test_the_first_client_that_fails_is_named(devices):
    cohort = [[np.zeros(2, "i4")] * (1 + i % 3) for i in range(20)]
    cohort[17][0], cohort[6][-1] = np.int32([9]), np.int32([0, 1, 5])
    with xla(devices), pytest.raises(ft.FedtypesError, match=r"client 6: .*5 is out of range") as raised:
        looked_up(cohort)
    assert raised.value.span.file == __file__
    cohort[12] = "no dataset"
    assert not assert_agrees(looked_up, cohort[7:], devices=devices)
    with xla(devices), pytest.raises(ft.FedtypesError, match="client 6: "):
        looked_up(cohort)


def test_strings_and_opaque_code_run_on_the_cpu_and_explain_says_so():
    lengths = summed(lambda text: len(str(text)), "str")
    with xla():
        assert lengths(["ab", "cde"]) == 5
        text = ft.explain(lengths)
    assert "on the CPU back end, because of opaque" in text
    assert "one XLA program, on 1 × " in text


def test_an_endless_dataset_is_refused():
    assert not assert_agrees(train, WEIGHTS, 0.1, [dataset(5), dataset(5).repeat()])


@pytest.fixture
def memory_for(monkeypatch):
    """Makes a program of more lanes fail as it does on a GPU."""

    def limit(most):
        def run(function, static, *args):
            if getattr(args[-1], "positions", np.empty((0, 0))).shape[1] > most:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
            return original(function, static, *args)

        monkeypatch.setattr(compilation.Function, "__call__", run)

    original = compilation.Function.__call__
    return limit


def test_out_of_memory_it_goes_on_with_fewer_clients(memory_for):
    fresh = ft.federated_computation(lambda *args: train(*args), *train.type_signature.parameter)
    memory_for(5)
    with pytest.warns(UserWarning, match="do not fit") as caught:
        assert assert_agrees(fresh, WEIGHTS, 0.1, datasets(20))
        assert assert_agrees(fresh, WEIGHTS, 0.2, datasets(20))
    assert [str(each.message).split("=")[-1] for each in caught] == ["10", "5"]
    with xla(clients_per_step=8), pytest.raises(ft.FedtypesError, match="out of memory"):
        fresh(WEIGHTS, 0.1, datasets(20))
    memory_for(0)
    with xla(), pytest.warns(UserWarning), pytest.raises(ft.FedtypesError, match="out of memory"):
        fresh(WEIGHTS, 0.1, datasets(20))


def test_a_lazy_cohort_is_fetched_window_by_window(monkeypatch):
    events, launch = [], cohorts.CohortProgram._launch
    monkeypatch.setattr(windows, "_MOST_CLIENTS", 4)
    monkeypatch.setattr(cohorts.CohortProgram, "_launch", lambda *args: events.append("run") or launch(*args))
    with xla():
        found = train(
            WEIGHTS, 0.1, Lazy(8, lambda position: events.append(position) or dataset(position + 4))
        )
    assert events == [0, 1, 2, 3, "run", 4, 5, 6, 7, "run"]
    with EVALUATOR:
        assert_same(found, train(WEIGHTS, 0.1, datasets(12)[4:]))


def test_the_bits_do_not_depend_on_earlier_rounds():
    with xla():
        first = train(WEIGHTS, 0.1, datasets(37))
        train(WEIGHTS, 0.1, datasets(700, batch_size=7))
        assert bits(train(WEIGHTS, 0.1, datasets(37))) == bits(first)
