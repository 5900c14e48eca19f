"""Convolutions and their transposes against PyTorch's and Keras's, with two orders of gradients."""

import itertools

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from fedtypes.core.tensor.operands import apply
from fedtypes.core.tensor.primitives.convolution import CONV, CONV_INPUT_GRADIENT, CONV_KERNEL_GRADIENT
from tests.core.tensor.expanding import assert_matches_torch, normal, with_derivatives
from tests.runtime.comparing import assert_backends_agree

# The input, the kernel, strides, padding, dilation and groups.
CASES = [
    ((2, 6, 7, 3), (3, 2, 3, 4), (1, 1), ((0, 0), (0, 0)), (1, 1), 1),
    ((2, 7, 6, 3), (3, 3, 3, 2), (2, 3), ((1, 2), (4, 0)), (1, 1), 1),
    ((1, 9, 8, 2), (3, 2, 2, 3), (1, 2), ((2, 2), (6, 1)), (2, 3), 1),
    ((2, 6, 5, 6), (2, 3, 3, 4), (2, 1), ((1, 0), (1, 1)), (1, 1), 2),
    ((2, 8, 8, 6), (3, 2, 2, 3), (2, 1), ((1, 1), (0, 0)), (2, 2), 3),
    ((2, 5, 6, 4), (3, 3, 1, 4), (1, 1), ((1, 1), (1, 1)), (1, 1), 4),
    ((2, 7, 6, 3), (3, 3, 1, 6), (2, 2), ((0, 1), (1, 1)), (1, 1), 3),
    ((2, 7, 7, 3), (2, 3, 1, 6), (1, 2), ((0, 0), (2, 2)), (3, 2), 3),
    ((2, 5, 5, 3), (1, 1, 3, 2), (2, 2), ((0, 0), (0, 0)), (1, 1), 1),
    ((3, 11, 4), (3, 2, 6), (2,), ((4, 0),), (2,), 2),
    ((3, 9, 4), (4, 4, 2), (1,), ((1, 2),), (1,), 1),
]


def to_torch(x, kernel):
    return x.movedim(-1, 1), kernel.movedim((-1, -2), (0, 1))


def free_lengths(shape, kernel):
    return [
        ft.TensorType(np.float64, [None] * (len(shape) - 1) + [shape[-1]]),
        ft.TensorType(np.float64, kernel),
    ]


def convolution(strides, padding, dilation, groups):
    function = ops.conv1d if len(strides) == 1 else ops.conv2d
    return lambda x, w: function(x, w, strides, padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize(("shape", "kernel", "strides", "padding", "dilation", "groups"), CASES)
def test_convolution(shape, kernel, strides, padding, dilation, groups):
    functional = pytest.importorskip("torch").nn.functional

    def theirs(x, w):
        x, w = to_torch(x, w)
        padded = functional.pad(x, [n for pair in reversed(padding) for n in pair])
        conv = getattr(functional, f"conv{len(strides)}d")
        return conv(padded, w, None, strides, 0, dilation, groups).movedim(1, -1)

    ours = convolution(strides, padding, dilation, groups)
    assert_matches_torch(ours, theirs, normal(shape, kernel), free_lengths(shape, kernel))


@pytest.mark.parametrize(("shape", "kernel", "strides", "padding", "dilation", "groups"), CASES)
def test_kernels_agree_with_the_references(shape, kernel, strides, padding, dilation, groups):
    function = convolution(strides, padding, dilation, groups)
    gradient = ft.grad(lambda x, w: np.sum(np.square(function(x, w))), (0, 1))
    types = free_lengths(shape, kernel) if groups == 3 else map(ft.type_from_tensors, normal(shape, kernel))
    assert_backends_agree(ft.numpy_computation(lambda x, w: gradient(x, w), *types), *normal(shape, kernel))


@pytest.mark.parametrize(
    ("shape", "kernel", "strides", "padding", "extra", "dilation", "groups"),
    [
        ((2, 3, 4, 3), (2, 2, 2, 3), 2, 0, 0, 1, 1),
        ((2, 3, 4, 4), (3, 3, 3, 4), (2, 3), (1, 0), (1, 2), 1, 2),
        ((1, 4, 3, 3), (3, 2, 1, 3), 1, 1, (1, 0), (2, 3), 3),
        ((2, 5, 2), (4, 3, 2), 3, 2, 1, 1, 1),
    ],
)
def test_transposed_convolution(shape, kernel, strides, padding, extra, dilation, groups):
    rank = len(shape) - 2
    conv = getattr(pytest.importorskip("torch").nn.functional, f"conv_transpose{rank}d")
    function = getattr(ops, f"conv{rank}d_transpose")
    assert_matches_torch(
        lambda x, w: function(x, w, strides, padding, output_padding=extra, dilation=dilation, groups=groups),
        lambda x, w: conv(*to_torch(x, w), None, strides, padding, extra, groups, dilation).movedim(1, -1),
        normal(shape, kernel),
        free_lengths(shape, kernel),
    )


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_the_transpose_is_the_adjoint_of_a_named_padding(padding):
    for size, step, gap in itertools.product((1, 2, 3, 4), (1, 2, 3), (1, 2)):
        y, kernel = normal((2, 4, 3), (size, 2, 3))
        spread = ops.conv1d_transpose(y, kernel, step, padding, dilation=gap)
        extent = (size - 1) * gap + 1
        assert spread.shape[1] == 4 * step + (padding == "valid") * max(extent - step, 0)
        (x,) = normal(spread.shape)
        assert np.vdot(spread, x) == pytest.approx(
            np.vdot(y, ops.conv1d(x, kernel, step, padding, dilation=gap))
        )


def test_named_paddings_on_unknown_lengths(backend):
    kernel = np.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)

    @ft.numpy_computation("float64[1,?,1]")
    def convolve(x):
        return [ops.conv1d(x, kernel, 2, mode, dilation=2)[0, :, 0] for mode in ("causal", "same", "valid")]

    found = convolve(np.arange(1.0, 7.0).reshape(1, 6, 1))
    assert [x.tolist() for x in found] == [[100, 310, 531], [420, 642, 64], [531]]
    assert [len(x) for x in convolve(np.ones((1, 2, 1)))] == [1, 1, 0]


