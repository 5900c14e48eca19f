import pickle
import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import ClientData, partition_iid

IDS = ["b", "007", "b", "7", "b", "007", "b"]
ROWS = {"007": [1, 5], "7": [3], "b": [0, 2, 4, 6]}


@pytest.fixture(params=["memory", "mapped"])
def data(request, tmp_path):
    y = np.arange(7, dtype=np.int32)
    if request.param == "mapped":
        np.save(tmp_path / "y.npy", y)
        y = np.load(tmp_path / "y.npy", mmap_mode="r")
    return ClientData.from_arrays({"x": np.arange(14, dtype=np.float32).reshape(7, 2), "y": y}, IDS)


def labels(dataset):
    return [element["y"].tolist() for element in dataset]


def numbers_below(client_id):
    return ft.Dataset.range(int(client_id))


def by_client(data):
    return {client: labels(data.create_dataset_for_client(client)) for client in data.client_ids}


def test_rows_are_grouped_by_id_and_keep_their_order(data):
    assert data.client_ids == ["007", "7", "b"]
    assert by_client(data) == ROWS
    assert data.client_sizes.tolist() == [2, 1, 4]
    assert data.element_type == ft.parse_type("<x=float32[2],y=int32>")
    assert data.to_arrays()["x"][:, 0].tolist() == [2, 10, 6, 0, 4, 8, 12]


@pytest.mark.parametrize(
    "ids", [[10, 9, 10], np.array([10.0, 9, 10]), np.array([b"10", b"9", b"10"]), [10, 9, "10"]]
)
def test_ids_of_any_kind_become_text(ids):
    data = ClientData.from_arrays({"id": ids, "y": [0, 1, 2]}, client_column="id")
    assert by_client(data) == {"10": [0, 2], "9": [1]}
    assert labels(data.create_dataset_for_client(9)) == [1]


def test_a_partition_may_have_empty_clients():
    data = ClientData.from_partition({"y": np.arange(4) * 10}, [[3, 0], [], np.array([1], np.uint8)])
    assert by_client(data) == {"0": [30, 0], "1": [], "2": [10]}


def test_preprocessing_composes_and_leaves_the_original(data):
    batched = data.preprocess(lambda d: d.repeat(2)).preprocess(lambda d: d.batch(3))
    assert by_client(batched)["007"] == [[1, 5, 1], [5]]
    assert batched.element_type == ft.parse_type("<x=float32[?,2],y=int32[?]>")
    assert by_client(data) == ROWS


def test_all_clients_give_one_dataset(data):
    assert labels(data.create_dataset_from_all_clients()) == [1, 5, 3, 0, 2, 4, 6]
    batched = data.preprocess(lambda d: d.batch(3))
    assert labels(batched.create_dataset_from_all_clients()) == [[1, 5], [3], [0, 2, 4], [6]]
    doubled = data.preprocess(lambda d: d.map(lambda row: {"y": row["y"] * 2}))
    assert labels(doubled.create_dataset_from_all_clients().batch(4)) == [[2, 10, 6, 0], [4, 8, 12]]
    orders = {tuple(labels(data.create_dataset_from_all_clients(seed))) for seed in range(5)}
    assert len(orders) > 1
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(7))}


def test_a_cohort_feeds_a_federated_computation(data, backend):
    batched = data.preprocess(lambda d: d.shuffle(0).batch(3))

    @ft.numpy_computation(ft.SequenceType(batched.element_type))
    def total(dataset):
        return dataset.reduce(np.float32(0), lambda sum_, batch: sum_ + np.sum(batch["x"]))

    @ft.federated_computation(ft.type_at_clients(total.type_signature.parameter))
    def totals(datasets):
        return ft.federated_map(total, datasets)

    assert list(totals(batched.datasets(["b", "7"]))) == [52, 13]
    assert total(batched.create_dataset_from_all_clients()) == 91


def test_a_cohort_makes_each_dataset_when_it_is_fetched():
    made = []
    data = ClientData.from_clients_and_fn(
        range(100_000), lambda i: made.append(i) or ft.Dataset.range(int(i))
    )
    cohort = data.datasets()[2:]
    assert (len(cohort), made) == (99_998, [])
    assert (list(cohort[1]), made) == ([0, 1, 2], ["3"])


def test_an_index_error_in_a_users_function_does_not_end_a_cohort():
    with pytest.raises(IndexError):
        list(ClientData.from_clients_and_fn(["0", "1"], lambda i: [ft.Dataset.range(1)][int(i)]).datasets())


def test_a_split_holds_out_some_of_each_clients_examples(data):
    train, test = map(by_client, data.train_test_split(0.5, shuffle=False))
    assert (train, test) == ({"007": [1], "7": [3], "b": [0, 2]}, {"007": [5], "7": [], "b": [4, 6]})
    splits = [tuple(map(by_client, data.train_test_split(0.5, seed=seed))) for seed in (0, 0, 1, 2, 3)]
    assert splits[0] == splits[1]
    assert any(split != splits[0] for split in splits)
    for train, test in splits:
        assert {client: sorted(train[client] + test[client]) for client in ROWS} == ROWS


