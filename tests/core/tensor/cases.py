"""Draws arguments for a function from a short description of them, and compares results."""

import os
import warnings
from collections.abc import Callable

import attrs
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

import fedtypes as ft

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
EVERYTHING = (*NUMBERS, "bool", "float16")
AWKWARD_SIZES = (3, 2, 5, 1, 0, 7)
EFFORT = int(os.environ.get("FEDTYPES_TEST_EFFORT", "1"))  # Set it to 20 to search twenty times as far.
SPECIAL_FLOATS = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0)


def examples(count):
    return settings(max_examples=count * EFFORT)


@attrs.frozen
class Case:
    """A function to test.

    Attributes:
        source: Its body, an expression of `x`, `y` and `z`.
        shapes: A word for each argument, with a letter or a digit for each axis, and `-` for a scalar. The
            size of a small letter may be declared unknown, and that of a capital is known and not 0.
            A word that ends in `@n` is an array of indices into the size `n`, and in `?` a mask.
        oracle: The same in plain NumPy, if `source` is not that already.
        special: Whether the arguments may hold NaN and the infinities.
        smooth: The interval in which finite differences hold, or None if they never do.
    """

    source: str
    shapes: str
    dtypes: tuple[str, ...] = EVERYTHING
    oracle: str | Callable | None = None
    special: bool = True
    smooth: tuple[float, float] | None = (-2.0, 2.0)

    def __str__(self):
        return f"{self.source}:{self.shapes}"

    @property
    def function(self):
        return self._compile(self.source)

    @property
    def reference(self):
        return self.oracle if callable(self.oracle) else self._compile(self.oracle or self.source)

    def _compile(self, source):
        parameters = ", ".join("xyz"[: len(self.shapes.split())])
        return eval(f"lambda {parameters}: ({source})", {"np": np, "ft": ft, "ops": ft.ops})


def random_values(rng, dtype, shape, special):
    """Small numbers with ties among them."""
    dtype = np.dtype(dtype)
    if dtype.kind != "f":
        return np.asarray(
            rng.integers(-6 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 7, shape), dtype
        )
    values = np.where(rng.random(shape) < 0.3, rng.integers(-6, 7, shape) / 2, rng.normal(0, 2, shape))
    if special:
        values = np.where(rng.random(shape) < 0.25, rng.choice(SPECIAL_FLOATS, shape), values)
    return values.astype(dtype)


def make_arguments(case, sizes, rng, dtypes, special=False, smooth=False):
    """Arrays for `case`, given the size of each letter and a dtype for each argument."""
    arrays = []
    for word, dtype in zip(case.shapes.split(), dtypes):
        axes, _, bound = word.rstrip("?").strip("-").partition("@")
        shape = [int(axis) if axis.isdigit() else sizes[axis] for axis in axes.strip("-")]
        if bound:
            arrays.append(np.asarray(rng.integers(0, max(1, sizes[bound]), shape), np.int32))
        elif word.endswith("?"):
            arrays.append(np.asarray(rng.random(shape) < 0.6))
        elif smooth:
            arrays.append(np.asarray(rng.uniform(*case.smooth, shape), dtype))
        else:
            arrays.append(random_values(rng, dtype, shape, special and case.special))
    return arrays


def plain_arguments(case, sizes):
    """Arguments of the first dtype that `case` lists."""
    return make_arguments(case, sizes, np.random.default_rng(1), [case.dtypes[0]] * 3)


def letters_of(case):
    return sorted({letter for letter in case.shapes if letter.isalpha()})


def declared_types(case, arrays, unknown):
    """The types of `arrays`, in which the sizes of the `unknown` letters are left open."""
    return [
        ft.TensorType(x.dtype, [None if axis in unknown else size for axis, size in zip(word, x.shape)])
        for word, x in zip(case.shapes.split(), arrays)
    ]


@st.composite
def arguments(draw, case, smooth=False):
    """The declared types and the arrays for one call. Smooth ones are float64, and have no ties."""
    sizes = {
        k: draw(st.sampled_from([n for n in AWKWARD_SIZES if n or k.islower()])) for k in letters_of(case)
    }
    unknown = {letter for letter in sizes if letter.islower() and draw(st.booleans())}
    dtypes = ["float64" if smooth else draw(st.sampled_from(case.dtypes)) for _ in case.shapes.split()]
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    arrays = make_arguments(case, sizes, rng, dtypes, not smooth and draw(st.booleans()), smooth)
    return declared_types(case, arrays, unknown), arrays


def quietly(function, *args):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*args)


def assert_same(found, expected, slack=1.0):
    """The structs have the same dtypes and shapes, and the same values up to rounding."""
    for ours, theirs in zip(ft.tree_leaves(found), ft.tree_leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        tolerance = slack * {2: 2e-2, 4: 2e-5, 8: 1e-11}[ours.dtype.itemsize]
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_gradient(function, types, arrays, step=1e-6):
    """The gradient of a scalar `function` of float64 arrays agrees with central differences.

    Each argument is moved along a random direction, which weighs all of its elements at once.
    """
    floats = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    value = ft.numpy_computation(lambda *xs: function(*xs), *types)
    gradients = ft.numpy_computation(lambda *xs: ft.grad(function, floats)(*xs), *types)(*arrays)
    rng = np.random.default_rng(0)
    for i, gradient in zip(floats, gradients, strict=True):
        assert (gradient.dtype, gradient.shape) == (arrays[i].dtype, arrays[i].shape)
        direction = rng.normal(size=arrays[i].shape)
        above, below = (
            value(*arrays[:i], arrays[i] + h * direction, *arrays[i + 1 :]) for h in (step, -step)
        )
        slope = (above - below) / (2 * step)
        np.testing.assert_allclose(
            np.sum(gradient * direction), slope, rtol=1e-4, atol=1e-6 * (1 + abs(above))
        )


def weighed(results):
    """A scalar that depends on each float in `results` with a weight of its own."""
    floats = [np.ravel(x) for x in ft.tree_leaves(results) if np.result_type(x).kind == "f"]
    return sum(np.sum(x * np.cos(ft.ops.arange(x.size, dtype=x.dtype) + i)) for i, x in enumerate(floats))