def test_saved_convolutions_load(tmp_path):
    function = with_derivatives(lambda x, w: ops.conv2d(x, w, 2, "same", dilation=(1, 2), groups=2), 2)
    computation = ft.numpy_computation(lambda x, w: function(x, w), "float64[?,?,?,4]", "float64[3,2,2,6]")
    ft.save(computation, tmp_path / "conv.ft")
    arrays = normal((2, 5, 6, 4), (3, 2, 2, 6))
    np.testing.assert_equal(list(ft.load(tmp_path / "conv.ft")(*arrays)), list(computation(*arrays)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.conv2d(x, w, groups=2), "channels / 2 groups"),
        (lambda x, w: ops.conv2d(x, w[:, :, :2, :3], groups=2), "multiple of the 2 groups"),
        (lambda x, w: ops.conv2d(x, w, groups=0), "groups must be a positive"),
        (lambda x, w: ops.conv2d(x, w, dilation=3), "larger than the image"),
        (lambda x, w: ops.conv2d(x, w, dilation=(1, 0)), "dilation must be"),
        (lambda x, w: ops.conv2d(x, w, 1, "causal"), "padding must be"),
        (lambda x, w: ops.conv2d(x, w, 1, -1), "padding must be"),
        (lambda x, w: ops.conv2d(x, w, 1, [(1, 1)]), "padding must be"),
        (lambda x, w: ops.conv1d(x, w[0]), "sequences must be"),
        (lambda x, w: ops.conv2d_transpose(x, w[..., :3]), "filters / groups"),
        (lambda x, w: ops.conv2d_transpose(x, w, 1, 4), "larger than the result"),
        (lambda x, w: ops.conv2d_transpose(x, w, output_padding=-1), "output_padding must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ft.FedtypesError, match=message):
        call(*normal((1, 5, 5, 4), (3, 3, 4, 4)))


@pytest.mark.parametrize(
    "change",
    [
        {"steps": (0,)},
        {"steps": (1, 1)},
        {"dilation": (-1,)},
        {"before": (-1,)},
        {"after": ()},
        {"groups": 2},
    ],
)
def test_type_rules_refuse_what_a_damaged_file_could_hold(change):
    x, kernel, g = normal((1, 5, 4), (3, 4, 2), (1, 3, 2))
    good = {"steps": (1,), "dilation": (1,), "before": (0,), "after": (0,), "groups": 1}
    calls = [
        (CONV, (x, kernel), {}),
        (CONV_INPUT_GRADIENT, (g, kernel), {"shape": x.shape}),
        (CONV_KERNEL_GRADIENT, (x, g), {"shape": kernel.shape}),
    ]
    for op, operands, own in calls:
        apply(op, *operands, **good, **own)
        with pytest.raises(ft.FedtypesError):
            apply(op, *operands, **good | change, **own)


def test_the_op_takes_any_number_of_spatial_axes():
    conv3d = pytest.importorskip("torch").nn.functional.conv3d
    params = {"steps": (1, 2, 1), "dilation": (2, 1, 1), "before": (1, 0, 1), "after": (1, 0, 1), "groups": 2}
    assert_matches_torch(
        lambda x, w: apply(CONV, x, w, **params),
        lambda x, w: conv3d(*to_torch(x, w), None, (1, 2, 1), (1, 0, 1), (2, 1, 1), 2).movedim(1, -1),
        normal((1, 4, 5, 3, 4), (2, 2, 3, 2, 2)),
    )
