"""Strings, float16 and opaque nodes, which run in Python between kernels."""

import numpy as np
import pytest

import fedtypes as ft
from tests.runtime.rounds import WIDE, bits, peak_bytes, spread

join = ft.python_computation(lambda a, b: f"{a}{b}", "str", "str", returns="str")
length = ft.python_computation(len, "str", returns="int32")
extend = ft.numpy_computation(lambda a, b: np.concatenate([a, b]), "int32[?]", "int32[?]", returns="int32[?]")


def at_each_client(function, member):
    return ft.federated_computation(
        lambda values: ft.federated_map(function, values), f"{{{member}}}@CLIENTS"
    )


def test_strings_in_a_loop(backend):
    def step(state, row):
        return join(state[0], row["word"]), state[1] + row["n"] * length(row["word"])

    spell = at_each_client(lambda rows: rows.reduce(("", 0), step), "<word=str,n=int32>*")
    rows = ft.Dataset.from_tensor_slices({"word": ["a", "βγ", "def"], "n": [1, 10, 100]})
    assert spell([rows, rows.take(0), rows.skip(2)]) == [("aβγdef", 321), ("", 0), ("def", 300)]


def test_float16_in_a_loop(backend):
    def step(total, x):
        return total + (x * x).astype(np.float16).astype(np.float32)

    x = np.linspace(0, 3, 7, dtype=np.float32)
    found = at_each_client(lambda rows: rows.reduce(0.0, step), "float32*")([x, x[:2]])
    np.testing.assert_allclose(found, [sum(map(step, 0 * x, part)) for part in (x, x[:2])], rtol=1e-6)


def test_an_opaque_node_in_a_branch_runs_only_if_that_is_taken(backend):
    calls = []
    halve = ft.python_computation(lambda n: calls.append(n) or n // 2, "int32", returns="int32")

    def collatz(n):
        def step(state):
            return ft.ops.cond(state[0] % 2 == 0, halve, lambda n: 3 * n + 1, state[0]), state[1] + 1

        return ft.ops.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    assert at_each_client(collatz, "int32")([1, 6]) == [0, 8]
    assert calls == [6, 10, 16, 8, 4, 2]


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("count", [0, 1, 7, 600])
def test_an_aggregation_may_have_strings_and_unknown_sizes_in_its_state(devices, count):
    @ft.federated_computation("{str}@CLIENTS", "{int32[?]}@CLIENTS")
    def gather(words, numbers):
        return (
            ft.federated_aggregate(words, "", join, join, lambda text: text),
            ft.federated_aggregate(numbers, np.zeros(0, np.int32), extend, extend, lambda all_: all_),
            ft.federated_sum(ft.federated_map(length, words)),
            ft.federated_map(lambda x, key: np.sum(x), (numbers, ft.federated_map(length, words))),
        )

    words, numbers = [str(i) for i in range(count)], [list(range(i % 3)) for i in range(count)]
    with ft.LocalExecutor(devices=devices):
        text, joined, total, sums = gather(words, numbers)
    assert text == "".join(words) and total == len(text)
    assert joined.tolist() == [n for part in numbers for n in part]
    assert sums == list(map(sum, numbers))


def largest_two():
    keep = ft.numpy_computation(
        lambda kept, x: np.sort(np.concatenate([kept, x[-2:]]))[-2:],
        "float32[?]",
        "float32[?]",
        returns="float32[?]",
    )

    @ft.federated_computation("{float32}@CLIENTS")
    def largest(values):
        wide = ft.federated_map(spread, values)
        return ft.federated_aggregate(
            wide, np.zeros(0, np.float32), keep, keep, lambda x: x
        ), ft.federated_mean(values)

    return largest


def test_such_an_aggregation_streams_too():
    largest, values = largest_two(), np.random.default_rng(0).random(601, np.float32)
    with ft.LocalExecutor(devices=1):
        found = largest(values)
    np.testing.assert_array_equal(
        found[0], np.sort(np.outer(values, np.float32([WIDE - 2, WIDE - 1])), None)[-2:]
    )
    with ft.LocalExecutor(devices=8):
        assert bits(largest(values)) == bits(found)
    assert peak_bytes(largest, values) < 100 * 4 * WIDE


def test_an_error_in_such_an_aggregation_names_the_first_client():
    parse = ft.python_computation(lambda a, b: a + str(int(b)), "str", "str", returns="str")
    digits = ft.federated_computation(
        lambda words: ft.federated_aggregate(words, "", parse, join, lambda text: text), "{str}@CLIENTS"
    )
    with ft.LocalExecutor(devices=8), pytest.raises(ft.FedtypesError, match="client 300: ValueError"):
        digits(["1"] * 300 + ["one"] * 300)
