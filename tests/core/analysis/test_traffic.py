import numpy as np
import pytest

import fedtypes as ft

MODEL = {"w": ft.TensorType(np.float32, [784, 10]), "b": ft.TensorType(np.float32, [10])}
VALUES = "{float32}@CLIENTS"


def traffic(function, *types):
    return ft.analyze_traffic(ft.federated_computation(function, *types))


def test_averaging_sends_the_model_down_and_the_model_and_its_weight_up():
    found = traffic(
        lambda model, weight: ft.federated_mean(ft.federated_broadcast(model), weight),
        ft.type_at_server(MODEL),
        "{int64}@CLIENTS",
    )
    assert (found.download, found.upload, found.per_neighbor, found.round_trips) == (31400, 31408, 0, 1)
    assert str(found) == "31.4 kB down, 31.4 kB up, 1 round trip"


def test_an_upload_counts_as_it_is_encoded():
    def compressed(values):
        codes = ft.federated_map(lambda x: x.astype(np.uint8), values)
        return ft.federated_aggregate(codes, np.zeros(100, np.float32), np.add, np.add, lambda total: total)

    assert traffic(compressed, "{float32[100]}@CLIENTS").upload == 100


def centred(values):
    mean = ft.federated_broadcast(ft.federated_mean(values))
    return ft.federated_map(lambda x, mean: x - mean, (values, mean))


@pytest.mark.parametrize(
    ("function", "trips"),
    [
        (lambda x: ft.federated_map(np.square, x), 0),
        (lambda x: ft.federated_sum(x), 1),
        (lambda x: (ft.federated_min(x), ft.federated_max(x), ft.federated_collect(x)), 1),
        (lambda x: ft.federated_broadcast(ft.federated_value(1, ft.SERVER)), 1),
        (lambda x: ft.federated_sum(centred(x)), 2),
        (lambda x: (ft.federated_sum(centred(x)), ft.federated_max(centred(x))), 2),
        (lambda x: ft.federated_sum(centred(centred(x))), 3),
    ],
)
def test_only_exchanges_that_wait_for_each_other_add_round_trips(function, trips):
    assert traffic(function, VALUES).round_trips == trips


def test_select_sends_keys_up_and_then_only_their_slices_down():
    found = traffic(
        lambda keys, last, table: ft.federated_select(keys, last, table, lambda table, key: table[key]),
        *("{int32[3]}@CLIENTS", "int32@SERVER", "float32[1000,8]@SERVER"),
    )
    assert (found.upload, found.download, found.round_trips) == (3 * 4, 3 * 8 * 4, 2)


def test_gossip_costs_its_value_for_each_neighbour_and_nothing_at_the_server():
    found = traffic(ft.federated_gossip, "{float32[5]}@CLIENTS", "{int32[?]}@CLIENTS", "{float32[?]}@CLIENTS")
    assert str(found) == "0 B down, 0 B up, 20 B to each neighbour, 0 round trips"


@pytest.mark.parametrize("member", ["float32[?]", "float32[...]", "str", "int32*"])
def test_a_size_that_types_do_not_tell_is_unknown(member):
    found = traffic(ft.federated_broadcast, f"<int32,{member}>@SERVER")
    assert (found.download, found.upload) == (None, 0)


def test_only_a_computation_with_types_has_traffic():
    with pytest.raises(TypeError, match="give each parameter a type"):
        ft.analyze_traffic(ft.federated_computation(centred))
