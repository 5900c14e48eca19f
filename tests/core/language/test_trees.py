import math

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import trees

A = {"w": np.float32([[1, -2], [3, 4]]), "b": (np.float32(-5), np.float32([6]))}
B = {"b": (np.float32(2), np.float32([-1])), "w": np.float32([[0, 1], [2, 3]])}
FLAT_A, FLAT_B = np.float32([1, -2, 3, 4, -5, 6]), np.float32([0, 1, 2, 3, 2, -1])
CASES = [
    (trees.add, FLAT_A + FLAT_B),
    (trees.subtract, FLAT_A - FLAT_B),
    (lambda a, b: trees.scale(a, np.float64(0.5)), FLAT_A / 2),
    (lambda a, b: trees.add_scaled(a, b, -2), FLAT_A - 2 * FLAT_B),
    (lambda a, b: trees.divide_no_nan(a, 4), FLAT_A / 4),
    (lambda a, b: trees.divide_no_nan(a, 0), 0 * FLAT_A),
    (lambda a, b: trees.zeros_like(a), 0 * FLAT_A),
    (lambda a, b: trees.zeros_like(ft.type_from_tensors(a)), 0 * FLAT_A),
    (lambda a, b: trees.where(trees.all_finite(a), a, b), FLAT_A),
    (lambda a, b: trees.where(trees.all_finite(trees.scale(a, np.inf)), a, b), FLAT_B),
    (lambda a, b: trees.zero_unless(False, trees.scale(a, np.nan)), 0 * FLAT_A),
    (trees.dot, [FLAT_A @ FLAT_B]),
    (lambda a, b: [trees.norm(a, order) for order in (1, 2, math.inf)], [21, 91**0.5, 6]),
    (lambda a, b: trees.from_vector(trees.to_vector(a)[::-1], a), FLAT_A[::-1]),
    (lambda a, b: ft.ops.clip_by_global_norm(a, 2.0), [*(FLAT_A * 2 / 91**0.5), 91**0.5]),
    (lambda a, b: ft.ops.clip_by_global_norm(a, 20.0)[0], FLAT_A),
    (lambda a, b: ft.ops.clip_by_global_norm(trees.zeros_like(a), 0.0)[0], 0 * FLAT_A),
    (lambda a, b: ft.pack_sequence_as(a, [-x for x in ft.tree_leaves(a)]), -FLAT_A),
]


@pytest.mark.parametrize(("function", "expected"), CASES)
def test_arithmetic_on_ordinary_and_traced_structs(function, expected):
    with ft.LocalExecutor(backend="numpy"):
        for found in (function(A, B), ft.numpy_computation(function)(A, B)):
            flat = np.concatenate([np.ravel(x) for x in ft.tree_leaves(found)])
            assert flat.dtype == np.float32
            np.testing.assert_allclose(flat, expected, rtol=1e-6)


def test_python_numbers_and_empty_structs_count():
    assert trees.norm([3.0, 4]) == 5 and trees.dot((1, 2), (3.0, 4.0)) == 11
    assert trees.norm(()) == 0 and trees.all_finite(()) and trees.to_vector(()).shape == (0,)
    assert len(set(ft.tree_leaves(trees.split_key(ft.ops.random.key(0), A)))) == 3


def test_clipping_keeps_the_precision_and_the_range_of_its_leaves():
    clipped, norm = ft.ops.clip_by_global_norm([np.float64([1e100, 1e100])], 1.0)
    np.testing.assert_allclose([*clipped[0], norm], [0.5**0.5, 0.5**0.5, 2**0.5 * 1e100], rtol=1e-14)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: trees.add([np.ones(3)], [np.ones((3, 1))]), "same shapes"),
        (lambda: trees.dot([np.ones(2)], [(1.0, 1.0)]), "structs differ"),
        (lambda: trees.scale([np.int32([3])], 0.5), "only floats"),
        (lambda: trees.scale(A, np.ones(2)), "one number"),
        (lambda: trees.norm(A, 3), "1, 2 or inf"),
        (lambda: trees.from_vector(np.ones(7), A), "6 entries"),
        (lambda: trees.zeros_like(ft.to_type("float32[?]")), "known shape"),
        (lambda: ft.ops.clip_by_global_norm(A, -1.0), "clip_norm"),
        (lambda: ft.pack_sequence_as(A, [1, 2]), "3 leaves, but 2"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ft.FedtypesError, match=message):
        mistake()
