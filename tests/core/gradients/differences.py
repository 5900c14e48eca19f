"""The oracle of these tests."""

import numpy as np

import fedtypes as ft


def central_differences(function, point, step=1e-6):
    """The gradient of `function` at a struct of float64 arrays, from NumPy's values of it alone."""
    leaves = [np.array(leaf, np.float64) for leaf in ft.tree_leaves(point)]

    def value_at(position, index, shift):
        moved = [leaf.copy() for leaf in leaves]
        moved[position][index] += shift
        return function(ft.pack_sequence_as(point, moved))

    slopes = [np.zeros_like(leaf) for leaf in leaves]
    with ft.LocalExecutor(backend="numpy"):
        for position, slope in enumerate(slopes):
            for index in np.ndindex(slope.shape):
                slope[index] = (value_at(position, index, step) - value_at(position, index, -step)) / (
                    2 * step
                )
    return slopes


def with_gradient(function, *types):
    """`function` as a computation, and the one that also gives its gradient for the first argument."""
    plain = ft.federated_computation(function, *types)
    return plain, ft.federated_computation(lambda *args: ft.value_and_grad(plain)(*args), *types)


def assert_gradient(computations, point, *rest):
    plain, both = computations
    value, gradient = both(point, *rest)
    with ft.LocalExecutor(backend="numpy"):
        np.testing.assert_allclose(value, plain(point, *rest), rtol=1e-10, atol=1e-12)
    expected = central_differences(lambda x: plain(x, *rest), point)
    for found, wanted in zip(ft.tree_leaves(gradient), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-7, strict=True)
    return expected
