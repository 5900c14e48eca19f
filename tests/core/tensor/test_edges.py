"""Dtypes, assignment, unknown dimensions and indices, where tracing could differ from NumPy."""

import copy

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from fedtypes.core.tensor.functions import logits_of

f32 = np.float32


def result_type(function, *types):
    return str(ft.numpy_computation(function, *types).type_signature.result)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i: 1.5, "float32"),
        (lambda x, i: 1, "int32"),
        (lambda x, i: x * i, "float64[?]"),
        (lambda x, i: x * 0.1 + 2, "float32[?]"),
        (lambda x, i: i * 0.5, "float64[?]"),
        (lambda x, i: x * np.float64(2), "float64[?]"),
        (lambda x, i: x.shape[0], "int32"),
        (lambda x, i: 1 / x.shape[0], "float32"),
        (lambda x, i: np.sum(x) / x.shape[0], "float32"),
        (lambda x, i: x / np.sqrt(x.shape[0]), "float32[?]"),
        (lambda x, i: i + x.shape[0], "int32[?]"),
        (lambda x, i: np.int64(0) + x.shape[0], "int64"),
        (lambda x, i: np.stack([x.shape[0], 2]), "int32[2]"),
        (lambda x, i: np.sum(i), "int64"),
        (lambda x, i: np.where(x > 0, 1, 0), "int32[?]"),
        (lambda x, i: np.where(x > 0, 1, 0) * x, "float32[?]"),
        (lambda x, i: np.where(x > 0, 0.5, 0)[:, None].T, "float32[1,?]"),
        (lambda x, i: np.mean(np.where(x > 0, 0.5, 0)), "float32"),
        (lambda x, i: ops.one_hot(i, 3), "float32[?,3]"),
        (lambda x, i: ops.divide_no_nan(1, x.shape[0]), "float32"),
        (lambda x, i: ops.divide_no_nan(x.shape[0], 2), "float32"),
        (
            lambda x, i: (ops.relu(0.5), ops.sigmoid(1), ops.softmax([1.0, 2.0])),
            "<float32,float32,float32[2]>",
        ),
        (lambda x, i: (ops.zeros(2), ops.full(2, 1), ops.arange(0.5, 2)), "<float32[2],int32[2],float32[2]>"),
        (lambda x, i: (ops.asarray([1, 2.5]), ops.asarray([i[0], 1])), "<float32[2],int32[2]>"),
    ],
)
def test_dtypes(function, expected):
    assert result_type(function, "float32[?]", "int32[?]") == expected


@pytest.mark.quotes_source
def test_a_dtype_mismatch_names_the_line_that_widened():
    def scale(x, counts):
        widened = x * counts
        return np.tanh(widened) + 1

    with pytest.raises(TypeError, match=r"widened at .*: widened = x \* counts"):
        ft.numpy_computation(scale, "float32[2]", "int32[2]", returns="float32[2]")


def test_a_python_int_that_does_not_fit_is_refused():
    with pytest.raises(ft.FedtypesError, match="300"):
        ft.numpy_computation(lambda x: x + 300, "uint8")


def test_floats_become_the_nearest_integer_that_exists():
    cast = ft.numpy_computation(lambda x: (x.astype(np.int8), x.astype(np.uint64)), "float32[5]")
    small, unsigned = cast([np.nan, np.inf, -np.inf, 300.7, -1.9])
    assert small.tolist() == [0, 127, -128, 127, -1]
    assert unsigned.tolist() == [0, 2**64 - 1, 0, 300, 0]


def test_strings_compare_choose_and_move(backend):
    @ft.numpy_computation("str[?]")
    def shuffle(words):
        return np.concatenate([np.sort(np.where(words == "b", "longer", words)), words[:1] + "!"])

    assert shuffle(["c", "b", "a"]).tolist() == ["a", "c", "longer", "c!"]
    with pytest.raises(ft.FedtypesError, match="do not mix"):
        ft.numpy_computation(lambda x: x + 1, "str")


def test_augmented_assignment_rebinds_the_name(backend):
    @ft.numpy_computation("float32[2]", "float32[2]")
    def step(w, g):
        before = w
        w -= g
        w *= 2
        return before, w

    w = f32([1, 2])
    assert [x.tolist() for x in step(w, f32([1, 1]))] == [[1, 2], [0, 2]]
    assert w.tolist() == [1, 2]


