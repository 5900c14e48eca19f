"""What is held, for how long, and who may change it."""

import itertools
import tracemalloc
import weakref

import numpy as np
import pytest

import fedtypes as ft
from tests.runtime.rounds import (
    ROWS,
    WEIGHTS,
    WIDE,
    Lazy,
    bits,
    centered,
    datasets,
    peak_bytes,
    spread,
    summed,
    train,
)


def test_a_lazy_cohort_is_fetched_once_and_few_of_its_items_live():
    fetched, alive, most = [], weakref.WeakValueDictionary(), 0

    def make(position):
        nonlocal most
        alive[position] = rows = ROWS[:5].copy()
        fetched.append(position)
        most = max(most, len(alive))
        return ft.Dataset.from_tensor_slices(rows).batch(4)

    with ft.LocalExecutor(devices=2):
        train(WEIGHTS, 0.1, Lazy(20_000, make))
    assert sorted(fetched) == list(range(20_000))
    assert most < 200 and not alive


def test_large_items_are_fetched_when_their_turn_comes():
    events = []

    def make(position):
        events.append(f"fetch {position}")
        return np.full(10**5, position, np.int32)

    with ft.LocalExecutor(devices=1):
        summed(lambda x: events.append(f"run {x[0]}") or 0, "int32[?]")(Lazy(600, make))
    assert events == [f"{event} {position}" for position in range(600) for event in ("fetch", "run")]


def test_memory_does_not_grow_with_the_cohort():
    mean = ft.federated_computation(
        lambda xs: ft.federated_mean(ft.federated_map(spread, xs)), "{float32}@CLIENTS"
    )
    np.testing.assert_array_equal(mean([1, 3]), 2 * np.arange(WIDE))
    assert peak_bytes(mean, np.ones(2000)) < 100 * 4 * WIDE


def test_a_value_needed_after_a_broadcast_is_kept():
    values = [ROWS[: i % 5, 0] for i in range(300)]
    with ft.LocalExecutor(devices=8):
        found, totals = centered(values)
    np.testing.assert_allclose(totals, [2 * x.sum() for x in values], atol=1e-5)
    for result, x in zip(found, values, strict=True):
        np.testing.assert_allclose(result, 2 * x - np.mean(totals), atol=1e-5)


def memory_mapped(rows, folder):
    np.save(folder / "rows.npy", rows)
    return np.load(folder / "rows.npy", mmap_mode="r")


LAYOUTS = {
    "strided": lambda rows, _: np.repeat(rows, 2, axis=0)[::2],
    "reversed": lambda rows, _: rows[::-1].copy()[::-1],
    "by columns": lambda rows, _: np.asfortranarray(rows),
    "read-only": lambda rows, _: np.frombuffer(rows.tobytes(), np.float32).reshape(rows.shape),
    "unaligned": lambda rows, _: np.frombuffer(b"0" + rows.tobytes(), np.float32, offset=1).reshape(
        rows.shape
    ),
    "big-endian": lambda rows, _: rows.astype(">f4"),
    "float64": lambda rows, _: rows.astype(np.float64),
    "memory-mapped": memory_mapped,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_in_memory_gives_the_same_bits(layout, tmp_path):
    rows = LAYOUTS[layout](ROWS, tmp_path)
    for _ in range(2):
        assert bits(train(rows[0], 0.1, datasets(30, rows=rows))) == bits(train(ROWS[0], 0.1, datasets(30)))
    assert bits(centered(rows[:9])) == bits(centered(ROWS[:9]))


def test_a_memory_map_is_not_read_into_memory(tmp_path):
    rows = memory_mapped(np.ones((10**6, 3), np.float32), tmp_path)
    cohort = [ft.Dataset.from_tensor_slices(half).batch(100) for half in np.split(rows, 2)]
    train(WEIGHTS, 0.0, datasets(2))
    assert peak_bytes(train, WEIGHTS, 0.0, cohort) < rows.nbytes / 4


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_change_to_the_data_is_seen_in_the_next_round(order):
    rows = np.array(ROWS, order=order)
    cohort = datasets(20, rows=rows)
    before = train(WEIGHTS, 0.1, cohort)
    rows *= 2
    assert (
        bits(train(WEIGHTS, 0.1, cohort))
        == bits(train(WEIGHTS, 0.1, datasets(20, rows=2 * ROWS)))
        != bits(before)
    )


@pytest.mark.parametrize("size", [3, 1000])
def test_results_share_no_memory_with_anything(size):
    @ft.federated_computation(f"float32[{size}]@SERVER", f"{{float32[{size}]}}@CLIENTS")
    def everything(server, clients):
        total, doubled = ft.federated_sum(clients), ft.federated_map(lambda x: (2 * x, 2 * x, x), clients)
        same = ft.federated_map(lambda x: (x, x + 1, x + 1, WEIGHTS), server)
        return server, same, total, total, ft.federated_broadcast(total), clients, doubled, doubled

    inputs = [ROWS[:size, i].copy() for i in range(3)]
    first = everything(inputs[0], inputs[1:])
    recorded = bits(first)
    second = everything(inputs[1], inputs[:2])
    for a, b in itertools.combinations([WEIGHTS, *inputs, *ft.tree_leaves((first, second))], 2):
        assert not np.shares_memory(a, b)
    for leaf in ft.tree_leaves(second):
        leaf[:] = 0
    assert bits(first) == recorded == bits(everything(inputs[0], inputs[1:]))
    np.testing.assert_array_equal(np.transpose(inputs), ROWS[:size])


def test_a_python_function_cannot_change_or_keep_what_kernels_use():
    seen = []

    @ft.python_computation("float32[3]", returns="float32[3]")
    def careless(row):
        seen.append(row)
        row += 1
        return row

    total = ft.numpy_computation(
        lambda rows: rows.reduce(0 * WEIGHTS, lambda t, x: t + careless(x) - x), "float32[3]*"
    )
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.testing.assert_array_equal(total(rows), [4, 4, 4])
    np.testing.assert_array_equal(seen, np.arange(1, 13).reshape(4, 3))
    np.testing.assert_array_equal(rows.ravel(), np.arange(12))


def test_a_large_sum_stays_as_it_was_returned_and_its_accumulators_are_freed():
    size = 3_000_000
    total = ft.federated_computation(
        lambda xs: ft.federated_sum(ft.federated_map(lambda x: x + ft.ops.zeros(size, np.float32), xs)),
        "{float32}@CLIENTS",
    )
    with ft.LocalExecutor(devices=2):
        ft.explain(total)
        tracemalloc.start()
        first, second = total([1, 2, 3]), total([4, 5, 6])
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert (first == 6).all() and (second == 15).all()
    assert held < 2.9 * first.nbytes
