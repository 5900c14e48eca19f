"""Learning rates as functions of a step or a round, which counts from 0 and may be traced."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_function, check_integer, check_number
from fedtypes.core.tensor.array import Array

Schedule = Callable[[Array], Array]


def cosine_schedule(learning_rate: float, decay_steps: int, final_learning_rate: float = 0.0) -> Schedule:
    """Falls along half a cosine to `final_learning_rate` at `decay_steps`, and stays there."""
    first = check_number("learning_rate", learning_rate, "[0, inf)")
    last = check_number("final_learning_rate", final_learning_rate, "[0, inf)")
    length = check_integer("decay_steps", decay_steps, 1)

    def schedule(step: Array) -> Array:
        progress = np.minimum(_as_float(step) / length, 1)
        return _as_rate(last + (first - last) * (1 + np.cos(np.pi * progress)) / 2)

    return schedule


def step_schedule(learning_rate: float, step_size: int, factor: float = 0.1) -> Schedule:
    """Is multiplied by `factor` after every `step_size` steps. A `step_size` of 1 is exponential decay."""
    first = check_number("learning_rate", learning_rate, "[0, inf)")
    size, decay = check_integer("step_size", step_size, 1), check_number("factor", factor, "(0, 1]")
    return lambda step: _as_rate(first * decay ** _as_float(step // size))


def warmup_schedule(schedule: float | Schedule, warmup_steps: int) -> Schedule:
    """Rises in `warmup_steps` equal steps to the first rate of `schedule`, which then starts from its step 0.

    No step has the rate 0. `schedule` may be a constant.
    """
    length = check_integer("warmup_steps", warmup_steps, 1)
    if callable(schedule):
        check_function("schedule", schedule, "the step")
    else:
        check_number("schedule", schedule, "[0, inf)")

    def warmed_up(step: Array) -> Array:
        rate = schedule(np.maximum(step - length, 0)) if callable(schedule) else schedule
        return _as_rate(rate * np.minimum((_as_float(step) + 1) / length, 1))

    return warmed_up


def _as_float(step: Any) -> Array:
    return ft.ops.asarray(step, np.float64)


def _as_rate(rate: Any) -> Array:
    return ft.ops.asarray(rate, np.float32)[()]
