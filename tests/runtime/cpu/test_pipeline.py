"""Each pass leaves a mark on the final IR, which is gone when the pass is taken out of the list."""

from collections.abc import Callable

import attrs
import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from fedtypes.runtime.cpu import pipeline
from tests.runtime.listing import count, inside, ir_of, kernel_sizes, updated_modes


@attrs.frozen
class Pin:
    """`holds` is true of the IR of each of the `spellings`, which take arguments of the `types`."""

    pass_name: str
    claim: str
    holds: Callable[[str], bool]
    types: tuple[str, ...]
    spellings: dict[str, Callable]
    mesh: int = 1


def scanned(step):
    return lambda state, xs: ops.scan(lambda state, x: (step(state, x), None), state, xs)[0]


def trained(update, loss):
    return scanned(lambda w, x: update(w, ft.grad(loss)(w, x)))


def descend(w, gradient):
    return w - 0.1 * gradient


def dense(w, x):
    return np.sum(np.tanh(x @ w))


def embedding(table, tokens):
    return np.sum(np.tanh(table[tokens]))


def recurrent(project):
    return lambda u, w, xs: ops.scan(lambda h, x: (np.tanh(h @ u + project(x, w)),) * 2, xs[0] @ u, xs)[1]


def two_convolutions(kernel, x):
    return np.max(np.tanh(ops.conv2d(ops.relu(ops.conv2d(x, kernel, 1, "same")), kernel, 1, "same")), (1, 2))


def add(total, x):
    return total + np.sum(x)


def with_unread_sum(change):
    """A sum of the old table follows its change, and nobody reads that sum."""
    return lambda table, xs: scanned(lambda s, i: (change(s[0], i), s[1] + np.sum(s[0])))((table, 0.0), xs)[0]


def normalization_gradient(divide):
    def loss(x, g, scale):
        return np.sum(divide(x - np.mean(x, (0, 1, 2)), (0, 1, 2)) * scale * g)

    return lambda x, g, scale: ft.grad(loss)(x, g, scale)


def two_layers(activation):
    def loss(biases, x):
        return np.sum(activation(activation(x + biases[0]) @ x[:1].T.repeat(256, 1) + biases[1]))

    def step(biases, x):
        return ft.tree_map(descend, biases, ft.grad(loss)(biases, x))

    return lambda bias, xs: scanned(step)((bias, bias + 1), xs)


def updates_before_the_last_product(ir):
    step = inside(ir)
    return count(step[: step.rindex("product(")], r"(b\d+\[256\]) = \1 -")


def deep(activation):
    """The gradient of so many layers that the first ones wait long for their backward pass."""

    def loss(w, x):
        for _ in range(10):
            x = activation(x @ w)
        return np.sum(x)

    return lambda w, x: ft.grad(loss)(w, x)


def three_weights(activation):
    def loss(weights, x):
        return np.sum(activation(activation(activation(x @ weights[0]) @ weights[1]) @ weights[2]))

    def step(weights, x):
        return ft.tree_map(descend, weights, ft.grad(loss)(weights, x))

    return lambda w, x: ops.scan(lambda ws, _: (step(ws, x), None), (w, w + 1, w + 2), length=2)[0]


def updates_before_the_last_gradient(ir):
    """Of the products of a step, how many update a weight before the last that does not."""
    lines = [line for line in inside(ir).splitlines() if "product(" in line]
    return "".join("u" if " - (0.1 * " in line else "-" for line in lines).rstrip("u").count("u")


def unless_not_finite(step):
    def apply(w, total):
        update = step(total / np.sum(total))
        return np.where(np.all(np.isfinite(update)), w - update, w)

    return apply


def clipped(loss, total):
    return lambda w, x: total(ft.vmap(ft.grad(loss), (None, 0))(w, x))


def each_by_its_norm(norm):
    return lambda stack: np.sum(ft.vmap(lambda g: g / np.maximum(1, norm(g)))(stack), 0)


SGD_STEPS = {
    "minus": trained(descend, dense),
    "plus": trained(lambda w, g: w + g * -0.1, dense),
    "with weight decay": trained(lambda w, g: w - 0.1 * (g + 0.01 * w), dense),
    "by hand": scanned(lambda w, x: w - 0.1 * (x.T @ np.tanh(x @ w))),
    "einsum": trained(descend, lambda w, x: np.sum(np.tanh(np.einsum("bi,io->bo", x, w)))),
    "in PyTorch's order": lambda w, xs: trained(descend, lambda w, x: dense(w.T, x))(w.reshape(128, 256), xs),
}
DENSE, TABLE = ("float32[256,128]", "float32[?,8,256]"), ("float32[5000,16]", "int32[?,8]")

