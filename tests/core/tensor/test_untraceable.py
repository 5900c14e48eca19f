"""What cannot be traced fails at the user's line, and shows what to write instead."""

import math
import operator

import numpy as np
import pytest

import fedtypes as ft

TABLE = np.arange(3.0)


@pytest.mark.parametrize(
    ("function", "instead"),
    [
        (lambda x, i: 1 if i > 0 else 2, "np.where"),
        (lambda x, i: i > 0 and i < 2, "`&`"),
        (lambda x, i: max(i, 0), "np.where"),
        (lambda x, i: 1 if x.shape[0] == 3 else 2, "ft.ops.cond"),
        (lambda x, i: len(x), r"x.shape\[0\]"),
        (lambda x, i: list(x), "ft.ops.scan"),
        (lambda x, i: range(x.shape[0]), "scan"),
        (lambda x, i: x[x > 0], "np.where"),
        (lambda x, i: x[i : i + 2], "np.arange"),
        (lambda x, i: float(i), "astype"),
        (lambda x, i: int(i), "astype"),
        (lambda x, i: i.item(), "astype"),
        (lambda x, i: round(i), "NumPy has"),
        (lambda x, i: math.sqrt(i), "NumPy has"),
        (lambda x, i: np.float32(i), "astype"),
        (lambda x, i: np.int32(i), "astype"),
        (lambda x, i: np.float64(x), "astype"),
        (lambda x, i: np.float32(x.shape[0]), "ft.ops.asarray"),
        (lambda x, i: np.array([i]), "ft.ops.asarray"),
        (lambda x, i: np.array([1.0, i], np.float32), "ft.ops.asarray"),
        (lambda x, i: np.asarray(x), "ft.ops.asarray"),
        (lambda x, i: np.mean([x, x]), "ft.ops.asarray"),
        (lambda x, i: TABLE[i], r"ft.ops.asarray\(table\)\[x\]"),
        (lambda x, i: TABLE[x.astype(np.int32)], r"ft.ops.asarray\(table\)\[x\]"),
        (lambda x, i: [1, 2][i], r"ft.ops.asarray\(table\)\[x\]"),
        (lambda x, i: np.take(TABLE, i), r"ft.ops.asarray\(table\)\[x\]"),
        (lambda x, i: TABLE.dot(x), "table @ x"),
        (lambda x, i: np.zeros(x.shape), "zeros"),
        (lambda x, i: np.ones(x.shape[0]), "ones"),
        (lambda x, i: np.arange(x.shape[0]), "arange"),
        (lambda x, i: np.prod(x.shape), "x.size"),
        (lambda x, i: np.full(3, i), "ft.ops"),
        (lambda x, i: np.full_like(TABLE, i), "ft.ops.full"),
        (lambda x, i: ft.ops.zeros(i), r"x.shape\[i\]"),
        (lambda x, i: operator.setitem(x, 0, 1), "ft.ops.index_update"),
        (lambda x, i: operator.setitem(TABLE.copy(), 0, i), "astype"),
        (lambda x, i: operator.iadd(TABLE.copy(), i), r"x = x \+ y"),
        (lambda x, i: np.sum(x, None, None, x), "use its result"),
        (lambda x, i: np.add.at(x, i, 1), "scatter_add"),
        (lambda x, i: x.sort(), "np.sort"),
        (lambda x, i: np.where(x > 0), r"np.where\(condition, x, y\)"),
        (lambda x, i: np.unique(x), "scatter_add"),
        (lambda x, i: np.fft.fft(x), "python_computation"),
        (lambda x, i: np.linalg.inv(x), "python_computation"),
        (lambda x, i: np.subtract.outer(x, x), "python_computation"),
        (lambda x, i: x.view(np.int32), "python_computation"),
        (lambda x, i: x.ravel(order="F"), "it takes a"),
        (lambda x, i: f"{i:.2f}", "debug_print"),
    ],
)
def test_the_error_shows_what_to_write(function, instead):
    with pytest.raises(TypeError, match=f"hint: .*{instead}") as raised:
        ft.numpy_computation(function, "float32[?]", "int32")
    assert isinstance(raised.value, ft.FedtypesError)
    assert f"{__file__}:{function.__code__.co_firstlineno}\n" in str(raised.value)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: x.reshape(-1),
        lambda x: np.concatenate([x, TABLE]),
        lambda x: ft.ops.relu(x),
        lambda x: ft.ops.zeros(x.shape),
        lambda x: ft.ops.asarray([x]),
        lambda x: ft.numpy_computation(lambda y: x + y, "float32"),
        lambda x: ft.numpy_computation(lambda y: x, "float32"),
    ],
)
def test_a_leaked_tracer_is_refused(use):
    leaked = []
    ft.numpy_computation(lambda x: leaked.append(x) or x, "float32[?]")
    with pytest.raises(ft.FedtypesError, match="leaked"):
        use(leaked[0])


def test_a_tracer_cannot_leak_out_of_a_loop_or_a_gradient():
    leaked = []

    def keep(x):
        leaked.append(x * 2)
        return x

    for transform in (ft.grad(keep), lambda x: ft.ops.scan(lambda s, _: (keep(s), None), x, length=2)):
        with pytest.raises(ft.FedtypesError, match="leaked"):
            ft.numpy_computation(lambda x, transform=transform: (transform(x), leaked[-1] + 1), "float32")
