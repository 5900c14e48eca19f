"""Buffers share memory: with those that are dead, and with the one that a loop reads for the last time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes.runtime.cpu.assembly import memory_plan
from tests.core.tensor.cases import examples
from tests.runtime.comparing import COMPILED, EVALUATOR, integers
from tests.runtime.rounds import peak_bytes

X = np.ones((4096, 256), np.float32)
known_or_not = pytest.mark.parametrize("type_", ["float32[4096,256]", "float32[?,256]"])


def arrays_held(function, type_):
    computation = ft.numpy_computation(function, type_)
    ft.explain(computation)  # Compiling takes memory too.
    ft.numpy_computation(lambda x: x + 1, "float32")(1.0)  # And so does loading the interpreter.
    return peak_bytes(computation, X) / X.nbytes


def chain(step):
    """Each step needs a sum of the one before, so no two can merge."""

    def run(x):
        for _ in range(8):
            x = np.tanh(step(x) - np.mean(x))
        return np.sum(x)

    return run


@known_or_not
def test_a_dead_buffer_gives_its_memory_to_a_later_one(type_, monkeypatch):
    flipping = chain(lambda x: x[::-1])
    assert arrays_held(flipping, type_) < 3.5
    monkeypatch.setattr(memory_plan.MemoryPlan, "_release", lambda self, place: None)
    assert arrays_held(flipping, type_) > 6


@known_or_not
def test_a_loop_writes_over_what_it_is_the_last_to_read(type_, monkeypatch):
    elementwise = chain(lambda x: x)
    held = arrays_held(elementwise, type_)
    monkeypatch.setattr(memory_plan, "may_overwrite", lambda statement, old, new: False)
    assert arrays_held(elementwise, type_) > held + 0.9


def test_long_rows_of_an_odd_size_are_written_over_too():
    def function(x):
        for _ in range(4):
            x = np.abs(x - np.max(x, 0)) - np.min(x)
        return np.sum(x * np.max(x), 1)

    x = integers(1024, 1031)
    computation = ft.numpy_computation(function, "float32[?,1031]")
    with COMPILED:
        ft.explain(computation)
        ft.numpy_computation(lambda x: x + 1, "float32")(1.0)
        assert peak_bytes(computation, x) < 2 * x.nbytes
        np.testing.assert_array_equal(computation(x), function(x))


def test_a_buffer_of_a_bounded_size_takes_the_memory_of_a_known_one():
    def one_after_the_other(x):
        known = np.tanh(ft.ops.arange(4 * X.size).astype(np.float32) * x[0, 0])
        scale = np.mean(known * np.mean(known))
        bounded = np.tanh(ft.ops.arange(x[:16].shape[0] * (X.size // 4)).astype(np.float32) * scale)
        return np.mean(bounded * np.mean(bounded))

    assert arrays_held(one_after_the_other, "float32[?,256]") < 6  # Each of the two is as large as four.


def test_buffers_of_unlike_unknown_sizes_and_of_known_ones_share_memory():
    def one_after_the_other(x):
        kept, rows = np.tanh(x[:, :16]), x.shape[0]
        scale = np.mean(kept * np.mean(kept))
        for count in (rows * 1024, (rows + 2) // 3 * 3072, 4 * X.size):
            large = np.tanh(ft.ops.arange(count).astype(np.float32) * scale)
            scale = np.mean(large * np.mean(large))
        return np.sum(kept * scale)

    assert arrays_held(one_after_the_other, "float32[?,256]") < 6  # Each of the three is as large as four.


def test_a_branch_that_does_not_run_gets_no_memory_for_a_square():
    @ft.numpy_computation("float32[?]")
    def pairs_of_few(x):
        def pairs(y):
            gaps = np.tanh(y[:, None] - y[::-1])
            return np.sum(gaps * np.mean(gaps))

        y = np.tanh(x)
        return np.sum(y * ft.ops.cond(np.sum(y) < 100, pairs, np.mean, y))

    assert pairs_of_few(np.ones(4_000_000, np.float32)) == pytest.approx(4e6 * np.tanh(1) ** 2, 1e-5)


def test_microbatches_write_over_what_they_are_the_last_to_read():
    def function(x):
        return ft.grad(lambda w: np.sum(ft.ops.log_softmax(x[:, :512].reshape(-1, 16, 32) @ w) ** 2))(
            np.tanh(x[:32])
        )

    x = np.random.default_rng(0).normal(size=(64, 2048)).astype(np.float32)
    computation = ft.numpy_computation(function, "float32[?,2048]")
    assert "microbatch" in ft.explain(computation).ir()
    with EVALUATOR:
        expected = computation(x)
    with ft.LocalExecutor(2, server_mesh=ft.Mesh(2)):
        np.testing.assert_allclose(computation(x), expected, atol=1e-4 * np.abs(expected).max())


@examples(5)
@given(st.randoms(use_true_random=True))
def test_arenas_that_take_turns_in_one_memory_grow_in_any_order(choose):
    def function(x, y, z):
        total = np.float32(0)
        for part in (x, y, z, x):
            kept = np.abs(part + np.sum(total) % 3)
            pairs = kept[:, :, None] * kept[::-1, None, :] + np.max(kept, initial=0)
            halves = np.concatenate([kept[::2], kept]) - np.max(pairs, initial=0)
            total = np.sum(pairs * np.min(halves, initial=0) % 3) + np.sum(halves % 5) + np.sum(kept)
        return total

    computation = ft.numpy_computation(function, *["float32[?,12]"] * 3)
    for _ in range(8):
        arrays = [integers(choose.choice([0, 1, 7, 60, 333]), 12) for _ in range(3)]
        with EVALUATOR:
            expected = computation(*arrays)
        with COMPILED:
            assert computation(*arrays) == expected
