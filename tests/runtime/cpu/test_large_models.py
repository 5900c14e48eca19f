"""Programs that are large enough for packing, layouts, Winograd's way and idle devices, at odd sizes."""

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same, examples
from tests.runtime.comparing import (
    COMPILED,
    EVALUATOR,
    WIDTHS,
    assert_backends_agree,
    check,
    guarded,
    integers,
)
from tests.runtime.rounds import bits

CHOICES = st.randoms(use_true_random=True)


def mesh_agrees(computation, arrays, width):
    with guarded(width):
        with COMPILED:
            alone = computation(*arrays)
        with ft.LocalExecutor(3, server_mesh=ft.Mesh(3)):
            assert bits(computation(*arrays)) == bits(alone)
    return alone


@pytest.mark.parametrize("width", WIDTHS)
@examples(3)
@given(CHOICES)
def test_training_a_large_weight_in_any_order(width, choose):
    inputs, outputs = choose.choice([397, 512, 1030]), choose.choice([349, 384, 515])
    order, dtype = choose.choice(["io", "oi"]), choose.choice(["f4", "f4", "f8"])
    note(f"{inputs} {outputs} {order} {dtype}")

    def step(state, x):
        w, velocity = state
        gradients = ft.grad(lambda w, x: np.sum(np.abs(np.einsum(f"bi,{order}->bo", x, w))), (0, 1))(w, x)
        velocity = np.sign(velocity + gradients[0])
        return (w - velocity, velocity), gradients[1]

    shape = (inputs, outputs) if order == "io" else (outputs, inputs)
    types = ft.TensorType(dtype, shape), ft.TensorType(dtype, (2, None, inputs))
    computation = ft.numpy_computation(lambda w, xs: ops.scan(step, (w, 0 * w), xs), *types)
    for rows in (0, 1, 31, 67):
        arrays = integers(*shape, dtype=dtype), integers(2, rows, inputs, dtype=dtype)
        assert_backends_agree(computation, *arrays, width=width, slack=0)
    mesh_agrees(computation, [arrays[0] / 7, arrays[1] / 3], width)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_recurrent_weight(width, transposed):
    def loss(w, xs):
        return np.sum(ops.scan(lambda h, x: (np.tanh(h @ (w.T if transposed else w) + x),) * 2, xs[0], xs)[1])

    computation = ft.numpy_computation(
        ft.value_and_grad(loss, (0, 1)), "float32[301,301]", "float32[3,?,301]"
    )
    for rows in (0, 5, 34):
        arrays = integers(301, 301) / 64, integers(3, rows, 301) / 4
        assert_backends_agree(computation, *arrays, width=width, slack=30)
    mesh_agrees(computation, arrays, width)


@pytest.mark.parametrize("width", WIDTHS)
@examples(4)
@given(CHOICES)
def test_arithmetic_on_arrays_in_unlike_orders(width, choose):
    shape = tuple(choose.choices([3, 9, 17, 32, 40], k=4))
    first, second = (tuple(choose.sample(range(4), 4)) for _ in range(2))
    axes = tuple(choose.sample(range(4), choose.choice([1, 2, 3])))
    note(f"{shape} {first} {second} {axes}")

    def function(a, b):
        a, b = a.transpose(np.argsort(first)), b.transpose(np.argsort(second))
        centred = a - np.max(a, axes, keepdims=True)
        return np.sum(centred * b, axes), (centred + b).reshape(shape[0], -1), centred.transpose(second)

    arrays = [integers(*(shape[axis] for axis in order)) for order in (first, second)]
    computation = ft.numpy_computation(function, *map(ft.type_from_tensors, arrays))
    assert_backends_agree(computation, *arrays, width=width, slack=0)


def laid_out(choose, shape):
    """The shape of an array, and a function that views it as `shape` with strides of some other kind."""
    axis, order = choose.randrange(len(shape)), choose.sample(range(len(shape)), len(shape))

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    def sliced(*bounds):
        return lambda x: x[(*[slice(None)] * axis, slice(*bounds))]

    return choose.choice(
        [
            (tuple(shape[i] for i in order), lambda x: x.transpose(np.argsort(order))),
            (shape, lambda x: x.transpose(order).reshape(shape)),
            (shape, sliced(None, None, -1)),
            (resized(shape[axis] + 3), sliced(1, -2)),
            (resized(shape[axis] * 2), sliced(None, None, 2)),
            (resized(1), lambda x: np.broadcast_to(x, shape)),
        ]
    )


