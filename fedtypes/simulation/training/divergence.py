"""Tells of clients that a round has dropped and of rounds that it has skipped."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, warn

# Where the built-in processes keep their training metrics.
_GROUPS = ("train/", "during_training/", "")
# A search for ids trains the cohort again, so a run makes few.
_MOST_NAMED = 5
REMEDY = (
    "lower the learning rate, or scale the data and check it for NaN; `ft.debug_nans()` finds the first NaN"
)


def training_metric(metrics: Mapping[str, Any], name: str) -> Any:
    """A round's training metric from among all its metrics by name, or 0 if no such number is there."""
    found = np.asarray(next((metrics[group + name] for group in _GROUPS if group + name in metrics), 0))
    return found.item() if found.ndim == 0 and found.dtype.kind in "biuf" else 0


def count_dropped(metrics: Mapping[str, Any]) -> int:
    """How many clients a round has left out, since their results were not finite."""
    return int(training_metric(metrics, "non_finite_clients"))


def has_diverged(metrics: Mapping[str, Any]) -> bool:
    """Whether a round has lost all its clients, or its aggregate or its loss has overflowed."""
    lost_all = count_dropped(metrics) > 0 and not training_metric(metrics, "num_examples")
    overflowed = math.isinf(training_metric(metrics, "loss"))
    return bool(lost_all or overflowed or metrics.get("finalizer/update_non_finite"))


def search(positions: Sequence[int], count: int, count_among: Callable[[Sequence[int]], int]) -> list[int]:
    """The first few of the `count` clients that are not finite among `positions`, found by halving."""
    found: list[int] = []
    pending = [(positions, count)]
    while pending and len(found) < _MOST_NAMED:
        positions, count = pending.pop()
        if count >= len(positions):
            found += positions
        elif count > 0:
            first, second = positions[: len(positions) // 2], positions[len(positions) // 2 :]
            in_first = count_among(first)
            pending += [(second, count - in_first), (first, in_first)]
    return found


class Watch:
    """Follows the rounds of one run.

    Attributes:
        streak: The number of rounds in a row, up to the last that had any data, that have diverged.
    """

    def __init__(self) -> None:
        self.streak = 0
        self._named: list[Any] = []
        self._dropped = self._skipped = self._searches = 0
        self._has_told_of_divergence = False

    def observe(
        self, round_num: int, metrics: Mapping[str, Any], identify: Callable[[Collection[Any]], list[Any]]
    ) -> None:
        """Warns of what is new in a round. `identify(known)` gives ids of its dropped clients."""
        dropped, diverged, new = count_dropped(metrics), has_diverged(metrics), []
        if dropped and max(len(self._named), self._searches) < _MOST_NAMED:
            new = [name for name in dict.fromkeys(identify(self._named)) if name not in self._named]
            self._searches += bool(new) or not self._named
            self._named += new
        news = []
        if new or (dropped and not self._dropped):
            who = f"{dropped} client{'s' * (dropped > 1)}" + (f" ({_listed(new, dropped)})" if new else "")
            news.append(f"dropped {who} for results that are not finite")
        if diverged and not self._has_told_of_divergence:
            news.append("diverged" + " and was skipped" * bool(metrics.get("finalizer/skipped")))
        if news:
            warn(f"round {round_num} {', and so '.join(news)}", Code.DIVERGED, hint=REMEDY)
        elif (
            metrics.get("finalizer/skipped")
            and training_metric(metrics, "num_examples")
            and not self._skipped
        ):
            hint = "the clients' weights are all 0, or they are too few for the aggregator"
            warn(f"round {round_num} was skipped, although clients trained", Code.DIVERGED, hint=hint)
        self._has_told_of_divergence |= diverged
        self._dropped += dropped
        self._skipped += int(metrics.get("finalizer/skipped", 0))
        if diverged or training_metric(metrics, "num_examples"):
            self.streak = self.streak + 1 if diverged else 0

    def summary(self) -> str:
        """The totals so far, for the progress bar. It is empty if all is well."""
        names = f" ({_listed(self._named[:2], len(self._named))})" if self._named else ""
        counts = {"not finite": self._dropped and f"{self._dropped}{names}", "skipped rounds": self._skipped}
        return "  ".join(f"{name} {count}" for name, count in counts.items() if count)


def _listed(ids: Sequence[Any], count: int) -> str:
    shown = ids[:_MOST_NAMED]
    return ", ".join(map(repr, shown)) + ", ..." * (count > len(shown))
