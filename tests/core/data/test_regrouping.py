import collections
import warnings

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import Dataset

pytestmark = pytest.mark.usefixtures("evaluator")


def plain(dataset):
    return [ft.tree_map(lambda x: x.tolist(), element) for element in dataset]


def ragged(*rows):
    return ft.numpy_computation(lambda data: data, "int32[?]*")(rows)


ROWS = Dataset.from_tensor_slices({"x": np.arange(6).reshape(3, 2), "y": ["a", "bb", "c"]})
# A function of `Dataset.range(5)`, the type of its elements, and those.
CASES = {
    "enumerate": (lambda d: d.skip(3).enumerate(start=-1), "<int64,int64>", [(-1, 3), (0, 4)]),
    "enumerate batches": (
        lambda d: d.batch(3).enumerate(),
        "<int64,int64[?]>",
        [(0, [0, 1, 2]), (1, [3, 4])],
    ),
    "zip": (lambda d: Dataset.zip(d.skip(3), d.repeat()), "<int64,int64>", [(3, 0), (4, 1)]),
    "zip a struct": (
        lambda d: Dataset.zip({"a": d.batch(3), "b": (d, d.batch(3))}),
        "<a=int64[?],b=<int64,int64[?]>>",
        [{"a": [0, 1, 2], "b": (0, [0, 1, 2])}, {"a": [3, 4], "b": (1, [3, 4])}],
    ),
    "zip unlike batches": (
        lambda d: Dataset.zip(datasets=(d.batch(3), d.batch(4))),
        "<int64[?],int64[?]>",
        [([0, 1, 2], [0, 1, 2, 3]), ([3, 4], [4])],
    ),
    "concatenate": (lambda d: d.skip(3).concatenate(d.repeat()).take(4), "int64", [3, 4, 0, 1]),
    "concatenate shapes": (
        lambda d: d.batch(3, True).concatenate(d.batch(4, True)),
        "int64[?]",
        [[0, 1, 2], [0, 1, 2, 3]],
    ),
    "concatenate by key": (
        lambda d: (
            d.take(1)
            .map(lambda n: {"a": n, "b": 1.5})
            .concatenate(d.skip(4).map(lambda n: {"b": 2.5, "a": n}))
        ),
        "<a=int64,b=float32>",
        [{"a": 0, "b": 1.5}, {"a": 4, "b": 2.5}],
    ),
    "flat_map": (lambda d: d.take(4).flat_map(Dataset.range), "int64", [0, 0, 1, 0, 1, 2]),
    "flat_map of outer values": (
        lambda d: d.take(3).flat_map(lambda n: d.take(n).map(lambda m: 10 * n + m)),
        "int64",
        [10, 20, 21],
    ),
    "flat_map without end": (
        lambda d: d.flat_map(lambda n: Dataset.range(n).repeat()).filter(lambda n: n < 1).take(2),
        "int64",
        [0, 0],
    ),
    "unbatch": (lambda d: d.batch(2).repeat().unbatch().skip(3).take(3), "int64", [3, 4, 0]),
    "unbatch rows": (lambda d: d.take(2).map(lambda n: [n, -n]).unbatch(), "int64", [0, 0, 1, -1]),
    "unbatch text": (
        lambda d: ROWS.batch(2).unbatch().skip(1).take(1),
        "<x=int64[2],y=str>",
        [{"x": [2, 3], "y": "bb"}],
    ),
    "padded_batch": (
        lambda d: d.batch(2).padded_batch(2, padding_values=-1),
        "int64[?,?]",
        [[[0, 1], [2, 3]], [[4]]],
    ),
    "padded_batch to shapes": (
        lambda d: d.batch(3).enumerate().padded_batch(2, ([], [4]), (0, 9), drop_remainder=True),
        "<int64[2],int64[2,4]>",
        [([0, 1], [[0, 1, 2, 9], [3, 4, 9, 9]])],
    ),
    "padded_batch of text": (
        lambda d: ROWS.batch(2).padded_batch(2, {"y": [-1], "x": [None, 3]}, {"x": 7, "y": "<pad>"}),
        "<x=int64[?,?,3],y=str[?,?]>",
        [{"x": [[[0, 1, 7], [2, 3, 7]], [[4, 5, 7], [7, 7, 7]]], "y": [["a", "bb"], ["c", "<pad>"]]}],
    ),
}


