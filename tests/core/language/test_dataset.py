import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes.core.data import pipeline

pytestmark = pytest.mark.usefixtures("evaluator")


def plain(dataset):
    return [ft.tree_map(lambda x: x.tolist(), element) for element in dataset]


def batches(items, size, drop_remainder):
    groups = [np.stack(items[i : i + size]) for i in range(0, len(items), size)]
    return [group for group in groups if len(group) == size or not drop_remainder]


# Each step on a dataset, and on a list.
STEPS = {
    "take": (lambda d, n: d.take(3 * n), lambda xs, n: xs[: 3 * n]),
    "skip": (lambda d, n: d.skip(n), lambda xs, n: xs[n:]),
    "repeat": (lambda d, n: d.repeat(n), lambda xs, n: xs * n),
    "cycle": (lambda d, n: d.repeat().skip(n).take(7 * n), lambda xs, n: (xs * 8 * n)[n : 8 * n]),
    "map": (lambda d, n: d.map(lambda x: x * 3 + n), lambda xs, n: [x * 3 + n for x in xs]),
    "filter": (
        lambda d, n: d.filter(lambda x: np.sum(x) % 3 != n),
        lambda xs, n: [x for x in xs if np.sum(x) % 3 != n],
    ),
    "batch": (lambda d, n: d.batch(n + 1), lambda xs, n: batches(xs, n + 1, False)),
    "full batch": (lambda d, n: d.batch(n + 1, True), lambda xs, n: batches(xs, n + 1, True)),
}


@settings(max_examples=200)
@given(st.integers(0, 23), st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 4)), max_size=5))
def test_pipelines_agree_with_lists(length, steps):
    expected, usable = list(np.arange(length)), []
    for name, n in steps:
        if "batch" not in name or len({x.shape for x in expected}) <= 1:
            expected = STEPS[name][1](expected, n)
            usable.append((STEPS[name][0], n))

    def apply(dataset):
        for step, n in usable:
            dataset = step(dataset, n)
        return dataset

    inside = ft.numpy_computation(apply, "int64*")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "_PIECE", 5)  # So that small datasets come in several pieces.
        for dataset in (
            apply(ft.Dataset.range(length)),
            inside(ft.Dataset.range(length)),
            inside(range(length)),
        ):
            assert plain(dataset) == plain(expected)
            assert len(dataset) == len(expected)
            assert plain(dataset) == plain(expected)  # Now from what `len` has kept.
            assert dataset.element_type == inside.type_signature.result.element


@pytest.mark.parametrize("bounds", [(4,), (2, 9), (9, 2, -3), (5, 1), (-3, 200_000, 2)])
def test_range(bounds):
    found = np.concatenate([[], *ft.Dataset.range(*bounds).batch(1000)])
    np.testing.assert_array_equal(found, range(*bounds))


def test_slices_are_views_in_the_containers_given():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    dataset = ft.Dataset.from_tensor_slices({"x": x, "rest": ([1, 2, 3], ["a", "bb", "c"], [True] * 3)})
    assert str(dataset.element_type) == "<x=float32[2],rest=<int32,str,bool>>"
    assert str(dataset.batch(2).element_type) == "<x=float32[?,2],rest=<int32[?],str[?],bool[?]>>"
    assert str(dataset.batch(2, drop_remainder=True).element_type.x) == "float32[2,2]"
    x[1, 0] = 9
    assert plain(dataset)[1] == {"x": [9, 3], "rest": (2, "bb", True)}
    next(iter(dataset))["x"][:] = -1
    assert x[0, 0] == 0


@pytest.mark.parametrize(
    ("column", "text", "items"),
    [
        (np.array([1, 256], ">i4"), "int32", [1, 256]),
        (np.array([b"caf\xc3\xa9"]), "str", ["café"]),
        (np.array(["a", "bb"], object), "str", ["a", "bb"]),
        (np.array(["a", "bb"], np.dtypes.StringDType()), "str", ["a", "bb"]),
        ([(1, 2), (3, 4)], "int32[2]", [[1, 2], [3, 4]]),
        ([0.5] * 1000, "float32", [0.5] * 1000),
    ],
)
def test_columns_take_their_plain_form(column, text, items):
    dataset = ft.Dataset.from_tensor_slices(column)
    assert str(dataset.element_type) == text and plain(dataset) == items
    assert next(iter(dataset.batch(2))).dtype.isnative


def test_a_computation_makes_a_dataset_whose_lists_are_tensors():
    @ft.numpy_computation
    def make():
        return ft.Dataset.range(5).map(lambda x: {"x": [x], "y": [2.0]}).repeat().batch(2).take(3)

    assert str(make.type_signature) == "( -> <x=int64[?,1],y=float32[?,1]>*)"
    assert [batch["x"] for batch in plain(make())] == [[[0], [1]], [[2], [3]], [[4], [0]]]
    assert plain(make())[2]["y"] == [[2], [2]]


def test_a_computation_slices_traced_arrays_with_traced_counts(backend):
    @ft.numpy_computation("float32[?]", np.int32, np.float32)
    def largest_batch_sum(x, size, scale):
        dataset = ft.Dataset.from_tensor_slices(x).map(lambda value: value * scale).batch(size)
        return dataset.reduce(0.0, lambda best, batch: np.maximum(best, batch.sum()))

    assert largest_batch_sum([1, 2, 3, 4, 5], 2, 10) == 70
    with pytest.raises(ValueError, match="batch size must be at least 1"):
        largest_batch_sum([1], 0, 1)


