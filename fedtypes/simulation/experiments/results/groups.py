"""Which runs may be averaged: the finished ones that differ only in seed, each once."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedtypes.simulation.experiments.config.keys import flatten
from fedtypes.simulation.experiments.records import METRICS
from fedtypes.simulation.experiments.results.runs import ROUND, Run

_NOT_REPRODUCIBLE = ("time_in_seconds", "memory/")
_KEYS_OF_DATA = ("seed", "data", "test", "partition", "max_examples")


@attrs.frozen(eq=False)
class Group:
    """The runs of one experiment.

    Attributes:
        runs: One for each seed, finished or not.
        copies: Those that repeat one of `runs`.
        is_ambiguous: Whether another group has the same settings, so that only folders tell them apart.
    """

    runs: list[Run]
    copies: list[Run]
    is_ambiguous: bool

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def folder(self) -> Path | None:
        """The innermost folder that holds all its runs."""
        folders = [run.folder.resolve() for run in self.runs if run.folder is not None]
        try:
            return Path(os.path.commonpath(folders))
        except ValueError:  # There are none, or they are on several drives.
            return None

    def notes(self) -> list[str]:
        """All that a reader of its mean must know."""
        notes = [
            f"{run._name} is left out: it {_why_left_out(run)}"
            for run in self.runs
            if run.status != "finished"
        ]
        notes += [f"{run._name} is left out: it repeats seed {run.config['seed']}" for run in self.copies]
        if self.is_ambiguous and self.runs[0].config:
            notes.append("other runs have the same config and seed, and other results, so they stand apart")
        if software := _differences([v for run in self.finished for v in run._record.get("versions", [])]):
            notes.append(f"its runs had different versions of {software}")
        if files := _differences([run._record["files"] for run in self.finished if "files" in run._record]):
            notes.append(f"{files} changed between its runs")
        return notes


def settings_of(run: Run) -> dict[str, Any]:
    """All but the seed, by dotted key."""
    return {key: value for key, value in flatten(run.config) if key != "seed"}


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A run without a config is like no other."""
    groups = []
    for alike in _classes(runs, lambda run: (settings_of(run), run.variants) if run.config else id(run)):
        parts = _split_conflicts(alike)
        groups += [_without_copies(part, len(parts) > 1 or not alike[0].config) for part in parts]
    return groups


def notes_across(groups: Sequence[Group]) -> list[str]:
    """What makes the groups harder to compare than their settings show."""
    seeds = {tuple(sorted(run.config["seed"] for run in x.runs)) for x in groups if x.runs[0].config}
    notes = []
    if len(seeds) > 1:
        notes.append(
            f"the seeds are not the same for all: {' or '.join(str(list(x)) for x in sorted(seeds))}"
        )
    runs = [run for group in groups for run in group.runs if run.config]
    partitioned = [run for run in runs if "partition" in run.config]
    if len({bool(run.config.get("test", {}).get("per_client")) for run in partitioned}) > 1:
        notes.append("only some have `test.per_client`, as personal models do, so their test data differs")
    for alike in _classes(runs, lambda run: [run.config.get(key) for key in _KEYS_OF_DATA]):
        if other := next((run for run in alike if run._record["data"] != alike[0]._record["data"]), None):
            return [*notes, f"{alike[0]._name} and {other._name} have other data: it has changed"]
    return notes


def _classes(runs: Sequence[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    """As grouping by a dict does, for keys that have no hash."""
    keys: list[Any] = []
    classes: list[list[Run]] = []
    for run in runs:
        if (found := key(run)) not in keys:
            keys.append(found)
            classes.append([])
        classes[keys.index(found)].append(run)
    return classes


def _by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    return _classes(runs, lambda run: run.config.get("seed"))


def _split_conflicts(runs: list[Run]) -> list[list[Run]]:
    """One seed with two results means that the code or the data changed, so each sweep stands alone."""

    def has_conflict(runs: Sequence[Run]) -> bool:
        return any(not _agree(same[0], other) for same in _by_seed(runs) for other in same[1:])

    if not has_conflict(runs):
        return [runs]
    sweeps = _classes(runs, lambda run: run.folder and run.folder.resolve().parent)
    return [
        part for sweep in sweeps for part in ([[run] for run in sweep] if has_conflict(sweep) else [sweep])
    ]


def _agree(first: Run, second: Run) -> bool:
    """Whether they have the same data, and the same metrics in the rounds that both have reached."""
    names = [name for name in first.metrics if name in second.metrics]
    pairs = [
        (first.metrics[name], second.metrics[name])
        for name in names
        if not any(mark in name for mark in _NOT_REPRODUCIBLE)
    ]
    return first._record["data"] == second._record["data"] and all(
        np.array_equal(a[: len(b)], b[: len(a)], equal_nan=True) for a, b in pairs
    )


def _without_copies(runs: Sequence[Run], is_ambiguous: bool) -> Group:
    def completeness(run: Run) -> tuple[Any, ...]:
        return run.status != "unfinished", run._last_round, len(run._record)

    kept = [max(same, key=completeness) for same in _by_seed(runs)]
    return Group(kept, [run for run in runs if run not in kept], is_ambiguous)


def _why_left_out(run: Run) -> str:
    if run.status == "diverged":
        return "has diverged"
    if run.config and len(run.metrics.get(ROUND, ())) <= run._last_round > 0:
        return f"has lost rows of its {METRICS}"
    total = f" of {run.config['rounds']}" if run.config else ""
    return f"is unfinished, at round {run._last_round}{total}"


def _differences(tables: Sequence[dict[str, str]]) -> str:
    """The names whose values are not the same in all."""
    names = dict.fromkeys(name for table in tables for name in table)
    return ", ".join(name for name in names if len({table.get(name) for table in tables}) > 1)
