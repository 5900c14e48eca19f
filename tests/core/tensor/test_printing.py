import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops


@pytest.mark.parametrize(
    ("show", "expected"),
    [
        (lambda x: ops.debug_print(x), "[1.5 2. ]"),
        (lambda x: ops.debug_print("rows", x.shape[0], first=x[0]), "rows 2 first=1.5"),
        (lambda x: ops.debug_print("{} loss {:.2f} {{}}", "train", np.sum(x)), "train loss 3.50 {}"),
        (lambda x: ops.debug_print("{last} {0[a]}", {"a": x[0]}, last=x[1]), "2.0 1.5"),
        (lambda x: ops.debug_print("w = {}", {"a": x[0], "b": (x[1], 3)}), "w = {'a': 1.5, 'b': (2.0, 3)}"),
        (lambda x: ops.debug_print("only {text}"), "only {text}"),
    ],
)
def test_prints_when_the_computation_runs(show, expected, capsys, backend):
    computation = ft.numpy_computation(lambda x: (show(x), x)[1], "float32[?]")
    assert capsys.readouterr().out == ""
    computation([1.5, 2])
    show(np.float32([1.5, 2]))
    assert capsys.readouterr().out == f"{expected}\n" * 2


def test_names_the_client(capsys, backend):
    show = ft.numpy_computation(lambda x: (ops.debug_print("x = {}", x), x)[1], "int32")
    ft.federated_computation(lambda xs: ft.federated_map(show, xs), "{int32}@CLIENTS")([5, 6])
    assert sorted(capsys.readouterr().out.splitlines()) == ["[client 0] x = 5", "[client 1] x = 6"]


def test_a_gradient_prints_nothing_twice(capsys):
    def square(x):
        ops.debug_print(x)
        return x * x

    def loss(x):
        twice = ops.scan(lambda s, _: (square(s), None), x, length=2)[0]
        return ops.cond(
            x > 0, lambda: ops.scan(lambda s, _: (square(s), None), twice, length=1)[0], lambda: x
        )

    assert ft.grad(loss)(2.0) == 8 * 2**7
    assert capsys.readouterr().out.split() == ["2.0", "4.0", "16.0"]


@pytest.mark.parametrize("text", ["{} {}", "{name}", "{:.2f}"])
def test_a_text_that_cannot_format_fails_at_once(text):
    with pytest.raises(ft.FedtypesError, match="cannot format"):
        ft.numpy_computation(lambda x: (ops.debug_print(text, x), x)[1], "float32[2]")