def test_a_struct_of_traced_arrays_can_be_deep_copied():
    @ft.numpy_computation("float32")
    def step(x):
        old = {"w": x}
        new = copy.deepcopy(old)
        new["w"] += 1
        return old, new

    assert step(1) == ({"w": 1}, {"w": 2})


def test_a_constant_is_copied_when_it_is_traced():
    table = f32([1, 2])
    add = ft.numpy_computation(lambda x: x + table, "float32")
    table[0] = 9
    assert add(0).tolist() == [1, 2]


@pytest.mark.parametrize(
    "function",
    [
        np.add,
        np.dot,
        lambda x, y: np.stack([x, y]),
        lambda x, y: np.where(x > 0, y, 0),
        lambda x, y: (x + y, 0)[1],
    ],
)
@pytest.mark.parametrize("other", [1, 2])
def test_unknown_sizes_must_agree_and_never_broadcast(function, other, backend):
    computation = ft.numpy_computation(function, "float32[?]", "float32[?]")
    computation(np.ones(3), np.ones(3))
    with pytest.raises(ValueError, match=rf"3\] and \[.*{other}\]") as raised:
        computation(np.ones(3), np.ones(other))
    assert isinstance(raised.value, ft.FedtypesError)


def test_an_unknown_size_takes_the_known_one_that_it_meets():
    add = ft.numpy_computation(lambda x, y: x + y, "float32[?]", "float32[3]")
    assert str(add.type_signature.result) == "float32[3]"
    with pytest.raises(ValueError, match="must be equal"):
        add(np.ones(1), np.ones(3))


def test_arithmetic_on_sizes_gives_sizes(backend):
    @ft.numpy_computation("float32[?,6]")
    def reshaped(x):
        n = x.shape[0]
        assert x.shape == np.tanh(x).shape
        return x.reshape(2 * n, -1), x.reshape(n, -1, 2), ops.zeros((np.minimum(n, 2), n % 3, -(1 - n)))

    assert str(reshaped.type_signature.result) == "<float32[?,3],float32[?,3,2],float32[?,?,?]>"
    assert [x.shape for x in reshaped(np.ones((5, 6)))] == [(10, 3), (5, 3, 2), (2, 2, 4)]
    with pytest.raises(ValueError, match="negative"):
        reshaped(np.ones((0, 6)))


def test_an_array_of_unknown_rank_maps_and_reduces(backend):
    summarise = ft.numpy_computation(lambda x: (x * 2 + np.ones_like(x), np.mean(x), x.size), "float32[...]")
    assert str(summarise.type_signature.result) == "<float32[...],float32,int32>"
    mapped, mean, size = summarise([[1, 2, 6]])
    assert (mapped.tolist(), mean, size) == ([[3, 5, 13]], 3, 3)
    for needs_rank in (lambda x: x[0], lambda x: np.sum(x, keepdims=True), lambda x: x.T):
        with pytest.raises(ft.FedtypesError, match="rank"):
            ft.numpy_computation(needs_rank, "float32[...]")


