"""Buffers share memory: with those that are dead, and with the one that a loop reads for the last time."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.runtime.cpu.assembly import memory_plan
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


def test_a_buffer_of_a_bounded_size_takes_the_memory_of_a_known_one():
    def one_after_the_other(x):
        known = np.tanh(ft.ops.arange(4 * X.size).astype(np.float32) * x[0, 0])
        scale = np.mean(known * np.mean(known))
        bounded = np.tanh(ft.ops.arange(x[:16].shape[0] * (X.size // 4)).astype(np.float32) * scale)
        return np.mean(bounded * np.mean(bounded))

    assert arrays_held(one_after_the_other, "float32[?,256]") < 6  # Each of the two is as large as four.
