"""Attention and the softmax against PyTorch's, with two orders of gradients."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.expanding import assert_matches_torch, normal, with_derivatives
from tests.runtime.comparing import assert_backends_agree

SHAPES = (2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2)
ALLOWED = np.random.default_rng(1).random((2, 1, 4, 6)) < 0.6
ALLOWED[0, 0, 1] = False  # This query may attend to nothing.


@pytest.fixture
def sdpa():
    """PyTorch's attention, by the one of its back ends that has second derivatives."""
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def call(q, k, v, mask=None, **options):
        mask = torch.tensor(mask) if isinstance(mask, np.ndarray) else mask
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)

    with sdpa_kernel(SDPBackend.MATH):
        yield call


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": True, "scale": 0.3}),
        (ALLOWED, {}),
        (ALLOWED[1, 0], {"scale": 1}),
        (np.where(ALLOWED, 0.5, -np.inf), {}),
    ],
)
def test_attention(sdpa, mask, options):
    assert_matches_torch(
        lambda *args: ops.attention(*args, mask, **options),
        lambda *args: sdpa(*args, mask, **options),
        normal(*SHAPES),
    )


@pytest.mark.parametrize("shape", [(4, 6), (3, 1, 6), (2, 3, 4, 6)])
def test_an_additive_mask_has_a_gradient(sdpa, shape):
    assert_matches_torch(ops.attention, sdpa, normal(*SHAPES, shape))


def test_heads_share_keys_and_all_sizes_may_be_unknown(sdpa):
    arrays = normal((2, 3, 4, 5), (2, 1, 6, 5), (6, 2))
    assert_matches_torch(
        ops.attention, sdpa, arrays, ["float64[?,?,?,?]", "float64[?,1,?,?]", "float64[?,?]"]
    )


def test_a_mask_and_causality_both_hold():
    arrays = normal(*SHAPES)
    expected = ops.attention(*arrays, ALLOWED & np.tri(4, 6, dtype=bool))
    np.testing.assert_array_equal(ops.attention(*arrays, ALLOWED, is_causal=True), expected)
    assert not expected[0, :, 1].any()


def test_kernels_and_saved_files_agree_with_the_references(tmp_path):
    @ft.numpy_computation("float32[?,3,?,5]", "float32[?,3,?,5]", "float32[?,3,?,2]", "bool[?,1,?,?]")
    def attend(q, k, v, mask):
        return with_derivatives(lambda *args: ops.attention(*args, mask, is_causal=True), 3)(q, k, v)[:4]

    arrays = [*normal(*SHAPES, dtype=np.float32), ALLOWED]
    assert_backends_agree(attend, *arrays)
    ft.save(attend, tmp_path / "attend.ft")
    np.testing.assert_equal(list(ft.load(tmp_path / "attend.ft")(*arrays)), list(attend(*arrays)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: ops.attention(q, v, v), "attention takes"),
        (lambda q, k, v: ops.attention(q, k, q), "attention takes"),
        (lambda q, k, v: ops.attention(q, k[:, :2], v), "do not broadcast"),
        (lambda q, k, v: ops.attention(q, k, v, ALLOWED.mT), "mask does not broadcast"),
        (lambda q, k, v: ops.attention(q, k, v, ALLOWED.astype(int)), "mask != 0"),
        (lambda q, k, v: ops.attention(q, k, v, scale="1"), "scale must be"),
        (lambda q, k, v: ops.attention(q, k, v, scale=np.nan), "scale must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ft.FedtypesError, match=message):
        call(*normal(*SHAPES))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(name, axis):
    ours = getattr(ops, name)
    assert_matches_torch(lambda x: ours(x, axis), lambda x: getattr(x, name)(axis), normal((3, 4, 5)))


def test_erf_and_rsqrt():
    assert_matches_torch(ops.erf, lambda x: x.erf(), normal((3, 4)))
    assert_matches_torch(lambda x: ops.rsqrt(x * x + 1), lambda x: (x * x + 1).rsqrt(), normal((3, 4)))
