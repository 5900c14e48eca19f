import collections.abc

import numpy as np
import pytest

import fedtypes as ft


def through(type_, value):
    with ft.LocalExecutor(backend="numpy"):
        return ft.federated_computation(lambda x: x, type_)(value)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("float32", 1),
        ("float32", np.float64(0.5)),
        ("float64", 0.1),
        ("float64", 2**70),
        ("float16[2]", [1, 0.5]),
        ("float32[2]", [np.float64(1), 2]),
        ("float32[?]", range(3)),
        ("float32[...]", np.ones((2, 1), ">f8")),
        ("int8[2]", np.array([-128, 127], np.int64)),
        ("uint64[2]", [2**64 - 1, 1]),
        ("int32[?]", []),
        ("bool[?]", []),
        ("bool[2]", [True, False]),
        ("str[?]", []),
        ("str[2]", ["a", "größer"]),
        ("str[1]", np.array(["a"], object)),
    ],
)
def test_values_convert_to_the_declared_type(type_, value):
    result = through(type_, value)
    assert ft.to_type(type_).is_assignable_from(ft.type_from_tensors(result))
    assert result.tolist() == np.asarray(value, object).tolist()


@pytest.mark.parametrize(
    ("type_", "value", "message"),
    [
        ("int32", 1.0, "expected int32, found float64"),
        ("int32", True, "expected int32, found bool"),
        ("bool", 1, "expected bool, found int64"),
        ("float32", np.int32(1), "expected float32, found int32"),
        ("float32[1]", np.array([1]), r"expected float32\[1\], found int64\[1\]"),
        ("float32", "1", "expected float32, found str"),
        ("float32", None, "expected float32, found None"),
        ("float32", 1j, "found complex128"),
        ("float32", [1.0], r"found float32\[1\]"),
        ("float32[2,?]", [[1.0], [1.0, 2.0]], "different shapes"),
        ("str[2]", ["a", 1], r"expected str\[2\], found a list"),
        ("str", 1, "expected str, found an int"),
        ("<a=<b=int32[2]>>", {"a": {"b": [1]}}, r"a.b: expected int32\[2\], found int32\[1\]"),
        ("<a=int32,b=int32>", {"a": 1, "c": 2}, r"lacks \['b'\] and should not have \['c'\]"),
        ("<int32,int32>", (1, 2, 3), "it has 3 fields, and needs 2"),
        ("int32*", 3, "list of elements"),
        ("int32*", np.array(3), "list of elements"),
        ("int32*", {1, 2}, "list of elements"),
        ("<x=int32>*", [{"x": 1}, {"x": 0.5}], r"\[1\].x: expected int32, found float64"),
        ("float32*", ft.Dataset.range(2), "expected float32, found int64"),
        ("<x=int64>*", ft.Dataset.range(2), r"expected <x=int64>\*, found int64\*"),
        ("int64[2]*", ft.Dataset.range(3).batch(2), r"expected int64\[2\], found int64\[1\]"),
        ("{int32}@CLIENTS", iter([1]), "one value for each client"),
        ("{str}@CLIENTS", "abc", "one value for each client"),
        ("{<y=int32>}@CLIENTS", [{"y": 1}, {"y": 0.5}], "client 1: y: expected int32, found float64"),
    ],
)
def test_a_mismatch_names_the_field_the_expected_and_the_found(type_, value, message):
    with pytest.raises(TypeError, match=message) as caught:
        through(type_, value)
    assert isinstance(caught.value, ft.FedtypesError)


@pytest.mark.parametrize(
    ("type_", "value", "message"),
    [
        ("int32", 2**31, "int32 cannot hold 2147483648"),
        ("uint8[1]", np.array([-1]), "uint8 cannot hold -1"),
        ("int64[2]", [2**63, -1], "int64 cannot hold"),
        ("int64", 10**5000, "int64 cannot hold"),
        ("float64", 10**400, "float64 cannot hold"),
        ("str", b"\xff", "not UTF-8"),
        ("{int8*}@CLIENTS", [ft.Dataset.range(9), ft.Dataset.range(200)], "client 1: .*int8 cannot hold 199"),
        ("<a={int32}@CLIENTS,b={int32}@CLIENTS>", ([1], [1, 2]), "a has 1, b has 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_does_not_fit(type_, value, message):
    with pytest.raises(ValueError, match=message) as caught:
        through(type_, value)
    assert isinstance(caught.value, ft.FedtypesError)


def test_a_dataset_is_cast_and_its_fields_bind_by_key():
    dataset = ft.Dataset.from_tensor_slices({"y": np.array([1, 2, 999]), "x": np.array([0.5, 1.5, 2.5])})
    (batch,) = through("<x=float32[?],y=int8[?]>*", dataset.take(2).batch(2))
    assert (batch.x.dtype, batch.y.dtype) == (np.float32, np.int8)
    assert (batch.x.tolist(), batch.y.tolist()) == ([0.5, 1.5], [1, 2])


@pytest.mark.parametrize("make", [list, tuple, iter, np.array, ft.Dataset.from_tensor_slices])
def test_a_sequence_is_any_list_of_elements(make):
    assert [x.tolist() for x in through("float32[2]*", make([[1.0, 2.0], [3.0, 4.0]]))] == [[1, 2], [3, 4]]


class LazyCohort(collections.abc.Sequence):
    def __init__(self, size):
        self.size, self.fetched = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, position):
        self.fetched.append(position)
        return [1, 2, 3][position]


def test_a_cohort_is_any_sequence(backend):
    total = ft.federated_computation(ft.federated_sum, "{int32}@CLIENTS")
    cohort = LazyCohort(3)
    assert total(cohort) == total((1, 2, 3)) == total(range(4)) == total(np.arange(4)) == 6
    assert sorted(cohort.fetched) == [0, 1, 2]
    assert total([]) == 0
    with pytest.raises(ft.FedtypesError, match="client 3: IndexError"):
        total(LazyCohort(4))


def test_strided_read_only_and_mapped_arrays(backend, tmp_path):
    @ft.numpy_computation("float32[?,2]", "float32[?,2]*")
    def total(x, data):
        return data.reduce(x.sum(axis=0), lambda total, batch: total + batch.sum(axis=0))

    base = np.arange(24, dtype=np.float32).reshape(6, 4)
    np.save(tmp_path / "x.npy", base[:, :2])
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1).reshape(-1, 2)
    for x in (base[::-2, 1::2], base[:2].T, np.broadcast_to(base[0, :2], (5, 2)), mapped, unaligned):
        np.testing.assert_array_equal(total(x, ft.Dataset.from_tensor_slices(x).batch(2)), 2 * x.sum(axis=0))


def test_results_share_memory_with_nothing(backend):
    constant = np.ones(2, np.float32)

    @ft.federated_computation("float32[2]@SERVER", "{float32[2]}@CLIENTS")
    def spread(x, own):
        return x, x, constant, own, ft.federated_map(lambda pair: pair[0], (ft.federated_broadcast(x), own))

    x = np.zeros(2, np.float32)
    constant[:] = 7  # The graph has its own copy.
    arrays = [x, *ft.tree_leaves(spread(x, [x, x])), *ft.tree_leaves(spread(x, [x, x]))]
    assert arrays[3].tolist() == [1, 1]
    for index, array in enumerate(arrays):
        array[:] = index
    assert [array[0] for array in arrays] == list(range(len(arrays)))