@pytest.mark.parametrize(("steps", "element_type", "expected"), CASES.values(), ids=list(CASES))
def test_a_step_works_outside_inside_and_once_loaded(steps, element_type, expected, tmp_path):
    inside = ft.numpy_computation(steps, "int64*")
    ft.save(inside, tmp_path / "steps.ft")
    loaded = ft.load(tmp_path / "steps.ft")
    for dataset in (steps(Dataset.range(5)), inside(Dataset.range(5)), inside(range(5)), loaded(range(5))):
        assert str(dataset.element_type) == element_type
        assert [ft.tree_leaves(x) for x in plain(dataset)] == list(map(ft.tree_leaves, expected))
        assert len(dataset) == len(expected)
    assert plain(steps(Dataset.range(5))) == expected


def test_padding_may_be_traced():
    pad = ft.numpy_computation(
        lambda data, n, fill: data.padded_batch(n, None, fill), "int32[?]*", "int32", "int32"
    )
    assert plain(pad([[1], [], [2, 3]], 3, 8)) == [[[1, 8], [8, 8], [2, 3]]]


def test_many_datasets_can_be_concatenated_one_by_one():
    joined = Dataset.range(0)
    for n in range(1200):
        joined = joined.concatenate(Dataset.range(n, n + 1))
    assert plain(joined) == list(range(1200))


@pytest.mark.parametrize(
    "steps",
    [
        lambda d: d.enumerate().map(lambda _, x: x),
        lambda d: Dataset.zip(Dataset.range(99), d).map(lambda _, x: x),
        lambda d: Dataset.range(0).concatenate(d),
        lambda d: Dataset.range(1).flat_map(lambda _: d),
        lambda d: d.batch(3).unbatch(),
    ],
)
def test_a_repeat_reshuffles_through_each_step(steps):
    shuffled = Dataset.range(8).shuffle(0)
    assert plain(steps(shuffled).repeat(3)) == plain(shuffled.repeat(3)) != 3 * plain(shuffled)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: Dataset.zip(), "either a struct of datasets"),
        (lambda d: Dataset.zip(d, np.arange(3)), "must be a dataset, found an array"),
        (lambda d: Dataset.zip(d.repeat(), d.repeat()).reduce(0, lambda n, _: n), "endless"),
        (lambda d: d.concatenate(d.map(np.sqrt)), "same dtypes: found int64 and float64"),
        (lambda d: d.concatenate(ROWS), "cannot be concatenated"),
        (lambda d: len(d.concatenate(d.repeat())), "endless"),
        (lambda d: d.flat_map(lambda n: n), "must be a dataset"),
        (lambda d: len(d.flat_map(lambda _: d.repeat())), "endless"),
        (lambda d: d.unbatch(), "first axis"),
        (lambda d: list(Dataset.zip(d.batch(2), d.batch(3)).unbatch()), r"one length: found \[2\] and \[3\]"),
        (lambda d: d.batch(3, True).padded_batch(2, [2]), r"int64\[3\] cannot be padded to int64\[2\]"),
        (lambda d: list(ragged([1], [1, 2, 3]).padded_batch(2, [2])), r"shape \[3\] cannot be padded"),
        (lambda d: ragged([1]).padded_batch(2, [2, 2]), "cannot be padded"),
        (lambda d: ragged([1]).padded_batch(2, [-2]), "padded_shapes"),
        (lambda d: ragged([1]).padded_batch(2, padding_values=0.5), "padding_values: expected int32"),
        (lambda d: ROWS.padded_batch(2, {"x": [2]}), "padded_shapes"),
        (lambda d: d.map(lambda n: n, key=0), "an element and then a key"),
        (lambda d: d.map(lambda n, key: n, key=0.5), "one integer"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ft.FedtypesError, match=message):
        mistake(Dataset.range(5))


def draws(dataset, key):
    return dataset.map(lambda _, key: ft.ops.random.uniform(key, (), np.float64), key=key)


