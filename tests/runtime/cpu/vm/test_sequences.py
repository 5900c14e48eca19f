"""Loops inside loops over one dataset that is so long that it arrives in pages."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from fedtypes.core.data import streams

ROWS = np.arange(1, 13, dtype=np.int32)
BATCHES = [ROWS[:6], ROWS[6:]] * 3


def total(reduce):
    return reduce(0, lambda total, x: total + x[0] + x[-1])


def pairs(reduce, cond):
    return reduce(0, lambda n, x: n + reduce(0, lambda m, y: m + x[0] * y[1]))


def triples(reduce, cond):
    return reduce(0, lambda n, x: n + x[0] * pairs(reduce, cond))


def twice_in_each_step(reduce, cond):
    return reduce(0, lambda n, x: 2 * n + total(reduce) - x[0] * total(reduce))


def in_one_step(reduce, cond):
    return reduce(
        (0, 0), lambda s, x: (s[0] + 1, x[0] + cond(s[0] == 3, lambda: total(reduce), lambda: s[1]))
    )


def before_and_after(reduce, cond):
    return total(reduce) + pairs(reduce, cond) * total(reduce)


def in_python(program):
    def reduce(state, step):
        for batch in BATCHES:
            state = step(state, batch)
        return state

    return program(reduce, lambda condition, then, otherwise: then() if condition else otherwise())


@pytest.mark.parametrize("program", [pairs, triples, twice_in_each_step, in_one_step, before_and_after])
def test_each_loop_keeps_its_own_place(program, monkeypatch):
    monkeypatch.setattr(streams, "_LONG", 16)
    data = ft.Dataset.from_tensor_slices(ROWS).batch(6).repeat(3)
    local = ft.numpy_computation(lambda data: program(data.reduce, ops.cond), "int32[?]*")
    at_clients = ft.federated_computation(lambda data: ft.federated_map(local, data), "{int32[?]*}@CLIENTS")
    expected = in_python(program)
    assert local(data) == expected
    with ft.LocalExecutor(devices=2):
        assert at_clients([data] * 3) == [expected] * 3


def test_a_pass_inside_a_loop_over_millions_of_rows():
    data = ft.Dataset.from_tensor_slices(np.ones(1_500_000, np.int8)).batch(750_000).repeat(3)

    def local(data):
        def count():
            return data.reduce(0, lambda n, _: n + 1)

        return data.reduce((0, 0), lambda s, _: (s[0] + 1, ops.cond(s[0] == 3, count, lambda: s[1])))

    assert ft.federated_computation(lambda d: ft.federated_map(local, d), "{int8[?]*}@CLIENTS")([data]) == [
        (6, 6)
    ]
