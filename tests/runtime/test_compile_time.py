"""Tracing and compiling take work in proportion to a program's size. The work is counted in calls."""

import collections
import cProfile

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers


def fed_avg(tensors, batch="<x=float32[?,8],y=float32[?,8]>"):
    stack = [layers.Dense(8, activation="relu") for _ in range(tensors // 2)]
    model = ft.learning.from_layers(stack, batch, losses.MeanSquaredError())
    return ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))


def stack(values):
    return ft.numpy_computation(lambda x: np.stack([x * i for i in range(values)]), "float32[4]")


def slices(count):
    def crop(x):
        for _ in range(count):
            x = x[1:-1]
        return x

    return ft.numpy_computation(crop, "float32[?]")


def calls(define, size):
    """How often each Python function is called to trace and to compile."""
    ft.explain(define(size))  # Generating a kernel for the first time would count too.
    with cProfile.Profile(builtins=False) as profile:
        ft.explain(define(size))
    return collections.Counter({entry.code: entry.callcount for entry in profile.getstats()})


@pytest.mark.parametrize(("define", "size"), [(fed_avg, 12), (stack, 100), (slices, 5)])
def test_eight_times_the_program_takes_about_eight_times_the_calls(define, size):
    few, many = calls(define, size), calls(define, 8 * size)
    assert many.total() < 10 * few.total()
    # What is quadratic is still a small part at these sizes, but grows up to 64 times.
    frequent = [function for function in few if many[function] > many.total() / 30]
    assert [function for function in frequent if many[function] > 24 * few[function]] == []


def test_the_memory_plan_of_a_long_microbatch_takes_calls_in_proportion():
    def define(tensors):
        return fed_avg(tensors, "<x=float32[?,256,8],y=float32[?,256,8]>")

    assert "microbatch" in ft.explain(define(12)).ir()
    few, many = calls(define, 12), calls(define, 96)
    planning = [function for function in few if function.co_filename.endswith("liveness.py")]
    assert planning and [function for function in planning if many[function] > 24 * few[function]] == []