@pytest.mark.parametrize("width", WIDTHS)
@examples(8)
@given(CHOICES)
def test_large_products_of_factors_with_any_strides(width, choose):
    options = {"b": [1, 3], "m": [1, 5, 33, 130], "d": [67, 521], "e": [1, 3], "p": [17, 70], "q": [1, 9]}
    sizes, dtype = {x: choose.choice(own) for x, own in options.items()}, choose.choice(["f4", "f8", "i4"])
    left = choose.choice(["md", "dm", "bmd", "mde"])
    right = "".join(choose.sample(axes := left.replace("m", "pq"), len(axes)))
    subscripts = f"{left},{right}->{'b' * ('b' in left)}m{choose.choice(['pq', 'qp'])}"
    (a, view_a), (b, view_b) = (laid_out(choose, tuple(map(sizes.get, axes))) for axes in (left, right))
    note(f"{subscripts} {sizes} {dtype} {a} {b}")

    def function(xs, w):
        def product(x):
            return np.einsum(subscripts, view_a(x), view_b(w))

        return product(xs[0]).max(-1), ops.scan(lambda n, x: (n + 1, product(x)), np.int32(0), xs)

    check(function, integers(2, *a, dtype=dtype), integers(*b, dtype=dtype), width=width)


def test_a_reduction_of_a_transpose_that_was_reshaped_across_its_axes():
    check(lambda x: x.transpose(1, 0, 2).reshape(6, 4, 5).sum(2), integers(6, 4, 5))


@pytest.mark.parametrize("width", WIDTHS)
def test_few_rows_meet_a_large_factor_whose_columns_come_in_short_runs(width):
    arrays = integers(5, 512), integers(32, 512, 17)
    computation = check(lambda x, w: np.einsum("bd,hdk->bhk", x, w), *arrays, width=width)
    assert "streamed" in ft.explain(computation).ir().lower()


def test_a_factor_that_is_broadcast_along_the_microbatches():
    def function(x, kernel, row):
        features = np.maximum(ops.conv2d(x, kernel, 1, 1), 0).reshape(-1, 8)
        return features.T @ np.broadcast_to(row, (features.shape[0], 40))

    check(function, integers(40, 32, 32, 8), integers(3, 3, 8, 8), integers(40), unknown=[0])


@pytest.mark.parametrize("batch", [1, 3])
def test_winograd_on_a_batch_of_known_size(batch):
    def function(x, kernel):
        kernel = kernel.transpose(1, 0, 2).reshape(3, 3, 128, 128)
        return with_gradients(lambda x, k: ops.conv2d(x, k, 1, 1))(x, kernel, x[::-1])

    arrays = integers(batch, 16, 16, 128), integers(9, 128, 128)
    computation = ft.numpy_computation(function, *map(ft.type_from_tensors, arrays))
    assert "transform(" in ft.explain(computation).ir()
    with EVALUATOR:
        expected = computation(*arrays)
    assert_within(1e-5, mesh_agrees(computation, arrays, 8), expected)


def assert_within(share, results, expected):
    """No error is more than this share of the largest expected value."""
    for found, wanted in zip(results, expected, strict=True):
        assert np.abs(found - wanted).max(initial=0) <= share * np.abs(wanted).max(initial=0)


def with_gradients(convolve):
    def results(x, kernel, g):
        y = convolve(x, kernel)
        return y, *ft.grad(lambda x, k: np.sum(convolve(x, k) * g), (0, 1))(x, kernel)

    return results