@pytest.mark.parametrize(
    ("function", "outside"),
    [
        (lambda i: ops.asarray([1, 2, 3])[i], (3, -4)),
        (lambda i: ops.ones((3, 3))[0, i], (3, -4)),
        (lambda i: np.take_along_axis(np.ones((1, 3)), i[None], 1), (3, -4)),
        (lambda i: ops.index_update(np.ones(3), i, 0), (3, -4)),
        (lambda i: ops.one_hot(i, 3), (3, -1)),
        (lambda i: ops.gather(np.ones(3), i), (3, -1)),
        (lambda i: ops.scatter_add(np.ones(3), i, 1), (3, -1)),
    ],
)
def test_an_index_out_of_range_raises_and_names_the_client(function, outside, backend):
    look_up = ft.numpy_computation(function, "int64[2]")
    everywhere = ft.federated_computation(lambda i: ft.federated_map(look_up, i), "{int64[2]}@CLIENTS")
    for index in (*outside, 2**32, -(2**63)):
        with pytest.raises(ValueError, match=f"client 1: .*{index} is out of range for size 3"):
            everywhere([[0, 2], [1, index], [2, 2]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + np.ones(4), r"do not broadcast together: found \[2,3\] and \[4\]"),
        (lambda x: x @ x, r"do not fit: found \[2,3\] and \[2,3\]"),
        (lambda x: x[:, :1] @ x, "do not fit"),
        (lambda x: x @ 2, "no scalars"),
        (lambda x: x.reshape(4, -1), "cannot reshape"),
        (lambda x: x.reshape(-1, -1), "cannot reshape"),
        (lambda x: x.sum(2), "no axis 2"),
        (lambda x: x.sum((0, 0)), "repeated"),
        (lambda x: x[2], "out of range"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[::0], "step"),
        (lambda x: x[x], "must be an integer"),
        (lambda x: x["a"], "must be an integer"),
        (lambda x: x[0.5:], "must be an integer"),
        (lambda x: np.concatenate([x, x[0]]), "one rank"),
        (lambda x: np.moveaxis(x, (0, 1), 0), "cannot move"),
        (lambda x: np.tensordot(x, x, ([0, 1], [0])), "as many axes"),
        (lambda x: np.einsum("ij->ii", x), "repeats a letter"),
        (lambda x: np.einsum("ij,jk", x), "a term for each"),
        (lambda x: np.einsum("ii", x), "must be equal"),
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: np.pad(x, [(1, 1)] * 3), "a pair for each"),
        (lambda x: np.split(x, 0), "0 parts"),
        (lambda x: np.squeeze(x, 0), "must be equal"),
        (lambda x: x & x, "does not take"),
        (lambda x: x + None, "expected an array"),
        (lambda x: x * 1j, "not supported"),
        (lambda x: x.astype(complex), "not supported"),
        (lambda x: ops.zeros(-1), "negative"),
        (lambda x: ops.conv2d(x, np.ones((1, 1, 3, 1))), "images must be"),
        (lambda x: ops.conv2d(x[None, ..., None], np.ones((1, 1, 3, 1))), "channels"),
        (lambda x: ops.max_pool2d(x[None, ..., None], 3), "larger than the image"),
        (lambda x: ops.avg_pool2d(x[None, ..., None], 0), "positive integer"),
        (lambda x: ops.avg_pool2d(x[None, ..., None], padding="full"), "'same' or 'valid'"),
    ],
)
def test_mistakes_are_found_when_the_computation_is_defined(function, message):
    with pytest.raises(ft.FedtypesError, match=message) as raised:
        ft.numpy_computation(function, "float32[2,3]")
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(raised.value).splitlines()


def test_softmax_survives_huge_logits():
    logits = f32([[1e4, 0, -np.inf]])
    assert ops.softmax(logits).tolist() == [[1, 0, 0]]
    assert ops.log_softmax(logits).tolist() == [[0, -1e4, -np.inf]]
    assert ops.sigmoid(f32([-1e4, 1e4])).tolist() == [0, 1]


def test_constructors_give_arrays_that_can_be_written():
    x = ops.zeros((2, 2))
    x[0, 0] = 1
    assert x.sum() == 1


def test_a_check_raises_when_the_data_arrives(backend):
    def root(x):
        ops.check(x >= 0, "a variance cannot be negative")
        return np.sqrt(x)

    for function in (root, ft.numpy_computation(root, "float32[2]")):
        assert function(f32([4, 9])).tolist() == [2, 3]
        with pytest.raises(ValueError, match="a variance cannot be negative"):
            function(f32([4, -9]))
    with pytest.raises(TypeError, match="takes booleans"):
        ops.check(1.0, "")


def test_probabilities_remember_their_logits():
    @ft.numpy_computation("float32[2,2]")
    def recall(x):
        assert logits_of(ops.softmax(x, 0), ops.softmax) is None
        assert logits_of(ops.softmax(x), ops.sigmoid) is None
        assert logits_of(ops.softmax(x) * 1, ops.softmax) is None
        return logits_of(ops.softmax(x), ops.softmax), logits_of(ops.sigmoid(x), ops.sigmoid)

    assert [x.tolist() for x in recall([[1, 2], [3, 4]])] == [[[1, 2], [3, 4]]] * 2


def test_a_range_beyond_int32_raises_unless_it_has_a_wider_dtype():
    with pytest.raises(ft.FedtypesError, match="out of bounds for int32"):
        ft.ops.arange(2**31 - 1, 2**31 + 1)
    assert ft.ops.arange(2**31 - 1, 2**31 + 1, dtype=np.int64).tolist() == [2**31 - 1, 2**31]