def test_a_split_of_tiny_clients_keeps_its_fraction():
    train, test = ClientData.from_partition(np.arange(200), partition_iid(200, 100)).train_test_split(0.1)
    assert (test.client_sizes.sum(), train.client_sizes.min()) == (20, 1)


def test_a_client_split_holds_out_whole_clients_and_keeps_preprocessing(data):
    on_demand = ClientData.from_clients_and_fn(data.client_ids, data.create_dataset_for_client)
    for whole in (data, on_demand):
        train, test = whole.preprocess(lambda d: d.batch(9)).train_test_client_split(1, seed=1)
        assert (len(train.client_sizes), len(test.client_sizes)) == (2, 1)
        assert by_client(train) | by_client(test) == {client: [rows] for client, rows in ROWS.items()}


def test_mapped_data_is_never_copied_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4000, 2500))
    x[:, 0] = np.arange(4000)
    tracemalloc.start()
    try:
        train, _ = ClientData.from_arrays(x, np.arange(4000) % 200).train_test_split(0.1, shuffle=False)
        first = next(iter(train.create_dataset_for_client("7").batch(3)))
        batches = len(train.preprocess(lambda d: d.batch(9)).create_dataset_from_all_clients())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (first[:, 0].tolist(), batches) == ([7, 207, 407], 400)
    assert peak < x.nbytes / 10


def test_a_dataset_or_a_cohort_pickles_without_the_other_clients():
    data = ClientData.from_arrays(np.arange(100_000), np.arange(100_000) // 100).preprocess(
        lambda d: d.batch(50)
    )
    cohort = data.datasets(["3", "5"])
    assert len(pickle.dumps(cohort[0])) < len(pickle.dumps(cohort)) < 5000
    assert [next(iter(dataset))[0] for dataset in pickle.loads(pickle.dumps(cohort))] == [300, 500]


def test_a_cohort_made_by_a_function_pickles_as_that_function():
    data = ClientData.from_clients_and_fn(range(100_000), numbers_below)
    stored = pickle.dumps(data.datasets(["90000", "2"]))
    assert len(stored) < 1000
    assert [len(dataset) for dataset in pickle.loads(stored)] == [90000, 2]


def test_callers_cannot_change_the_data(data):
    with pytest.raises(ValueError, match="read-only"):
        data.to_arrays()["y"][0] = 9
    data.client_ids.reverse()
    assert by_client(data) == ROWS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.create_dataset_for_client("07"), "(?s)no client '07'.*did you mean '007'"),
        (lambda data: data.datasets("b"), "list of client ids"),
        (lambda data: data.preprocess(lambda d: None).datasets()[0], "must return an `ft.Dataset`"),
        (lambda data: data.preprocess(3), "needs a function"),
        (lambda data: data.train_test_split(1), r"a number in \(0, 1\)"),
        (lambda data: data.train_test_split(0.01), "too few examples"),
        (lambda data: data.train_test_client_split(3), "leaves none"),
        (lambda _: ClientData.from_arrays(np.arange(3), ["a"]), "1 client ids for 3 rows"),
        (lambda _: ClientData.from_arrays(np.arange(2), ["a", None]), "row 1 has no client id"),
        (lambda _: ClientData.from_arrays(np.arange(2), [1.5, 2]), "whole number"),
        (lambda _: ClientData.from_arrays(np.arange(0), []), "no clients"),
        (lambda _: ClientData.from_arrays({"a": [1]}, client_column="b"), "no array 'b'"),
        (lambda _: ClientData.from_play(None), "expected the path"),
        (lambda _: ClientData.from_partition(np.arange(2), [[0], [-1]]), "names row -1"),
        (lambda _: ClientData.from_partition(np.arange(2), [[True, False]]), "row numbers"),
        (lambda _: ClientData.from_clients_and_fn([1, "1"], print), "given twice"),
        (lambda _: ClientData.from_clients_and_fn([1], print).to_arrays(), "held in arrays"),
    ],
)
def test_wrong_use_is_refused(data, call, message):
    with pytest.raises(ft.FedtypesError, match=message):
        call(data)


@pytest.mark.parametrize(
    ("partition", "expected"),
    [
        ({10: [3], np.int64(2): {2, 0}}, {"2": [0, 20], "10": [30]}),
        ({"b": range(2), "a": np.array([3])}, {"b": [0, 10], "a": [30]}),
    ],
)
def test_a_partition_may_be_a_dict(partition, expected):
    data = ClientData.from_partition({"y": np.arange(4) * 10}, partition)
    assert list(by_client(data).items()) == list(expected.items())


def test_ids_in_arrays_that_differ_only_in_blanks_are_one():
    data = ClientData.from_arrays({"y": np.arange(4)}, ["a b", " c", "a\u00a0b ", " a b"])
    assert by_client(data) == {" c": [1], "a b": [0, 2, 3]}


@pytest.mark.parametrize("mark", ["", "null", "NA"])
def test_an_id_in_arrays_that_looks_missing_is_reported(mark):
    with pytest.warns(ft.FedtypesWarning, match=f"id {mark!r} may stand for a missing one"):
        assert len(ClientData.from_arrays(np.arange(2), ["101", mark]).client_ids) == 2
