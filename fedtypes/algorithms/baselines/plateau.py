"""A learning rate that falls when a metric stops improving."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_instance, check_integer, check_number


@attrs.frozen(eq=False)
class ReduceLROnPlateau:
    """A rate, the settings of `create_reduce_lr_on_plateau`, and what it remembers of the metric."""

    learning_rate: Any
    monitor: Any
    decay_factor: Any
    minimize: Any
    min_delta: Any
    min_lr: Any
    patience: Any
    cooldown: Any
    metrics_window: Any
    best: Any
    wait: Any
    cooldown_counter: Any

    def update(self, round_metric: Any) -> "ReduceLROnPlateau":
        """The record after one more value of the metric. It works on traced and on ordinary numbers."""
        window = np.concatenate(
            [self.metrics_window[1:], ft.ops.asarray(round_metric, np.float32).reshape(1)]
        )
        mean = np.mean(window)
        improves = np.where(
            self.minimize, mean < self.best - self.min_delta, mean > self.best + self.min_delta
        )
        counter = np.maximum(self.cooldown_counter - 1, 0)
        wait = np.where(improves | (self.cooldown_counter > 0), 0, self.wait)
        is_waiting = ~improves & (counter == 0)
        wait = wait + is_waiting
        decays = is_waiting & (wait >= self.patience) & (self.learning_rate > self.min_lr)
        lower_rate = np.maximum(self.learning_rate * self.decay_factor, self.min_lr)
        return ft.update_struct(
            self,
            learning_rate=np.where(decays, lower_rate, self.learning_rate)[()],
            metrics_window=window,
            best=np.where(improves, mean, self.best)[()],
            wait=np.where(decays, 0, wait)[()],
            cooldown_counter=np.where(decays, self.cooldown, counter)[()],
        )


def create_reduce_lr_on_plateau(
    learning_rate: float,
    monitor: str = "loss",
    decay_factor: float = 0.1,
    minimize: bool = True,
    min_delta: float = 1e-4,
    min_lr: float = 0.0,
    window_size: int = 100,
    patience: int = 100,
    cooldown: int | None = None,
) -> ReduceLROnPlateau:
    """A rate that is multiplied by `decay_factor`, down to `min_lr`, whenever the metric has stalled.

    The metric `monitor` has stalled once its mean over the last `window_size` rounds has not beaten its best
    by more than `min_delta` for `patience` rounds. The first `cooldown` rounds, by default `window_size`, do
    not count, nor do as many after each decay.
    """
    cooldown = window_size if cooldown is None else cooldown
    for name, number in (("learning_rate", learning_rate), ("min_delta", min_delta), ("min_lr", min_lr)):
        check_number(name, number, "[0, inf)")
    check_number("decay_factor", decay_factor, "[0, 1]")
    check_instance("monitor", monitor, str)
    check_integer("window_size", window_size, 1)
    check_integer("patience", patience, 0)
    check_integer("cooldown", cooldown, 0)
    worst = np.float32(np.inf if minimize else 0)
    return ReduceLROnPlateau(
        learning_rate=np.float32(max(learning_rate, min_lr)),
        monitor=monitor,
        decay_factor=np.float32(decay_factor),
        minimize=np.bool_(minimize),
        min_delta=np.float32(min_delta),
        min_lr=np.float32(min_lr),
        patience=np.int32(patience),
        cooldown=np.int32(cooldown),
        metrics_window=np.full(window_size, worst),
        best=worst,
        wait=np.int32(0),
        cooldown_counter=np.int32(cooldown),
    )
