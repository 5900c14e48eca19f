"""Convolutions that leave out their padding, and those whose vectors span several groups."""

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same, examples
from tests.runtime.comparing import COMPILED, WIDTHS, assert_backends_agree, guarded


def with_gradients(image, kernel, strides, padding, dilation=1, groups=1):
    """A computation for any batch size, and what makes its arguments."""

    def convolve(x, w):
        return ops.conv2d(x, w, strides, padding, dilation=dilation, groups=groups)

    def results(x, w, g):
        return convolve(x, w), *ft.grad(lambda x, w: np.sum(convolve(x, w) * g), (0, 1))(x, w)

    output = convolve(np.zeros((0, *image), np.float32), np.zeros(kernel, np.float32)).shape[1:]
    types = [ft.TensorType(np.float32, shape) for shape in [(None, *image), kernel, (None, *output)]]
    return ft.numpy_computation(results, *types), lambda rows: [(rows, *image), kernel, (rows, *output)]


def assert_exact(computation, shapes, width):
    rng = np.random.default_rng(0)
    for rows in (0, 1, 7):
        arrays = [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes(rows)]
        assert_backends_agree(computation, *arrays, width=width, slack=0)


def count_products(computation):
    return ft.explain(computation).ir(after="expansion").count("contract(")


@pytest.mark.parametrize(
    ("image", "kernel", "strides", "padding", "dilation", "groups", "products", "width"),
    [
        ((2, 2, 67), (3, 3, 67, 83), 1, 1, 1, 1, 4 + 4 + 9, 16),
        ((4, 4, 99), (3, 3, 99, 70), 2, 1, 1, 1, 4 + 4 + 4, 8),
        ((1, 2, 134), (3, 3, 67, 38), 1, ((2, 4), (0, 1)), 1, 2, 3 + 3 + 3, 4),  # Some outputs are zero.
        ((4, 3, 35), (3, 3, 35, 19), 1, 6, 6, 1, 3, 8),  # Only the window's centre ever meets the image.
        ((1, 1, 131), (2, 1, 131, 131), 1, ((3, 3), (0, 0)), (3, 1), 1, 3, 4),  # A gap, so no boxes.
    ],
)
def test_small_images_are_cut_into_boxes(image, kernel, strides, padding, dilation, groups, products, width):
    computation, shapes = with_gradients(image, kernel, strides, padding, dilation, groups)
    assert count_products(computation) == products
    assert_exact(computation, shapes, width)


def test_no_cell_that_lies_in_the_padding_is_read():
    kernel = np.full((3, 3, 64, 64), np.nan, np.float32)
    kernel[1, 1] = np.eye(64)
    x = np.random.default_rng(0).random((5, 1, 1, 64), np.float32)
    computation = ft.numpy_computation(
        lambda x, w: ops.conv2d(x, w, 1, 1), "float32[?,1,1,64]", "float32[3,3,64,64]"
    )
    with COMPILED:
        np.testing.assert_array_equal(computation(x, kernel), x)


@examples(6)
@given(st.randoms(use_true_random=True))
def test_small_images(choose):
    size, window = choose.choices([1, 2, 3], k=2), choose.choices([1, 2, 3, 5], k=2)
    strides, dilation = choose.choices([1, 1, 2, 3], k=2), choose.choices([1, 1, 1, 2, 4], k=2)
    reach = [(cells - 1) * gap for cells, gap in zip(window, dilation)]
    padding = [(n // 2 + choose.choice([0, 0, 1]), n - n // 2 + choose.choice([0, 0, 2])) for n in reach]
    channels, filters = choose.choices([97, 128, 131], k=2)
    note(case := ((*size, channels), (*window, channels, filters), strides, padding, dilation))
    assert_exact(*with_gradients(*case), choose.choice(WIDTHS))


@examples(8)
@given(st.randoms(use_true_random=True))
def test_narrow_groups(choose):
    groups, channels, filters = choose.choice([3, 8, 19, 32]), *choose.choices([1, 2, 2, 5], k=2)
    image = (*choose.choices([5, 6, 9], k=2), groups * channels)
    kernel = (*choose.choices([1, 2, 3], k=2), channels, groups * filters)
    settings = choose.choice([1, 1, 2]), choose.choice(["same", "valid"]), choose.choice([1, 1, 2])
    note(case := (image, kernel, *settings, groups))
    assert_exact(*with_gradients(*case), choose.choice(WIDTHS))


@pytest.mark.parametrize(("channels", "filters", "strides"), [(1, 2, 1), (2, 1, 2), (2, 2, 1)])
def test_narrow_groups_take_no_matrix_product(channels, filters, strides):
    computation, _ = with_gradients(
        (6, 6, 16 * channels), (3, 3, channels, 16 * filters), strides, 1, groups=16
    )
    assert count_products(computation) == 0


@pytest.mark.parametrize(
    ("image", "kernel", "groups", "width"),
    [((2, 2, 131), (3, 3, 131, 67), 1, 8), ((9, 9, 38), (3, 3, 2, 38), 19, 16)],
)
def test_a_mesh_changes_no_bit(image, kernel, groups, width):
    computation, shapes = with_gradients(image, kernel, 1, 1, groups=groups)
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes(37)]
    with guarded(width):
        with COMPILED:
            alone = computation(*arrays)
        with ft.LocalExecutor(devices=3, server_mesh=ft.Mesh(3)):
            assert_same(computation(*arrays), alone, slack=0)
