"""The numbers that sum up one run's curve of a metric."""

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fedtypes.core.checks import look_up
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.experiments.results.runs import BYTES_DOWN, BYTES_UP, ROUND, Run

_USUAL_METRICS = ("test/accuracy", "evaluation/accuracy", "test/loss", "evaluation/loss", "train/loss")
_COSTS = ("loss", "error", "perplexity", "epsilon")
_TOO_OLD = "an earlier fedtypes did not record {}: repeat `fedtypes run`, which will train no further"


class Missing(Exception):
    """A run lacks a number. It has a word for the table's cell, and the reason."""

    def __init__(self, word: str, reason: str) -> None:
        super().__init__(reason)
        self.word, self.reason = word, reason


def choose_metrics(runs: Sequence[Run], names: str | Sequence[str]) -> list[str]:
    """The columns with these names, or else the accuracy and the losses that there are."""
    known = {name: name for run in runs for name in run.metrics}
    chosen = [look_up(known, name, "metric") for name in ([names] if isinstance(names, str) else names)]
    if chosen := list(dict.fromkeys(chosen)) or [name for name in _USUAL_METRICS if name in known]:
        return chosen
    hint = f"choose from {', '.join(known)}" if known else "none has finished a round"
    raise FedtypesValueError("these runs have no loss or accuracy", hint=hint)


def is_cost(metric: str) -> bool:
    """Whether its name says that less is better."""
    return any(word in metric for word in _COSTS)


@attrs.frozen
class Measures:
    """Each method gives a number of one run, or raises `Missing`. `sign` is -1 if less is better."""

    metric: str
    sign: int
    target: float | None = None

    def last(self, run: Run) -> float:
        if self.is_final(run):
            return _finite(run.final[self.metric], f"the last {self.metric}")
        rows = self.rows_up_to_the_end(run)
        return _finite(run.metrics[self.metric][rows[-1]], f"the last {self.metric}")

    def best(self, run: Run) -> float:
        values = np.append(self._curve(run), self._final(run))
        scores = self.sign * values[np.isfinite(values)]
        return _finite(self.sign * scores.max(initial=-math.inf), f"the best {self.metric}")

    def worst_tenth(self, run: Run) -> float:
        """The mean over the worst tenth, rounded up, of the clients that have test examples."""
        clients = run.client_metrics
        if not clients and run.config and "result" not in run._record:
            raise Missing("n/a", _TOO_OLD.format("each client's score"))
        if not clients:
            raise Missing("n/a", "the test data does not belong to clients: set `test.per_client = true`")
        if self.metric not in clients:
            raise Missing("n/a", f"the clients have no {self.metric} of their own")
        scores = np.sort(self.sign * clients[self.metric][clients["test/num_examples"] > 0])
        if not len(scores) or np.isnan(scores).any():
            raise Missing("n/a", f"a client's {self.metric} is not a number")
        return _finite(self.sign * scores[: -(-len(scores) // 10)].mean(), f"a client's {self.metric}")

    def until_target(self, column: str) -> Callable[[Run], float]:
        """A running total in the first round whose metric is at least as good as the target."""

        def total(run: Run) -> float:
            assert self.target is not None
            (rows,) = np.nonzero(self.sign * self._curve(run) >= self.sign * self.target)
            if not len(rows) and self.sign * self._final(run) >= self.sign * self.target:
                rows = np.array([-1])  # The last round was not due for evaluation, but its model was scored.
            if not len(rows):
                raise Missing("never", "the target was never reached")
            if column in run.metrics:
                return float(run.metrics[column][rows[0]])
            if column == ROUND or not run.config:
                raise Missing("n/a", f"there is no {column}")
            if "traffic" in run._record:
                raise Missing("n/a", "the types of the messages do not tell their size")
            raise Missing("n/a", _TOO_OLD.format("the bytes"))

        return total

    def rows_up_to_the_end(self, run: Run) -> np.ndarray:
        """Those that have the metric, and are no later than the model that the run ended with."""
        is_known = ~np.isnan(self._curve(run))
        (rows,) = np.nonzero(is_known & (run.metrics.get(ROUND, 0) <= run.final.get(ROUND, math.inf)))
        if not len(rows):
            raise Missing("n/a", f"there is no {self.metric}")
        return rows

    def by_column(self) -> dict[str, dict[str, Callable[[Run], float]]]:
        """For each name that `columns` may hold, its measures by their headings."""
        return {
            "last": {"last": self.last},
            "best": {"best": self.best},
            "worst": {"worst tenth": self.worst_tenth},
            "rounds": {"rounds to target": self.until_target(ROUND)},
            "bytes": {
                "bytes up to target": self.until_target(BYTES_UP),
                "bytes down to target": self.until_target(BYTES_DOWN),
            },
        }

    def is_final(self, run: Run) -> bool:
        """Whether the metric was measured in the round of the model that the run ended with."""
        return self.metric in run.final and run.final.get(self._count) != 0

    def _final(self, run: Run) -> float:
        return run.final[self.metric] if self.is_final(run) else math.nan

    @property
    def _count(self) -> str:
        """A round without examples has the accuracy 0, which is no score. This column tells."""
        return f"{self.metric.rpartition('/')[0]}/num_examples"

    def _curve(self, run: Run) -> np.ndarray:
        if self.metric not in run.metrics:
            raise Missing("n/a", f"there is no {self.metric}")
        return np.where(run.metrics.get(self._count, 1) == 0, np.nan, run.metrics[self.metric])


def _finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise Missing("n/a", f"{what} is not finite")
    return float(value)
