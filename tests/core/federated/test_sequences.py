import numpy as np
import pytest

import fedtypes as ft


def test_collect_gives_the_cohort_in_order_whatever_the_shapes(backend):
    collect = ft.federated_computation(
        lambda x, name: ft.federated_collect({"x": x, "name": name}), "{int32[?]}@CLIENTS", "{str}@CLIENTS"
    )
    assert str(collect.type_signature.result) == "<x=int32[?],name=str>*@SERVER"
    found = collect([[1, 2], [], [3]], ["a", "bcd", ""])
    assert [(item["x"].tolist(), item["name"]) for item in found] == [([1, 2], "a"), ([], "bcd"), ([3], "")]
    assert list(collect([], [])) == []


def test_collect_repeats_a_value_that_all_clients_share(backend):
    echo = ft.federated_computation(lambda x: ft.federated_collect(ft.federated_broadcast(x)), "int32@SERVER")
    with ft.LocalExecutor(backend=backend, num_clients=3):
        assert list(echo(7)) == [7, 7, 7]


def test_collect_refuses_sequences():
    with pytest.raises(TypeError, match="needs tensors"):
        ft.federated_computation(ft.federated_collect, "{int32*}@CLIENTS")


def test_sequences_are_mapped_summed_and_reduced_where_they_are(backend):
    @ft.federated_computation("{float32*}@CLIENTS")
    def statistics(data):
        totals = ft.sequence_sum(ft.sequence_map(lambda x: x * x, data))
        return totals, ft.sequence_reduce(ft.federated_collect(totals), 0.0, np.maximum)

    assert statistics([[1.0, 2.0], [], [3.0]]) == ([5.0, 0.0, 9.0], 9.0)


def test_a_sequence_sum_raises_on_overflow(backend):
    total = ft.federated_computation(ft.sequence_sum, "int8*")
    assert total([100, 100, -100]) == 100
    with pytest.raises(ValueError, match="overflows int8"):
        total([100, 100])


def test_the_sequence_intrinsics_also_work_on_ordinary_datasets():
    doubled = ft.sequence_map(lambda x: 2 * x, ft.Dataset.range(4))
    assert ft.sequence_sum(doubled) == 12
    assert ft.sequence_reduce(doubled, np.int64(1), lambda a, x: a * (x + 1)) == 105


@pytest.mark.parametrize("select", [ft.federated_select, ft.federated_secure_select])
def test_select_sends_each_client_the_slices_of_its_keys(select, backend):
    @ft.federated_computation("{int32[2]}@CLIENTS", "float32[4,2]@SERVER", "float32")
    def rows(keys, table, scale):
        return select(keys, ft.federated_value(2, ft.SERVER), table, lambda table, key: scale * table[key])

    table, keys = np.arange(8, dtype=np.float32).reshape(4, 2), [[2, 0], [1, 1], [0, 2]]
    np.testing.assert_array_equal([list(own) for own in rows(keys, table, 2.0)], 2 * table[keys])
    assert rows([], table, 2.0) == []
    for outside in (3, -1):
        with pytest.raises(ValueError, match=f"client 1: the key {outside} is outside"):
            rows([[0, 0], [0, outside]], table, 2.0)
