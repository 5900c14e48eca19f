"""Stopping when a metric no longer improves."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedtypes.core.checks import look_up
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning.validation import count, non_negative
from fedtypes.simulation.training.divergence import has_diverged


class Streak(NamedTuple):
    """The best score so far, where lower is better, and the number of measurements since."""

    best: float = math.inf
    waited: int = 0


@attrs.frozen
class EarlyStopping:
    """Ends training after `patience` measurements of `monitor` that miss the best by `min_delta` or more.

    `monitor` is a released name such as `evaluation/loss`. `mode` is "min", "max", or "auto", which
    minimises a name that holds "loss" or "error" and maximises any other. A diverged round is never the best.
    With `restore_best_weights`, the run ends in the best round's state and clients' states, of which it keeps
    a copy, also in its checkpoints.
    """

    monitor: str = attrs.field(default="evaluation/loss", converter=str)
    min_delta: float = non_negative(0.0)
    patience: int = count(5)
    mode: str = attrs.field(default="auto")
    restore_best_weights: bool = attrs.field(default=False, kw_only=True)

    @mode.validator
    def _check_mode(self, _: object, mode: str) -> None:
        if mode not in ("auto", "min", "max"):
            raise FedtypesValueError(f'`mode` must be "auto", "min" or "max", found {mode!r}')

    def _advance(self, streak: Streak, metrics: Mapping[str, Any], *, is_complete: bool) -> Streak:
        """A round that has all metrics must have this one. Any other may lack it."""
        if not is_complete and self.monitor not in metrics:
            return streak
        examples = metrics.get(f"{self.monitor.rpartition('/')[0]}/num_examples", 1)
        if np.array_equal(examples, 0) and not has_diverged(metrics):
            return streak  # A score of no examples tells nothing.
        is_cost = "loss" in self.monitor or "error" in self.monitor
        sign = 1 if self.mode == "min" or (self.mode == "auto" and is_cost) else -1
        score = sign * float(look_up(metrics, self.monitor, "metric"))
        is_best = math.isfinite(score) and score < streak.best - self.min_delta and not has_diverged(metrics)
        return Streak(score) if is_best else Streak(streak.best, streak.waited + 1)
