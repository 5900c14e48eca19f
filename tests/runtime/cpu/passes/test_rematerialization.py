"""An array that is computed again before a late use has the value that it had at first."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from fedtypes.runtime.cpu import pipeline
from tests.runtime.comparing import COMPILED, EVALUATOR, WIDTHS, guarded
from tests.runtime.rounds import bits, peak_bytes

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1031, 131)).astype(np.float32)
WEIGHTS = list(RNG.normal(size=(8, 131, 131)).astype(np.float32) / 8)


def trained(activation):
    def loss(weights, x):
        for w in weights:
            x = activation(x @ w)
        return np.mean(x * x)

    def train(weights, x):
        def step(weights, _):
            return ft.tree_map(lambda w, g: w - 0.1 * g, weights, ft.grad(loss)(weights, x)), None

        return ops.scan(step, weights, length=2)[0]

    return ft.numpy_computation(train, ft.type_from_tensors(WEIGHTS), ft.type_from_tensors(X))


def silu(x):
    return x * ops.sigmoid(x)


def without_the_pass(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [x for x in pipeline.PASSES if x.name != "rematerialization"])


@pytest.mark.parametrize("width", WIDTHS)
def test_training_agrees_with_the_evaluator(width):
    train = trained(silu)
    with EVALUATOR:
        expected = train(WEIGHTS, X)
    with guarded(width), COMPILED:
        np.testing.assert_allclose(train(WEIGHTS, X), expected, atol=1e-6)


def test_it_saves_memory_and_changes_no_bit(monkeypatch):
    def run():
        train = trained(silu)
        with ft.LocalExecutor(devices=2):
            ft.explain(train)  # Compiling takes memory too.
        return peak_bytes(train, WEIGHTS, X), bits(train(WEIGHTS, X))

    memory, result = run()
    without_the_pass(monkeypatch)
    more_memory, same_result = run()
    assert memory < more_memory - 3 * X.nbytes and result == same_result


def test_an_operand_that_changes_in_between_is_not_read_again():
    def step(state, _):
        x, total = state
        early = np.tanh(x)
        x = x + np.mean(early)
        late = x
        for w in WEIGHTS * 2:
            late = np.tanh(late @ w)
            late = late - np.mean(late)
        return (x, total + np.sum(early * late * x)), None

    computation = ft.numpy_computation(
        lambda x: ops.scan(step, (x, np.float32(0)), length=2)[0][1], ft.type_from_tensors(X)
    )
    with EVALUATOR:
        expected = computation(X)
    with COMPILED:
        assert computation(X) == pytest.approx(expected, 1e-3)