def test_a_map_has_a_key_for_each_element_and_epoch():
    data = Dataset.range(4)
    found = plain(draws(data, 0).repeat(2).repeat(2))
    assert len({*found, *plain(draws(data, 1))}) == 20
    assert plain(draws(data, ft.ops.random.key(0))) == found[:4]
    assert plain(draws(data, 0).skip(2)) == found[2:4]
    assert len(set(plain(draws(data, 0).shuffle(0).repeat(2)))) == 8
    assert plain(data.enumerate(5).map(lambda i, x, key: i - x, key=0)) == [5] * 4


def test_a_map_has_a_key_for_each_client_and_round(backend):
    @ft.federated_computation("uint64@SERVER", "{int64*}@CLIENTS")
    def totals(key, datasets):
        keys = ft.federated_split_key(key)
        return ft.federated_map(lambda d, k: ft.sequence_sum(draws(d, k).repeat(2)), (datasets, keys))

    found = [x for key in (0, 1) for x in totals(key, [Dataset.range(3)] * 2)]
    assert len(set(found)) == 4
    with ft.LocalExecutor(backend="numpy"):
        np.testing.assert_allclose(found[:2], totals(0, [Dataset.range(3)] * 2))


IMAGE = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.mark.parametrize(
    ("tensors", "element_type", "length"),
    [
        (collections.OrderedDict(label=[[5]], pixels=[IMAGE]), "<label=int32[1],pixels=float32[3,2]>", 1),
        (([[IMAGE] * 4] * 2, np.zeros(2, bool)), "<float32[4,3,2],bool>", 2),
        ({"pair": [IMAGE, IMAGE], "y": [0, 1, 2]}, "<pair=<float32[2],float32[2]>,y=int32>", 3),
        ([IMAGE, IMAGE[:, 0]], "<float32[2],float32>", 3),
        ((IMAGE, IMAGE), "<float32[2],float32[2]>", 3),
    ],
)
def test_a_list_of_arrays_is_read_in_the_one_way_that_fits(tensors, element_type, length):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        inside = ft.numpy_computation(lambda: Dataset.from_tensor_slices(tensors))()
        for dataset in (Dataset.from_tensor_slices(tensors), inside):
            assert (str(dataset.element_type), len(dataset)) == (element_type, length)


def test_traced_arrays_in_a_list_are_stacked():
    pairs = ft.numpy_computation(lambda a: Dataset.from_tensor_slices(([a, -a], [0, 1])), "int32[3]")
    assert plain(pairs([1, 2, 3])) == [([1, 2, 3], 0), ([-1, -2, -3], 1)]


def test_a_list_that_fits_both_ways_stays_a_struct_and_warns():
    with pytest.warns(ft.FedtypesWarning, match=r"(?s)FT401.*np\.stack.*tuple"):
        dataset = Dataset.from_tensor_slices({"x": [np.int32([1, 2]), np.int32([3, 4])], "y": [0, 1]})
    assert plain(dataset) == [{"x": [1, 3], "y": 0}, {"x": [2, 4], "y": 1}]


def test_the_analyses_follow_data_through_each_step():
    def local(public, private):
        mixed = Dataset.zip(public.enumerate(), public.flat_map(lambda _: public.concatenate(private)))
        return ft.sequence_sum(mixed.batch(2).padded_batch(2).unbatch().unbatch().map(lambda _, x: x))

    @ft.federated_computation("{int64*}@CLIENTS", "{int64*}@CLIENTS")
    def total(public, private):
        return ft.federated_sum(ft.federated_map(local, (public, private)))

    (sent,) = (flow for flow in ft.analyze_flow(total) if flow.destination == "server")
    assert set(sent.sources) == {"public", "private"}
    assert [transfer.intrinsic for transfer in ft.analyze_traffic(total).transfers] == ["federated_sum"]


def test_zip_as_a_method_warns_that_it_is_static():
    with pytest.warns(ft.FedtypesWarning, match=r"Dataset.zip\(a, b\)"):
        assert list(Dataset.range(5).zip(Dataset.range(2))) == [0, 1]
