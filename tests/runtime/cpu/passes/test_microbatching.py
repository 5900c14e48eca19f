"""Batches whose rows are so large that they run in microbatches."""

import re

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same
from tests.runtime.comparing import COMPILED, EVALUATOR, assert_backends_agree, guarded
from tests.runtime.rounds import bits, peak_bytes

STEPS, WIDE = 256, 32  # A row has 32 KB, so a microbatch has 16 rows at most.
SIZES = (0, 1, 17, 131)
ROW, WEIGHT = f"float32[?,{STEPS},{WIDE}]", f"float32[{WIDE},{WIDE}]"


def signs(*shape, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-1, 2, shape).astype(dtype)


def arguments(rows, dtype=np.float32):
    return signs(rows, STEPS, WIDE, dtype=dtype), signs(WIDE, WIDE, dtype=dtype)


def mesh(size):
    return ft.LocalExecutor(size, server_mesh=ft.Mesh(size))


def is_microbatched(program, *arrays):
    """Where all sizes are known, a product's can be unknown only in a microbatch."""
    computation = ft.numpy_computation(program, *map(ft.type_from_tensors, arrays))
    return re.search(r"product.* \[\?\]", ft.explain(computation)) is not None


def times(x, w):
    """The reversal keeps the first two axes apart. Merged, they would be many small rows."""
    return x[:, ::-1] @ w


def layer(x, w):
    return np.sign(times(x, w))


@ft.python_computation("float32[?]", returns="float32[?]")
def positives(values):
    return values[values > 0]


def sized_by_the_data(x, w):
    kept = positives(layer(x, w)[:, 0, 0])
    return ops.ones((kept.shape[0], WIDE), w.dtype) @ w


def column(values):
    return values.astype(np.float32)[:, None, None]


