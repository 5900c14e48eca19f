import numpy as np
import pytest

import fedtypes as ft
from fedtypes import Dataset
from fedtypes.core.data import pipeline


def digest(dataset):
    """It tells the order of the elements, and where each batch ends."""

    def add(total, element):
        for leaf in ft.tree_leaves(element):
            weighted = np.sum(np.ravel(leaf) * (ft.ops.arange(leaf.size) + 1))
            total = (total * 31 + weighted + leaf.size) % 1_000_003
        return total

    return dataset.reduce(np.int64(0), add)


def noise(x, key):
    return x + ft.ops.random.randint(key, (), 0, 1000)


NATIVE = {
    "repeat": lambda d, n: d.repeat(n),
    "repeat in repeat": lambda d, n: d.repeat(2).skip(1).repeat(n).repeat(2),
    "without end": lambda d, n: d.repeat().skip(n).batch(4).take(5),
    "batches over epochs": lambda d, n: d.repeat(n).batch(4).enumerate(-2),
    "batches of batches": lambda d, n: d.batch(2, drop_remainder=True).repeat(3).batch(2).skip(1),
    "filter": lambda d, n: d.map(lambda x: x + n).filter(lambda x: x % 3 > 0).batch(2).repeat(2),
    "rare": lambda d, n: d.repeat().filter(lambda x: x == 3).take(n),
    "map": lambda d, n: d.map(lambda x: (x, ft.ops.one_hot(x, 9, np.int64))).repeat(2).batch(4).take(n),
    "keys": lambda d, n: d.map(noise, key=n).repeat(2).concatenate(d.take(2)).repeat(n),
    "flat_map": lambda d, n: d.flat_map(lambda x: Dataset.range(x, -n, -2).concatenate(d.take(1))).take(11),
    "unbatch": lambda d, n: d.batch(3).map(lambda x: (x, -x)).unbatch().skip(n),
    "slices": lambda d, n: Dataset.from_tensor_slices(np.arange(10).reshape(2, 5).T * n).repeat(n).batch(3),
}
PARTLY = {
    "shuffle": lambda d, n: d.map(lambda x: [x, n]).shuffle(n).repeat(n).batch(4),
    "zip": lambda d, n: Dataset.zip(d.batch(n + 1), d.repeat()).repeat(2).take(5),
}


def sources():
    rows = Dataset.range(7)
    return [rows, [3, 1, 4], [], rows.shuffle(0), rows.skip(7).shuffle(0), rows.shuffle(1).repeat(2).take(9)]


def at_clients(steps):
    return ft.federated_computation(
        lambda datasets, counts: ft.federated_map(lambda d, n: digest(steps(d, n)), (datasets, counts)),
        "{int64*}@CLIENTS",
        "{int64}@CLIENTS",
    )


def on_evaluator(computation, *args):
    with ft.LocalExecutor(backend="numpy"):
        return computation(*args)


@pytest.mark.parametrize("name", NATIVE | PARTLY)
def test_a_pipeline_gives_the_evaluators_elements(name):
    computation = at_clients((NATIVE | PARTLY)[name])
    counts = [n for n in (0, 1, 3) for _ in sources()]
    expected = on_evaluator(computation, 3 * sources(), counts)
    with ft.LocalExecutor(2, backend="numba"):
        cohort = 3 * sources()
        assert computation(cohort, counts) == computation(cohort, counts) == expected
        assert ("Outside Numba" in ft.explain(computation)) == (name in PARTLY)


@pytest.mark.parametrize("name", ["map", "shuffle", "keys"])
def test_xla_gives_them_too(name):
    devices = pytest.importorskip("jax", reason="needs the extra `jax`").local_devices()[:1]
    computation, counts = at_clients((NATIVE | PARTLY)[name]), [2] * len(sources())
    with ft.LocalExecutor(devices, backend="xla"):
        assert computation(sources(), counts) == on_evaluator(computation, sources(), counts)


def test_a_map_before_a_shuffle_stays_out_of_python():
    with ft.LocalExecutor(backend="numba"):
        outside = ft.explain(at_clients(PARTLY["shuffle"])).partition("Outside Numba")[2]
    assert [line.split(":")[0].strip() for line in outside.splitlines()[1:]] == ["sequence_shuffle"]


def test_take_reads_no_more_of_an_argument_than_it_needs(monkeypatch):
    monkeypatch.setattr(pipeline, "_PIECE", 4)
    fails_late = Dataset.range(9).map(lambda x: ft.ops.gather(np.arange(6), x))
    cohort = [fails_late, Dataset.range(3).repeat(), Dataset.range(10**15)]
    computation = at_clients(lambda d, n: d.skip(1).take(n))
    with ft.LocalExecutor(backend="numba"):
        assert computation(cohort, [5, 70, 9]) == on_evaluator(computation, cohort, [5, 70, 9])


def test_a_range_may_have_more_numbers_than_an_int64_counts():
    def total(start, stop, step):
        numbers = Dataset.range(start, stop, step).skip(2**63 - 1).skip(2)
        return (
            numbers.concatenate(Dataset.range(start, stop, step).take(1)).take(2).reduce(np.int64(0), np.add)
        )

    with ft.LocalExecutor(backend="numba"):
        computation = ft.numpy_computation(total, *["int64"] * 3)
        assert computation(-(2**63), 2**63 - 1, 1) == 1 + 2
        assert computation(2**63 - 1, -(2**63), -1) == -2 - 3
        assert computation(5, -(2**63), -(2**63)) == 5
        with pytest.raises(ft.FedtypesError, match="step of a range cannot be 0"):
            computation(0, 1, 0)


@pytest.mark.parametrize(
    ("steps", "dataset", "message"),
    [
        (NATIVE["repeat"], Dataset.range(2), "client 0: a count must be at least 0, found -1"),
        (lambda d, n: d.repeat(-n), Dataset.range(2).repeat(), "client 0: this dataset never ends"),
        (lambda d, n: d.batch(2).map(lambda x: (x, x[1:])).unbatch(), [1, 2], r"found \[2\] and \[1\]"),
    ],
)
def test_a_native_step_raises_as_the_evaluator_does(steps, dataset, message):
    for backend in ("numpy", "numba"):
        with ft.LocalExecutor(backend=backend), pytest.raises(ft.FedtypesError, match=message):
            at_clients(steps)([dataset], [-1])