def test_functions_of_several_parameters_get_the_fields():
    dataset = ft.Dataset.from_tensor_slices({"x": [1, 2, 3], "y": [10, 20, 30]})
    assert plain(dataset.filter(lambda x, y: x != 2).map(lambda y, x: y - x)) == [9, 27]


def test_reduce_outside_a_computation():
    assert ft.Dataset.range(5).reduce(np.int64(0), lambda total, x: total + x) == 10


def test_each_repeat_reshuffles():
    shuffled = ft.Dataset.range(20).shuffle(seed=1)
    epochs = plain(shuffled.repeat(2).repeat(2).batch(20))
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4
    assert epochs[0] == plain(shuffled) == plain(shuffled) != plain(ft.Dataset.range(20).shuffle(2))
    assert plain(shuffled.batch(20).repeat().take(2)) == epochs[:2]


def test_shuffle_takes_a_traced_key():
    shuffle = ft.numpy_computation(lambda data, key: data.shuffle(key).repeat(2), "int64*", np.uint64)
    outside = ft.Dataset.range(20).shuffle(7).repeat(2)
    assert plain(shuffle(range(20), ft.ops.random.key(7))) == plain(outside)
    assert plain(shuffle(range(20), ft.ops.random.key(8))) != plain(outside)


def test_a_buffer_bounds_how_far_a_shuffle_moves():
    numbers = ft.Dataset.range(100)
    assert 0 < np.abs(plain(numbers.shuffle(5, seed=0)) - np.arange(100)).max() < 5
    assert plain(numbers.shuffle(buffer_size=1, seed=0)) == list(range(100))
    assert plain(numbers.shuffle(100, 3)) == plain(numbers.shuffle(3))


def test_long_and_endless_datasets_take_no_memory():
    assert plain(ft.Dataset.range(10**15).skip(70_000).take(2)) == [70_000, 70_001]
    assert plain(itertools.islice(ft.Dataset.range(2).repeat(10**15).batch(3), 2)) == [[0, 1, 0], [1, 0, 1]]
    assert plain(ft.Dataset.range(3).repeat().filter(lambda x: x > 1).take(2)) == [2, 2]
    assert plain(ft.Dataset.range(0).repeat()) == plain(ft.Dataset.range(0).shuffle(0).repeat()) == []


def test_a_very_long_reduction_starts_at_once(backend):
    @ft.numpy_computation("int64*")
    def lookup(indices):
        return indices.reduce(0.0, lambda total, i: total + ft.ops.asarray([1.0, 2.0])[i])

    with pytest.raises(ft.FedtypesError, match="FT102"):
        lookup(ft.Dataset.range(3).repeat().take(10**14))


def test_map_runs_on_the_elements_taken_alone():
    seen = []
    note = ft.python_computation(lambda x: seen.append(x) or x, np.int64, returns=np.int64)
    assert plain(ft.Dataset.range(1000).map(note).batch(2).take(2)) == [[0, 1], [2, 3]]
    assert seen == [0, 1, 2, 3]


def test_reducing_an_endless_dataset_is_refused(backend):
    def total(dataset):
        return dataset.reduce(np.int64(0), lambda total, x: total + x)

    endless = ft.Dataset.range(3).repeat()
    for attempt in (
        lambda: total(endless),
        lambda: ft.numpy_computation(total, "int64*")(endless),
        lambda: ft.numpy_computation(lambda d: total(d.repeat().repeat(2).skip(1)), "int64*"),
        lambda: endless.shuffle(0),
    ):
        with pytest.raises(ValueError, match="FT105"):
            attempt()


def test_a_dataset_pickles():
    dataset = ft.Dataset.range(5).map(lambda x: {"x": x * 2}).batch(2)
    assert plain(pickle.loads(pickle.dumps(dataset))) == plain(dataset)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda d: ft.Dataset.from_tensor_slices(([1, 2], [1])), "one length: found 2 and 1"),
        (lambda d: ft.Dataset.from_tensor_slices(3.0), "first axis"),
        (lambda d: ft.Dataset.from_tensor_slices({}), "at least one array"),
        (lambda d: ft.Dataset.from_tensor_slices([[1, 2], [3]]), "not an array"),
        (lambda d: ft.Dataset.from_tensor_slices(np.ones(2, complex)), "not supported"),
        (lambda d: ft.Dataset.range(0, 5, 0), "cannot be 0"),
        (lambda d: ft.Dataset([1, 2]), "from_tensor_slices"),
        (lambda d: np.sum(d), "this is a dataset of int64"),
        (lambda d: np.exp(d), "this is a dataset of int64"),
        (lambda d: d.batch(0), "at least 1"),
        (lambda d: d.batch(2.0), "one integer"),
        (lambda d: d.take(-1), "at least 0"),
        (lambda d: d.take(2**70), "does not fit in int64"),
        (lambda d: d.shuffle(), "needs a seed"),
        (lambda d: d.shuffle(buffer_size=5), "needs a seed"),
        (lambda d: d.filter(lambda x: x), "one boolean"),
        (lambda d: d.map(lambda x: None), "returned None"),
        (lambda d: d.map(3), "expected a function"),
        (lambda d: d.reduce(lambda a, b: a + b, 0), "expected a function"),
        (lambda d: list(d.batch(2).batch(3)), "same shape"),
        (lambda d: len(d.repeat()), "no length"),
    ],
)
def test_bad_use(attempt, message):
    with pytest.raises(ft.FedtypesError, match=message):
        attempt(ft.Dataset.range(5))