def recurrent(x, w, reverse=False):
    """Two steps along each row."""
    steps = np.swapaxes(x.reshape(x.shape[0], 2, STEPS // 2, WIDE), 0, 1)
    return ops.scan(lambda h, step: (layer(h + step, w), h), steps[0], steps, reverse=reverse)


def nested(x, w):
    def outer(h, _):
        return ops.scan(lambda h, _: (layer(h, w) + x, None), h, length=2)[0], h[:, 0]

    return ops.scan(outer, x, length=2)


def loss(w, x):
    return np.sum(np.abs(times(ops.relu(times(x, w)), w)))


def totals(x, w):
    y = times(x, w)
    return y.sum(), y.max(0), y.min((0, 1)), np.prod(np.sign(y) * 2 // 3 * 2 + 1, 0), np.any(y > 14, 0)


def descend(x, w):
    return ops.scan(lambda w, _: (np.sign(w - ft.grad(loss)(w, x)), None), w, length=2)[0]


def until_flat(x, w):
    return ops.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(layer(s[1], w), w)), (0, x))


# In each, some loops treat the rows apart, and most have others that must not be taken for such.
PROGRAMS = {
    "totals": totals,
    "centred": lambda x, w: layer((y := layer(x, w)) - y.sum(0), w),
    "reversed": lambda x, w: layer((y := layer(x, w)) + y[::-1], w),
    "differences": lambda x, w: layer((y := layer(x, w))[1:] - y[:-1], w),
    "shifted": lambda x, w: layer(np.pad(layer(x, w), [(0, 1), (0, 0), (0, 0)])[1:], w),
    "a size from the data": sized_by_the_data,
    "across a row's end": lambda x, w: layer(np.roll(layer(x, w).ravel(), 5).reshape(x.shape), w),
    "pairs of rows": lambda x, w: (y := layer(x, w).reshape(x.shape[0], STEPS * WIDE)) @ y.T,
    "concatenated": lambda x, w: layer(np.concatenate([layer(x, w), x]), w),
    "cumulated": lambda x, w: layer(np.cumsum(layer(x, w), 0), w),
    "gathered": lambda x, w: layer((y := layer(x, w))[np.argsort(y.sum((1, 2)))], w),
    "numbered": lambda x, w: (times(x, w) + column(ops.arange(x.shape[0]))) @ w,
    "dropout": lambda x, w: (ops.random.bernoulli(ops.random.key(1), 0.5, x.shape) * times(x, w)) @ w,
    "a scan along each row": lambda x, w: recurrent(layer(x, w), w, reverse=True),
    "a scan over the rows": lambda x, w: ops.scan(lambda h, y: (np.sign(h + y), h), x.sum(0), layer(x, w)),
    "nested scans": nested,
    "a branch": lambda x, w: ops.cond(
        np.sum(y := times(x, w)) > 0, lambda: layer(y, w), lambda: layer(y, w.T)
    ),
    "a while loop": until_flat,
    "gradients for each row": lambda x, w: (x.mT @ layer(x, w), np.tensordot(x, layer(x, w), ([0, 1],) * 2)),
    "a second derivative": lambda x, w: ft.grad(lambda w: np.sum(ft.grad(loss)(w, x)[0]))(w),
    "a weight updated in place": descend,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_any_number_of_rows(program):
    computation = ft.numpy_computation(program, ROW, WEIGHT)
    assert is_microbatched(program, *arguments(SIZES[-1]))
    for rows in SIZES:
        assert_backends_agree(computation, *arguments(rows), slack=0)


@pytest.mark.parametrize("name", ["totals", "reversed", "pairs of rows", "a scan along each row"])
def test_a_known_number_of_rows_that_equals_another_size(name):
    computation = ft.numpy_computation(PROGRAMS[name], f"float32[{WIDE},{STEPS},{WIDE}]", WEIGHT)
    assert is_microbatched(PROGRAMS[name], *arguments(WIDE))
    assert_backends_agree(computation, *arguments(WIDE), slack=0)


@pytest.mark.parametrize(("dtype", "width"), [(np.float64, 4), (np.int32, 16), (np.int64, 8)])
def test_other_dtypes_and_widths(dtype, width):
    x, w = arguments(50, dtype)
    computation = ft.numpy_computation(
        totals, ft.TensorType(dtype, (None, STEPS, WIDE)), ft.type_from_tensors(w)
    )
    assert_backends_agree(computation, x, w, width=width, slack=0)


def test_rows_of_unknown_size():
    computation = ft.numpy_computation(
        lambda x, w: ft.value_and_grad(loss)(w, x), "float32[?,?,128]", "float32[128,128]"
    )
    w = signs(128, 128) * signs(128, 1) * signs(128)
    for rows, steps in [(40, 3), (150, 5), (150, 0), (0, 4), (1, 90), (150, 1)]:
        x = signs(rows, steps, 128)
        assert_backends_agree(computation, x, w, slack=0)
        with mesh(3):
            found = computation(x, w)
        with EVALUATOR:
            assert_same(found, computation(x, w), slack=0)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_mesh_does_not_change_the_bits(size):
    def gradient(x, w):
        return ft.value_and_grad(lambda w: np.sum(np.square(times(ops.relu(times(x, w)), w))))(w), recurrent(
            x, w
        )[0]

    computation, random = ft.numpy_computation(gradient, ROW, WEIGHT), np.random.default_rng(0)
    for rows in (0, 1, 5, 70):  # There are fewer microbatches than devices, and then more.
        x, w = (random.standard_normal(each.shape, np.float32) for each in arguments(rows))
        with guarded(8), COMPILED:
            alone = computation(x, w)
        with guarded(8), mesh(size):
            assert bits(computation(x, w)) == bits(alone)


def test_devices_that_reuse_scratch_keep_apart():
    """Guard bytes would give each buffer memory of its own, so this goes without."""

    def deep(x, w):
        for steps in range(STEPS, STEPS - 60, -10):
            x = layer(x[:, :steps], w)
        return x

    computation, (x, w) = ft.numpy_computation(deep, ROW, WEIGHT), arguments(200)
    with mesh(2):
        for _ in range(3):
            assert_same(computation(x, w), deep(x, w), slack=0)


def test_clients_train_on_meshes():
    @ft.numpy_computation
    def train(w, dataset):
        return dataset.reduce(w, lambda w, x: np.sign(w - ft.grad(loss)(w, x)))

    @ft.federated_computation(f"{WEIGHT}@SERVER", f"{{{ROW}*}}@CLIENTS")
    def round_(w, datasets):
        return ft.federated_sum(ft.federated_map(train, (ft.federated_broadcast(w), datasets)))

    x, w = arguments(61)
    cohort = [ft.Dataset.from_tensor_slices(x[:rows]).batch(30) for rows in (61, 0, 40)]
    with EVALUATOR:
        expected = round_(w, cohort)
    with guarded(8), ft.LocalExecutor(4, client_mesh=ft.Mesh(2)):
        assert_same(round_(w, cohort), expected, slack=0)


CHECKED = {
    "an index": lambda x, w, k: layer(layer(x, w)[:, k], w),
    "a condition": lambda x, w, k: (
        ops.check(np.sum(layer(x, w)) * 0 + k.sum() < STEPS, "far"),
        times(x, w.T),
    )[1],
    "a number of rows": lambda x, w, k: layer(x, w) + column(k),
    "a reshape": lambda x, w, k: (layer(x, w), layer(x.reshape(k.shape[0], STEPS, WIDE), w.T)),
}


@pytest.mark.parametrize("program", CHECKED.values(), ids=CHECKED)
def test_errors_are_still_raised(program):
    computation, (x, w) = ft.numpy_computation(program, ROW, WEIGHT, "int32[?]"), arguments(40)
    with guarded(8), COMPILED, pytest.raises(ft.FedtypesError):
        computation(x, w, np.full(4000, STEPS, np.int32))
    assert_backends_agree(computation, x, w, np.ones(40, np.int32), slack=0)


def deep_sum(x, w):
    for _ in range(12):
        x = ops.relu(times(x, w))
    return np.sum(x)


@pytest.mark.parametrize("type_", ["float32[?,16,64]", "float32[?,?,64]"])
def test_activations_need_memory_for_one_microbatch(type_):
    x, w = signs(2000, 16, 64), np.eye(64, dtype=np.float32)
    computation = ft.numpy_computation(deep_sum, type_, "float32[64,64]")
    ft.explain(computation)  # Compiling takes memory too.
    assert peak_bytes(computation, x, w) < x.nbytes


def test_layers_that_mix_rows_do_not_hold_their_memory_together():
    def normalized(x, w):
        for _ in range(8):
            x = ops.conv2d(x, w, 1, "same")
            x = np.sign(x - np.max(x, 0))
        return np.sum(x)

    x, w = signs(200, 32, 32, 8), signs(3, 3, 8, 8)
    computation = ft.numpy_computation(normalized, "float32[?,32,32,8]", "float32[3,3,8,8]")
    ft.explain(computation)
    assert peak_bytes(computation, x, w) < 5 * x.nbytes


def test_the_microbatches_sums_do_not_outgrow_the_batch():
    def spread(x, w):
        y = x @ w
        return np.max(y[:, :1024, None] - y[:, None, :1024], 0)

    x, w = signs(200, 8), signs(8, 1 << 14)
    computation = ft.numpy_computation(spread, "float32[?,8]", ft.type_from_tensors(w))
    ft.explain(computation)
    assert peak_bytes(computation, x, w) < 3 * 4 * len(x) * w.shape[1]