@pytest.mark.parametrize(
    ("image", "window", "filters", "padding", "width"),
    [
        ((15, 19, 32), 3, 48, 1, 4),
        ((18, 13, 48), 3, 32, 0, 16),
        ((9, 12, 32), 5, 32, ((4, 1), (0, 3)), 8),
        ((4, 4, 272), 3, 336, 1, 8),  # Its kernel is transformed in blocks.
    ],
)
def test_winograds_error_stays_within_its_bound(image, window, filters, padding, width):
    random, function = np.random.default_rng(0), with_gradients(lambda x, k: ops.conv2d(x, k, 1, padding))
    kernel = random.standard_normal((window, window, image[2], filters), np.float32)
    result = ops.conv2d(np.zeros((0, *image), np.float32), kernel, 1, padding).shape[1:]
    types = [ft.TensorType(np.float32, shape) for shape in ((None, *image), kernel.shape, (None, *result))]
    computation = ft.numpy_computation(function, *types)
    exact = ft.numpy_computation(function, *(ft.TensorType(np.float64, type_.shape) for type_ in types))
    assert "transform(" in ft.explain(computation).ir()
    for rows in (0, 1, 7):
        x, g = random.random((rows, *image), np.float32), random.standard_normal((rows, *result), np.float32)
        with EVALUATOR:
            expected = exact(x, kernel, g)
        assert_within(1e-5, mesh_agrees(computation, (x, kernel, g), width), expected)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), (0, 3)])
def test_the_gradients_of_a_normalization(axes):
    def loss(x, scale, g):
        centred = x - np.mean(x, axes, keepdims=True)
        return np.sum(centred / np.sqrt(np.mean(centred**2, axes, keepdims=True) + 1e-5) * scale * g)

    def gradients(dtype):
        return ft.numpy_computation(ft.grad(loss, (0, 1)), *(f"{dtype}[{s}]" for s in (image, 19, image)))

    random, image = np.random.default_rng(0), "?,17,15,19"
    for rows in (0, 9):
        x, g = random.standard_normal((2, rows, 17, 15, 19), np.float32)
        arrays = x + 10, random.random(19, np.float32), g
        with EVALUATOR:
            expected = gradients("float64")(*arrays)
        assert_within(1e-4, mesh_agrees(gradients("float32"), arrays, 8), expected)


def test_a_sum_of_quotients_whose_divisor_has_no_finite_reciprocal():
    tiny = np.float32(2.0**-130)
    check(lambda x, total: np.sum(x / total, 0), integers(1024, 64) * tiny, np.full(64, tiny))


@pytest.mark.parametrize("clients", [1, 3])
def test_idle_devices_help_and_change_no_bit(clients):
    def loss(weights, x):
        features = np.tanh(ops.conv2d(x, weights[0], 1, "same")).reshape(-1, 16 * 16 * 32)
        return np.mean(np.tanh(features @ weights[1]))

    def train(weights, dataset):
        return dataset.reduce(weights, lambda w, x: ft.tree_map(np.subtract, w, ft.grad(loss)(w, x)))

    @ft.federated_computation(
        "<float32[3,3,32,32],float32[8192,131]>@SERVER", "{float32[?,16,16,32]*}@CLIENTS"
    )
    def round_(weights, datasets):
        return ft.federated_sum(ft.federated_map(train, (ft.federated_broadcast(weights), datasets)))

    weights, x = (integers(3, 3, 32, 32) / 50, integers(8192, 131) / 200), integers(90, 16, 16, 32)
    cohort = [ft.Dataset.from_tensor_slices(x[: 90 - 40 * i]).batch(37) for i in range(clients)]
    with guarded(8), COMPILED:
        alone = round_(weights, cohort)
    with guarded(8), ft.LocalExecutor(devices=3):
        for _ in range(3):
            assert bits(round_(weights, cohort)) == bits(alone)
    with EVALUATOR:
        assert_same(alone, round_(weights, cohort), slack=100)


def test_a_mesh_changes_no_bit_of_a_tall_weight_that_it_shards():
    def step(w, x):
        return w - x.T @ np.tanh(x @ w), None

    computation = ft.numpy_computation(
        lambda w, xs: ops.scan(step, w, xs)[0], "float32[4099,96]", "float32[2,?,4099]"
    )
    for rows in (5, 40):
        mesh_agrees(computation, [integers(4099, 96) / 700, integers(2, rows, 4099) / 30], 8)


@pytest.mark.parametrize("scale", [lambda x: np.max(x, 0), lambda x: x[0]], ids=["largest", "first"])
def test_a_scaling_that_keeps_a_sum_finite_stays_inside_it(scale):
    def squares(x):
        return np.sum((y := x / scale(x)) * y, 0)

    x = np.full((1024, 67), 1e30, np.float32)
    assert_backends_agree(ft.numpy_computation(squares, "float32[1024,67]"), x, slack=0)
