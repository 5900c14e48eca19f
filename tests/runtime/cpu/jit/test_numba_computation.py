import collections
import traceback
import types

import numba
import numpy as np
import pytest

import fedtypes as ft

Bounds = collections.namedtuple("Bounds", "low high")


def at_each_client(function):
    parameter = ft.type_at_clients(function.type_signature.parameter)
    return ft.federated_computation(lambda values: ft.federated_map(function, values), parameter)


@ft.numba_computation("int64[4]", "<x=int32[?],keep=bool[?]>", returns="int64[4]")
def count(counts, batch):
    for i in range(len(batch["x"])):
        if batch["keep"][i]:
            counts[batch["x"][i]] += 1
        batch["x"][i] = -1
    return counts


@ft.federated_computation("int64[4]@SERVER", "{<x=int32[?],keep=bool[?]>*}@CLIENTS")
def histogram(start, datasets):
    local = ft.numpy_computation(lambda start, dataset: dataset.reduce(start, count))
    return ft.federated_sum(ft.federated_map(local, (ft.federated_broadcast(start), datasets)))


def batches(x):
    return ft.Dataset.from_tensor_slices({"x": x, "keep": x != 2}).batch(3)


def test_loops_run_inside_the_client_loop_and_change_no_argument(backend):
    shards = [np.random.default_rng(size).integers(0, 4, size, np.int32) for size in (0, 1, 7, 20)]
    before, start = np.concatenate(shards), np.ones(4, np.int64)
    found = histogram(start, list(map(batches, shards)))
    np.testing.assert_array_equal(found, 4 + np.bincount(before[before != 2], minlength=4))
    np.testing.assert_array_equal(np.concatenate(shards), before)
    np.testing.assert_array_equal(start, 1)


def test_no_step_returns_to_python():
    with ft.profile() as spent:
        histogram(np.zeros(4, np.int64), [batches(np.zeros(9, np.int32))])
    assert "count" in spent.by_kernel
    assert "in Python" not in str(spent)


def test_an_index_out_of_range_names_the_client_and_the_line():
    cohort = [batches(np.array([0, 1, label], np.int32)) for label in (3, 3, 10**9, 4)]
    with pytest.raises(ft.FedtypesError, match="client 2: IndexError: index 1000000000") as raised:
        histogram(np.zeros(4, np.int64), cohort)
    assert 'counts[batch["x"][i]] += 1' in "".join(traceback.format_exception(raised.value.__cause__))
    np.testing.assert_array_equal(histogram(np.zeros(4, np.int64), cohort[:1]), [1, 1, 0, 1])


@ft.numba_computation(
    "float32[?,2]",
    ft.to_type(Bounds(np.float32, np.float32)),
    returns="<count=int8,rows=float32[?,2],sums=<float32,float32[2]>>",
)
def within(rows, bounds):
    kept = rows[(rows[:, 0] >= bounds.low) & (rows[:, 0] < bounds.high)]
    return {"rows": kept, "sums": (0, [1.5, 2.5]), "count": len(kept)}


def test_results_may_be_structs_with_unknown_sizes(backend):
    rows = np.arange(20, dtype=np.float32).reshape(10, 2)
    found = at_each_client(within)([(rows, Bounds(2, high)) for high in (0, 5, 100)])
    for result, size in zip(found, (0, 2, 9)):
        assert result.count == size and result.count.dtype == np.int8
        np.testing.assert_array_equal(result.rows, rows[1 : 1 + size], strict=True)
        assert result.sums[0] == 0 and result.sums[1].tolist() == [1.5, 2.5]


def test_kernels_go_on_with_a_result_of_unknown_size(monkeypatch):
    monkeypatch.setenv("FEDTYPES_GUARD_BYTES", "1")

    @ft.numpy_computation("float32[?,2]*")
    def total(dataset):
        return dataset.reduce(0.0, lambda t, rows: t + np.sum(2 * within(rows, Bounds(3.0, 15.0)).rows))

    rows = np.arange(20, dtype=np.float32).reshape(10, 2)
    assert total(ft.Dataset.from_tensor_slices(rows).batch(3)) == 2 * rows[2:8].sum()


def test_an_integer_that_its_type_cannot_hold_is_refused(backend):
    with pytest.raises(ft.FedtypesError, match=r"`within` did not return.*int8 cannot hold 200"):
        within(np.zeros((200, 2), np.float32), Bounds(0, 1))


@pytest.mark.parametrize("returns", ["int32[3]", "float32[?]", "<int32[2],int32[2]>"])
def test_results_are_checked(backend, returns):
    same = ft.numba_computation(lambda x: x, "int32[?]", returns=returns)
    with pytest.raises(ft.FedtypesError, match=r"client 0: .* did not return the declared type"):
        at_each_client(same)([[1, 2, 3, 4]])


def test_booleans_go_in_and_out(backend):
    flip = ft.numba_computation(
        lambda x, flag: (x != flag, not flag), "bool[?]", "bool", returns="<bool[?],bool>"
    )
    flipped, flag = flip([True, False], True)
    assert flipped.tolist() == [False, True] and flag is np.False_


@numba.njit
def lookup(table, index):
    return table[index]


def test_jitted_functions_work_and_are_checked_too():
    @numba.njit
    def doubled(table, index):
        if index == -7:
            raise KeyError("unlucky")
        return 2 * lookup(table, index)

    run = at_each_client(ft.numba_computation(doubled, "float32[2]", "int64", returns="float32"))
    assert run([([1, 2], 0), ([3, 4], 1)]) == [2, 8]
    with pytest.raises(ft.FedtypesError, match="client 1: IndexError"):
        run([([1, 2], 0), ([3, 4], 2)])
    with pytest.raises(ft.FedtypesError, match="client 0: KeyError: 'unlucky'"):
        run([([1, 2], -7)])


def test_the_evaluator_checks_jitted_functions_too():
    run = ft.numba_computation(lambda table, i: lookup(table, i), "float32[2]", "int64", returns="float32")
    with ft.LocalExecutor(backend="numpy"):
        assert run([1, 2], 1) == 2
        with pytest.raises(ft.FedtypesError, match="IndexError"):
            run([1, 2], 2)


def test_jitted_functions_of_other_modules_are_checked_too():
    package = types.ModuleType("package")
    package.tables = types.ModuleType("package.tables")
    package.tables.lookup, package.tables.package = lookup, package

    def root(table, index):
        return np.sqrt(package.tables.lookup(table, index))

    run = at_each_client(ft.numba_computation(root, "float32[2]", "int64", returns="float32"))
    assert run([([1, 4], 1)]) == [2]
    with pytest.raises(ft.FedtypesError, match="client 1: IndexError"):
        run([([1, 4], 0), ([9, 16], 2)])
    assert package.tables.lookup is lookup


def test_code_that_numba_cannot_compile_is_a_clear_error():
    @ft.numba_computation("float32", returns="float32")
    def counted(x):
        return collections.Counter([x])[x]

    with pytest.raises(TypeError, match="Numba cannot compile `counted`") as raised:
        counted(1.0)
    assert isinstance(raised.value, ft.FedtypesError)
    assert "Counter" in str(raised.value) and "ft.python_computation" in str(raised.value)


def test_what_kernels_cannot_hold_runs_in_python():
    assert ft.numba_computation(lambda text: len(text), "str", returns="int32")("four") == 4
