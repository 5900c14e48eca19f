import tracemalloc

import numpy as np
import pytest

import fedtypes as ft


def at_clients(function, *members):
    return ft.federated_computation(function, *map(ft.type_at_clients, members))


def test_without_clients_a_sum_is_zero_and_a_mean_is_nan(backend):
    assert at_clients(lambda x: ft.federated_sum(x), "float32")([]) == 0
    assert np.isnan(at_clients(lambda x: ft.federated_mean(x), "float32")([]))


@pytest.mark.parametrize("intrinsic", [ft.federated_min, ft.federated_max])
def test_without_clients_an_extreme_raises(intrinsic, backend):
    with pytest.raises(ValueError, match="at least one client"):
        at_clients(intrinsic, "float32")([])


def test_extremes_reach_the_ends_of_the_dtype_and_keep_nan(backend):
    extremes = at_clients(lambda x: (ft.federated_min(x), ft.federated_max(x)), "float32")
    assert extremes([np.inf]) == (np.inf, np.inf)
    assert extremes([-np.inf]) == (-np.inf, -np.inf)
    assert np.isnan(extremes([1.0, np.nan, 2.0])).all()


def test_a_client_of_weight_zero_adds_nothing(backend):
    mean = at_clients(ft.federated_mean, "float32", "float32")
    assert mean([np.nan, 2.0, np.inf, 5.0], [0.0, 2.0, 0.0, 1.0]) == 3.0
    assert np.isnan(mean([1.0, 2.0], [0.0, 0.0]))
    assert np.isnan(mean([1.0, 2.0], [1.0, -1.0]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_an_integer_sum_is_exact_up_to_its_limits_and_raises_past_them(dtype, backend):
    total, limits = at_clients(ft.federated_sum, dtype), np.iinfo(dtype)
    assert total([dtype(limits.max - 1), 1]) == limits.max
    for values in ([dtype(limits.max), 1], [dtype(limits.min), -1])[: 1 + (limits.min < 0)]:
        with pytest.raises(ft.FedtypesError, match=f"overflows {limits.dtype}"):
            total(values)


def test_halves_are_summed_in_single_precision():
    assert at_clients(ft.federated_sum, np.float16)([2048.0, 1.0, 1.0]) == 2050


def test_a_struct_comes_back_in_its_own_containers(backend):
    total = at_clients(ft.federated_sum, {"a": [np.float32], "nothing": None})
    assert total([{"a": [1.0], "nothing": None}] * 3) == {"a": [3.0], "nothing": None}


def test_a_mean_of_integers_says_how_to_cast():
    with pytest.raises(TypeError, match=r"(?s)found int32 at count.*astype"):
        at_clients(lambda x: ft.federated_mean(x), {"loss": np.float32, "count": np.int32})


def test_aggregate_takes_plain_functions_that_read_outer_values(backend):
    @ft.federated_computation("{float32}@CLIENTS", "float32")
    def spread(values, centre):
        return ft.federated_aggregate(
            values,
            {"squares": 0.0, "count": 0.0},
            lambda state, x: {"count": state["count"] + 1, "squares": state["squares"] + (x - centre) ** 2},
            lambda a, b: ft.tree_map(np.add, a, b),
            lambda state: state["squares"] / state["count"],
        )

    values = np.arange(100, dtype=np.float32)
    assert spread(values, 3.0) == np.mean((values - 3) ** 2)


def test_aggregate_keeps_the_order_of_the_cohort_in_a_state_that_grows(backend):
    vector = ft.TensorType(np.int32, [None])
    append = ft.numpy_computation(lambda seen, x: np.concatenate([seen, x[None]]), vector, np.int32)
    join = ft.numpy_computation(lambda a, b: np.concatenate([a, b]), vector, vector)
    gather = at_clients(
        lambda x: ft.federated_aggregate(x, np.zeros(0, np.int32), append, join, lambda seen: seen), np.int32
    )
    assert str(gather.type_signature.result) == "int32[?]@SERVER"
    assert gather(range(70)).tolist() == list(range(70))
    assert gather([]).tolist() == []


@pytest.mark.parametrize(
    ("accumulate", "message"),
    [
        (lambda state: state, "must take two arguments"),
        (lambda state, x: None, "returned None"),
        (lambda state, x: state.astype(np.float64), "must return the type of the state"),
        (1.0, "needs a function"),
    ],
)
def test_aggregate_refuses_a_wrong_step(accumulate, message):
    with pytest.raises(ft.FedtypesError, match=message):
        at_clients(lambda x: ft.federated_aggregate(x, 0.0, accumulate, np.add, lambda s: s), "float32")


@pytest.mark.parametrize(
    ("intrinsic", "bound", "total"),
    [
        (ft.federated_secure_sum, 7, 14),
        (ft.federated_secure_sum_bitwidth, 3, 14),
        (ft.federated_secure_modular_sum, 8, 6),
    ],
)
def test_a_secure_sum_bounds_each_value_and_names_who_exceeds_it(intrinsic, bound, total, backend):
    computation = at_clients(lambda x: intrinsic({"votes": x}, bound), np.int32)
    assert computation([7, 0, 7]) == {"votes": total}
    assert computation([]) == {"votes": 0}
    for outside in (8, -1):
        with pytest.raises(ValueError, match=r"client 1: .* outside .* at votes"):
            computation([7, outside, 7])


def test_secure_sums_work_at_the_full_width(backend):
    top = np.uint64(2**64 - 1)
    modular = at_clients(lambda x: ft.federated_secure_modular_sum(x, 2**64 - 1), np.uint64)
    assert modular([top - 1, top - 2]) == 2**64 - 4
    bitwidth = at_clients(lambda x: ft.federated_secure_sum_bitwidth(x, 64), np.uint64)
    assert bitwidth([top, 0]) == top
    with pytest.raises(ValueError, match="overflows"):
        bitwidth([top, 1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_secure_total_that_its_dtype_cannot_hold_raises(dtype, backend):
    top = int(np.iinfo(dtype).max)
    with pytest.raises(ValueError, match="overflows"):
        at_clients(lambda x: ft.federated_secure_sum(x, top), dtype)([top, 1])


def test_a_senseless_bound_is_refused_as_soon_as_it_is_known(backend):
    with pytest.raises(ValueError, match="at least 1"):
        at_clients(lambda x: ft.federated_secure_modular_sum(x, 0), np.int32)
    with pytest.raises(TypeError, match="one for each tensor"):
        at_clients(lambda x: ft.federated_secure_sum(x, (1, 2)), np.int32)
    late = ft.federated_computation(ft.federated_secure_sum, "{int32}@CLIENTS", "int32")
    with pytest.raises(ValueError, match="at least 0"):
        late([1], -1)


def test_aggregate_takes_strings_and_sequences(backend):
    @ft.federated_computation("{str}@CLIENTS", "{float32*}@CLIENTS")
    def total_of_french(languages, readings):
        def accumulate(total, client):
            return total + np.where(client[0] == "fr", ft.sequence_sum(client[1]), 0)

        return ft.federated_aggregate((languages, readings), 0.0, accumulate, np.add, lambda total: total)

    assert total_of_french(["fr", "de", "fr"] * 30, [[1.0, 2.0], [50.0], []] * 30) == 90


def test_aggregate_gives_the_same_bits_on_any_number_of_devices():
    total = at_clients(lambda x: ft.federated_aggregate(x, 0.0, np.add, np.add, lambda s: s), "float32")
    values = np.random.default_rng(0).lognormal(0, 4, 3001).astype(np.float32)
    found = set()
    for devices in (1, 2, 8):
        with ft.LocalExecutor(devices=devices):
            found.add(total(values))
    (only,) = found
    assert only == pytest.approx(values.sum(dtype=np.float64), rel=1e-5)


def test_aggregate_streams():
    def largest(counts):
        wide = ft.federated_map(lambda n: ft.ops.full([50_000], n), counts)
        return ft.federated_aggregate(wide, np.zeros(50_000, np.float32), np.maximum, np.maximum, np.min)

    computation = at_clients(largest, "float32")
    with ft.LocalExecutor(devices=2):
        computation([1.0] * 100)
        tracemalloc.start()
        assert computation(np.arange(1000, dtype=np.float32)) == 999
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 100 * 200_000  # A tenth of what all the clients' values take.


def test_an_overflow_that_only_distant_clients_make_raises(backend):
    values = np.zeros(3000, np.int64)
    values[[0, -1]] = 2**62
    with pytest.raises(ValueError, match="overflows int64"):
        at_clients(ft.federated_sum, np.int64)(values)
