import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest

import fedtypes as ft

jax = pytest.importorskip("jax", reason="needs the `jax` extra")
jnp = jax.numpy


@pytest.fixture(scope="module")
def trainer():
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / "jax_softmax.py"))


def test_the_signatures_of_the_trainer_keep_names_and_order(trainer):
    model = "<weights=float32[8,3],bias=float32[3]>"
    parameter = f"<model={model},batch=<x=float32[?,8],y=int32[?]>>"
    assert str(trainer["create_initial_model"].type_signature) == f"( -> {model})"
    assert str(trainer["train_on_one_batch"].type_signature) == f"({parameter} -> {model})"
    assert str(trainer["compute_loss_on_one_batch"].type_signature) == f"({parameter} -> float32)"


def test_a_round_of_the_trainer_matches_numpy(trainer, backend):
    rng = np.random.default_rng(0)
    batches = [{"x": rng.normal(size=(n, 8)), "y": rng.integers(3, size=n)} for n in (4, 2, 4)]
    model = trainer["train_one_round"](trainer["create_initial_model"](), [[batch] for batch in batches])
    errors = [(1 / 3 - np.eye(3)[batch["y"]]) / len(batch["y"]) for batch in batches]
    expected = np.mean([-0.5 * batch["x"].T @ error for batch, error in zip(batches, errors)], axis=0)
    np.testing.assert_allclose(model["weights"], expected, atol=1e-6)


def test_the_result_is_inferred_without_running():
    ran = []

    @ft.jax_computation("float32[?,4]")
    def summarize(x):
        jax.debug.callback(lambda: ran.append(True))
        return {"rows": x.sum(1), "columns": x.sum(0), "head": x[:5], "positive": (x > 0).any()}

    expected = "<rows=float32[?],columns=float32[4],head=float32[?,4],positive=bool>"
    assert str(summarize.type_signature.result) == expected
    assert not ran
    assert summarize(np.ones((3, 4), np.float32))["head"].shape == (3, 4)


def test_it_is_polymorphic_and_keeps_containers():
    @attrs.frozen
    class Point:
        y: object
        x: object

    swap = ft.jax_computation(lambda point, scale: Point(point.x * scale, point.y))
    assert swap(Point(1, 2), 3) == Point(6, 1)
    assert swap(Point(1.5, 2.0), scale=0.5) == Point(1.0, 1.5)


def test_fields_bind_to_parameters_by_name():
    subtract = ft.jax_computation(lambda a, b: a - b, {"b": np.int32, "a": np.int32})
    assert subtract(a=5, b=3) == 2


def test_64_bits_are_not_narrowed():
    increment = ft.jax_computation(lambda n, x: (n + 1, x + 1e-12), np.int64, np.float64)
    assert increment(2**40, 1.0) == (2**40 + 1, 1 + 1e-12)
    assert jnp.zeros(1).dtype == np.float32


def test_it_serves_inside_other_local_computations(backend):
    double = ft.jax_computation(lambda x: 2 * x, np.int32)
    total = ft.numpy_computation(lambda xs: xs.map(double).reduce(0, lambda a, b: a + double(b)), "int32*")
    assert total([1, 2, 3]) == 24


@pytest.mark.parametrize(
    ("function", "parameter", "returns", "message"),
    [
        (lambda x: x @ x, "float32[2,3]", None, r"fails on float32\[2,3\]"),
        (lambda x: x, "float32", "int32", "does not return the declared type"),
        (lambda x: x, "float32*", None, "numeric arrays of known rank"),
        (lambda x: x, "str", None, "numeric arrays of known rank"),
        (lambda x: None, "float32", None, "returned None"),
        (lambda x: x if len(x) < 9 else x[0], "float32[?]", None, "changes with sizes"),
    ],
)
def test_mistakes_are_type_errors_at_definition(function, parameter, returns, message):
    with pytest.raises(ft.FedtypesError, match=message) as raised:
        ft.jax_computation(function, parameter, returns=returns)
    assert isinstance(raised.value, TypeError)
