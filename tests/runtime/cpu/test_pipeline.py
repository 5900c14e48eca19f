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


def counted_down(step):
    """The state is a counter, a sum, and a value that stays."""
    return lambda x: ops.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, *step(*s[1:])), (5, x, x))[1]


SGD_STEPS = {
    "minus": trained(descend, dense),
    "plus": trained(lambda w, g: w + g * -0.1, dense),
    "with weight decay": trained(lambda w, g: w - 0.1 * (g + 0.01 * w), dense),
    "by hand": scanned(lambda w, x: w - 0.1 * (x.T @ np.tanh(x @ w))),
    "einsum": trained(descend, lambda w, x: np.sum(np.tanh(np.einsum("bi,io->bo", x, w)))),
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
            "to a struct": lambda data: data.map(lambda x: (x, np.tanh(x))).reduce(
                0.0, lambda s, x: add(s, x[1])
            ),
        },
    ),
    Pin(
        "invariant_state",
        "the argument is copied for the state that changes, and not for the one that stays",
        lambda ir: count(ir, r"= b0\[1024\]\n") == 1,
        ("float32[32,32]",),
        {
            "added": counted_down(lambda total, fixed: (total + fixed @ fixed, fixed)),
            "reversed": counted_down(lambda total, fixed: (total[::-1] * (fixed.T @ fixed), fixed)),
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
            "with a bias": recurrent(lambda x, w: x @ w + w[0]),
        },
    ),
    Pin(
        "scan_hoisting",
        "a sum of products is one product",
        lambda ir: not count(inside(ir), r"product\("),
        ("float32[32,32]", "float32[?,8,32]"),
        {"left": scanned(lambda s, x: s + x.T @ x), "right": scanned(lambda s, x: np.tanh(x).T @ x + s)},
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