PINS = [
    Pin(
        "expansion",
        "composite ops run in kernels",
        lambda ir: not count(ir, r"python (?!arguments|return|raise)"),
        ("float32[4,4,4,4]",),
        {
            "softmax": lambda x: ops.softmax(x),
            "convolution": lambda x: ops.conv2d(x, x),
            "its gradient": lambda x: ft.grad(lambda x: np.sum(ops.conv2d(x, x)))(x),
            "in a loop": lambda x: scanned(lambda s, row: ops.log_softmax(s + row))(x[0], x),
        },
    ),
    Pin(
        "map_fusion",
        "a dataset's map runs in the loop that reads it",
        lambda ir: count(inside(ir), r"tanh\(") == 1,
        ("float32[4]*",),
        {
            "one map": lambda data: data.map(np.tanh).reduce(0.0, add),
            "two maps": lambda data: data.map(np.tanh).map(lambda x: x + 1).reduce(0.0, add),
            "past a shuffle": lambda data: data.map(np.tanh).shuffle(0).reduce(0.0, add),
            "to a struct": lambda data: data.map(lambda x: (x, np.tanh(x))).reduce(
                0.0, lambda s, x: add(s, x[1])
            ),
        },
    ),
    Pin(
        "expansion",
        "a large 3x3 convolution takes Winograd's way",
        lambda ir: count(ir, r"transform\(") >= 3,
        ("float32[3,3,32,32]", "float32[?,16,16,32]"),
        {
            "forward": lambda k, x: ops.conv2d(x, k, 1, "same"),
            "the kernel's gradient": lambda k, x: ft.grad(lambda k: np.sum(ops.conv2d(x, k, 1, "same") * x))(
                k
            ),
            "transposed": lambda k, x: ops.conv2d_transpose(x, k, 1, "same"),
        },
    ),
    Pin(
        "sum_factoring",
        "the backward pass of a batch norm stores nothing but its result",
        lambda ir: not count(ir, r"sum\(negative"),
        ("float32[?,32,32,16]", "float32[?,32,32,16]", "float32[16]"),
        {
            "rsqrt": normalization_gradient(lambda c, axes: c * ops.rsqrt(np.mean(c * c, axes) + 1e-5)),
            "a root": normalization_gradient(lambda c, axes: c / np.sqrt(np.mean(c * c, axes) + 1e-5)),
            "a power": normalization_gradient(lambda c, axes: c * (np.mean(c**2, axes) + 1e-5) ** -0.5),
        },
    ),
    Pin(
        "cse",
        "a repeated product is computed once",
        lambda ir: count(ir, r"product\(") == 1,
        ("float32[8,32]", "float32[32,32]"),
        {
            "alike": lambda x, w: np.tanh(x @ w) + x @ w,
            "by other names": lambda x, w: (np.dot(x, w), np.tanh(np.matmul(x, w))),
            "of equal constants": lambda x, w: ((2 * x) @ w.T) * np.tanh((2 * x) @ w.T),
            "in a loop": lambda x, w: ops.scan(lambda x, _: (np.tanh(x @ w) + x @ w, None), x, length=3)[0],
        },
    ),
    Pin(
        "scan_hoisting",
        "the inputs of all steps are projected at once",
        lambda ir: count(inside(ir), r"product\(") == 1,
        ("float32[32,32]", "float32[32,32]", "float32[?,8,32]"),
        {
            "operator": recurrent(lambda x, w: x @ w),
            "dot": recurrent(np.dot),
            "transposed": recurrent(lambda x, w: x @ w.T),
            "with a bias": recurrent(lambda x, w: x @ w + w[0]),
        },
    ),
    Pin(
        "scan_hoisting",
        "a sum of products is one product",
        lambda ir: not count(inside(ir), r"product\("),
        ("float32[32,32]", "float32[?,8,32]"),
        {
            "left": scanned(lambda s, x: s + x.T @ x),
            "transposed": scanned(lambda s, x: s + (np.tanh(x).T @ x).T),
            "right": scanned(lambda s, x: np.tanh(x).T @ x + s),
        },
    ),
    Pin(
        "scan_hoisting",
        "so is each example's sum of products",
        lambda ir: not count(inside(ir), r"loop 1024\*"),
        ("float32[32,32]", "float32[?,9,32]"),
        {
            "a recurrent weight": ft.vmap(
                ft.grad(lambda w, xs: np.sum(scanned(lambda h, x: np.tanh(h @ w + x))(xs[0], xs))), (None, 0)
            )
        },
    ),
    Pin(
        "low_rank",
        "a dense layer's per-example gradients are clipped and summed without being made",
        lambda ir: not count(ir, rf"loop {256 * 128}\*"),
        ("float32[256,128]", "float32[?,256]"),
        {
            "norm": clipped(dense, each_by_its_norm(np.linalg.norm)),
            "by the global norm": clipped(
                dense, lambda g: np.sum(ft.vmap(ops.clip_by_global_norm, (0, None))(g, 1.0)[0], 0)
            ),
            "a power": clipped(dense, each_by_its_norm(lambda g: np.sum(g**2) ** 0.5)),
            "in float64": clipped(dense, each_by_its_norm(lambda g: np.sqrt(np.sum(g * g, dtype=float)))),
            "products": clipped(
                dense, lambda g: np.einsum("n,nio", np.einsum("nio,nio->n", g, g) ** -0.5, g)
            ),
            "flattened": clipped(
                dense, lambda g: np.linalg.norm(g.reshape(g.shape[0], -1), axis=1) @ g.reshape(g.shape[0], -1)
            ),
            "in PyTorch's order": lambda w, x: clipped(
                lambda w, x: dense(w.T, x), each_by_its_norm(np.linalg.norm)
            )(w.T, x),
        },
    ),
    Pin(
        "low_rank",
        "so are an embedding's",
        lambda ir: not count(ir, rf"loop {5000 * 16}\*"),
        TABLE,
        {"norm": clipped(embedding, each_by_its_norm(np.linalg.norm))},
    ),
    Pin(
        "sparse_update",
        "no step goes over the whole table",
        lambda ir: max(kernel_sizes(inside(ir))) < 5000 * 16,
        TABLE,
        {
            "minus": trained(descend, embedding),
            "the rate last": trained(lambda w, g: w - g * 0.1, embedding),
            "plus": trained(lambda w, g: -0.1 * g + w, embedding),
            "divided": trained(lambda w, g: w + -g / 10, embedding),
            "without a rate": trained(lambda w, g: w - g, embedding),
            "gather": trained(descend, lambda w, i: np.sum(np.tanh(ops.gather(w, i)))),
        },
    ),
    Pin(
        "dce",
        "an unread value does not keep a table from changing in place",
        lambda ir: max(kernel_sizes(inside(ir)), default=0) < 5000 * 16,
        TABLE,
        {
            "scatter_add": with_unread_sum(lambda table, i: ops.scatter_add(table, i, 1.0)),
            "index_update": with_unread_sum(lambda table, i: ops.index_update(table, i[0], 1.0)),
        },
    ),
    Pin(
        "scatter_in_place",
        "no step copies the table",
        lambda ir: max(kernel_sizes(inside(ir)), default=0) < 5000 * 16,
        TABLE,
        {
            "scatter_add": scanned(lambda table, i: ops.scatter_add(table, i, 1.0)),
            "index_update": scanned(lambda table, i: ops.index_update(table, i[0], table[i[1]] + 1)),
            "SGD": trained(descend, embedding),
        },
    ),
    Pin(
        "licm",
        "what all steps share is computed before them",
        lambda ir: count(ir, r"product\(") == 1 and not count(inside(ir), r"product\("),
        ("float32[32,32]", "float32[?,32,32]"),
        {
            "scan": lambda w, xs: scanned(lambda s, x: s * x + w @ w)(w, xs),
            "while_loop": lambda w, xs: ops.while_loop(lambda s: s[0, 0] < 9, lambda s: s + w @ w, w),
            "nested": lambda w, xs: scanned(scanned(lambda s, row: s * row + w @ w))(w, xs),
        },
    ),
    Pin(
        "fusion",
        "a step goes over the weight once, and stores no gradient",
        lambda ir: kernel_sizes(inside(ir)).count(256 * 128) == 1,
        DENSE,
        SGD_STEPS,
    ),
    Pin("update_in_place", "no step copies the weight", lambda ir: not count(ir, "commit"), DENSE, SGD_STEPS),
    Pin(
        "scheduling",
        "the last layer is updated before the backward pass goes on",
        lambda ir: updates_before_the_last_product(ir) == 1,
        ("float32[256]", "float32[?,8,256]"),
        {"tanh": two_layers(np.tanh), "relu": two_layers(ops.relu)},
    ),
    Pin(
        "scheduling",
        "so is a weight whose gradient sums over a batch of unknown size",
        lambda ir: updates_before_the_last_gradient(ir) == 1,
        ("float32[64,64]", "float32[?,64]"),
        {"tanh": three_weights(np.tanh), "relu": three_weights(ops.relu)},
    ),
    Pin(
        "rematerialization",
        "the backward pass computes an activation again from its input",
        lambda ir: count(ir, r"erf\(|sigmoid\(") > 10,
        ("float32[256,256]", "float32[1024,256]"),
        {
            "gelu": deep(lambda x: 0.5 * x * (1 + ops.erf(x * 0.5**0.5))),
            "silu": deep(lambda x: x * ops.sigmoid(x)),
        },
    ),
    Pin(
        "result_reuse",
        "an update waits where the new weights will be",
        lambda ir: count(ir, "= alias") == 1,
        ("float32[256,256]", "float32[256,256]"),
        {"tanh": unless_not_finite(np.tanh), "a root": unless_not_finite(np.sqrt)},
    ),
    Pin(
        "packing",
        "a large batch meets a large weight in panels",
        lambda ir: count(ir, "in_blocks=") == 1,
        ("float32[?,512]", "float32[512,512]"),
        {
            "operator": lambda x, w: x @ w,
            "transposed": lambda x, w: x @ w.T,
            "einsum": lambda x, w: np.einsum("oi,bi->bo", w, x),
            "a weight's gradient": lambda x, w: w - x.T @ np.tanh(x),
        },
    ),
    Pin(
        "packing",
        "a small batch streams through a large weight",
        lambda ir: count(ir, "streamed=") == 1,
        ("float32[?,512]", "float32[512,512]"),
        {"operator": lambda x, w: x @ w, "with a bias": lambda x, w: ops.relu(np.dot(x, w) + w[0])},
    ),
    Pin(
        "packing",
        "a recurrent weight is packed once, before the scan",
        lambda ir: count(ir, r"call pack\(") == 1 and count(inside(ir), "ahead=") == 1,
        ("float32[512,512]", "float32[?,4,512]"),
        {
            "as it is": lambda w, xs: scanned(lambda h, x: np.tanh(h @ w + x))(xs[0], xs),
            "transposed": lambda w, xs: scanned(lambda h, x: np.tanh(h @ w.T + x))(xs[0], xs),
        },
    ),
    Pin(
        "microbatching",
        "both convolutions run on a few rows at a time",
        lambda ir: count(inside(ir, "for microbatch"), r"product\(") >= 2,
        ("float32[3,3,32,32]", "float32[?,28,28,32]"),
        {
            "forward": two_convolutions,
            "backward": lambda kernel, x: ft.grad(lambda k: np.sum(two_convolutions(k, x)))(kernel),
            "in a loop": lambda kernel, x: ops.scan(
                lambda k, _: (k * np.mean(two_convolutions(k, x)), None), kernel, length=2
            )[0],
        },
    ),
    Pin(
        "weight_sharding",
        "each device's half of the columns lies apart",
        lambda ir: any(size == 2 and stride >= 256 * 64 for size, stride in updated_modes(ir)),
        DENSE,
        SGD_STEPS,
        mesh=2,
    ),
]

each_spelling = pytest.mark.parametrize(
    ("pin", "function"),
    [
        pytest.param(pin, function, id=f"{pin.pass_name}: {pin.claim}: {name}")
        for pin in PINS
        for name, function in pin.spellings.items()
    ],
)


@each_spelling
def test_a_pass_leaves_its_mark(pin, function):
    ir = ir_of(function, *pin.types, mesh=pin.mesh)
    assert pin.holds(ir), ir


@each_spelling
def test_the_mark_is_gone_without_the_pass(pin, function, monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [each for each in pipeline.PASSES if each.name != pin.pass_name])
    ir = ir_of(function, *pin.types, mesh=pin.mesh)
    assert not pin.holds(ir), ir


def test_every_pass_has_a_pin():
    """Nothing runs without the lowering."""
    assert {pin.pass_name for pin in PINS} | {"lowering"} == {each.name for each in pipeline.PASSES}
