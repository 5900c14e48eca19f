"""The curves of several runs in one figure, with a picture of their data."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedtypes.core.checks import look_up
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.simulation.clock.timeline import VIRTUAL_TIME
from fedtypes.simulation.training.results import CLIENTS, METRICS, flatten, read_numbers, read_record
from fedtypes.simulation.training.rounds import WALL_CLOCK

_AXES = {"round": "round_number", "time": WALL_CLOCK, "virtual_time": VIRTUAL_TIME}
_USUAL_METRICS = ("test/accuracy", "evaluation/accuracy", "test/loss", "evaluation/loss", "train/loss")
_COLUMNS = 3
_MOST_CLIENTS = 100
_LONGEST_LABEL = 70


@attrs.frozen(eq=False)
class _Run:
    folder: Path
    settings: dict[str, Any]
    columns: dict[str, np.ndarray]

    @staticmethod
    def read(folder: Path) -> _Run:
        """A folder that `fedtypes run` did not make has no config, and is like no other."""
        record = read_record(folder)
        settings = {"folder": str(folder)} if record is None else dict(flatten(record["config"]))
        columns = read_numbers(folder / METRICS)
        return _Run(folder, {k: v for k, v in settings.items() if k != "seed"}, columns)

    def curve(self, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
        if x not in self.columns or y not in self.columns:
            return np.zeros(0), np.zeros(0)
        known = np.isfinite(self.columns[x]) & np.isfinite(self.columns[y])
        return self.columns[x][known], self.columns[y][known]


def plot_runs(folders: Iterable[str | PathLike[str]], *, x: str = "round", y: Sequence[str] = ()) -> Any:
    """A matplotlib figure of the runs in these folders, or in their subfolders. Needs the extra `plot`.

    Runs that differ only in seed share one curve: their mean, in a band of one standard deviation.

    Args:
        x: "round", "time", "virtual_time", "epochs", "uploads", or any other column of `metrics.csv`.
        y: The columns to draw. By default, accuracy and losses.
    """
    matplotlib, figures = require("matplotlib", "plot"), require("matplotlib.figure", "plot")
    runs = [
        _Run.read(folder)
        for folder in _find_runs([folders] if isinstance(folders, str | PathLike) else folders)
    ]
    known = {name: name for run in runs for name in run.columns}
    column = look_up(known | _AXES, x, "axis")
    metrics = [look_up(known, name, "metric") for name in ([y] if isinstance(y, str) else y)]
    metrics = metrics or [name for name in _USUAL_METRICS if name in known]
    if not metrics:
        raise FedtypesValueError(
            "these runs have no loss or accuracy", hint=f"choose from {', '.join(known)}"
        )
    groups = _groups(runs)
    pictures = _pictures(groups)
    width = min(len(metrics), _COLUMNS)
    heights = [3.4] * -(-len(metrics) // width) + [2.4] * len(pictures)
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = figures.Figure(
            (max(8, 4.3 * width), sum(heights) + 0.25 * len(groups)), layout="constrained"
        )
        grid = figure.add_gridspec(len(heights), width, height_ratios=heights)
        for index, metric in enumerate(metrics):
            lines = _draw_curves(
                figure.add_subplot(grid[divmod(index, width)]), groups.values(), column, metric
            )
        for row, (title, counts) in enumerate(pictures.items(), len(heights) - len(pictures)):
            _draw_labels(figure.add_subplot(grid[row, :]), counts, title)
        labels = [
            name + (f" ({len(group)} runs)" if len(group) > 1 else "") for name, group in groups.items()
        ]
        figure.legend(lines, labels, loc="outside upper center", frameon=False)
    return figure


def _find_runs(folders: Iterable[str | PathLike[str]]) -> list[Path]:
    found: list[Path] = []
    for folder in map(Path, folders):
        paths = [folder / METRICS] if (folder / METRICS).is_file() else sorted(folder.rglob(METRICS))
        if not paths:
            raise FedtypesValueError(
                f"{folder} holds no {METRICS}", hint="give a folder of `fedtypes run --out`"
            )
        found += [path.parent for path in paths]
    if not found:
        raise FedtypesValueError("there are no runs to plot")
    return list({folder.resolve(): folder for folder in found}.values())


def _groups(runs: Sequence[_Run]) -> dict[str, list[_Run]]:
    """Runs with the same settings, named by what tells them from the others, or else by their folder."""
    by_settings: dict[str, list[_Run]] = {}
    for run in runs:
        by_settings.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    groups = list(by_settings.values())
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [
        key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)
    ]
    names = [", ".join(f"{k}={g[0].settings[k]}" for k in differing if k in g[0].settings) for g in groups]
    if "folder" in keys or not all(0 < len(name) <= _LONGEST_LABEL for name in names):
        names = [_folder_label(group) for group in groups]
    if len(set(names)) < len(names):
        names = [str(group[0].folder) for group in groups]
    return dict(zip(names, groups))


def _folder_label(group: Sequence[_Run]) -> str:
    """Where the runs are: the last of the folders that they have in common."""
    return Path(os.path.commonpath([run.folder.resolve() for run in group])).name


def _mean_and_spread(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, ...]:
    """At the points of the longest curve, over the curves that reach each point."""
    curves = [curve for curve in curves if len(curve[0])]
    if not curves:
        return np.zeros(0), np.zeros(0), np.zeros(0)
    points, values = max(curves, key=lambda curve: curve[0][-1])
    others = [
        np.interp(points, *curve, left=np.nan, right=np.nan) for curve in curves if curve[0] is not points
    ]
    return points, np.nanmean([values, *others], axis=0), np.nanstd([values, *others], axis=0)


def _draw_curves(axes: Any, groups: Iterable[Sequence[_Run]], x: str, y: str) -> list[Any]:
    lines = []
    for index, group in enumerate(groups):
        points, mean, spread = _mean_and_spread([run.curve(x, y) for run in group])
        style = {"linestyle": ("-", "--", ":")[index // 10 % 3], "marker": "o" if len(points) == 1 else None}
        lines += axes.plot(points, mean, color=f"C{index}", **style)
        axes.fill_between(points, mean - spread, mean + spread, color=f"C{index}", alpha=0.2, linewidth=0)
    axes.set(title=y.replace("/", " "), xlabel=x.removesuffix("_number").replace("_", " "))
    axes.locator_params("x", integer=x != WALL_CLOCK)
    axes.grid(alpha=0.3)
    return lines


def _pictures(groups: dict[str, list[_Run]]) -> dict[str, np.ndarray]:
    """The label counts, by label and client, of the first few different ways in which the data is divided."""
    pictures: dict[str, np.ndarray] = {}
    for name, (run, *_) in groups.items():
        columns = read_numbers(run.folder / CLIENTS) if (run.folder / CLIENTS).is_file() else {}
        counts = np.array([column for key, column in columns.items() if key.startswith("label_")])
        if counts.size and not any(np.array_equal(counts, other) for other in pictures.values()):
            pictures[name] = counts
        if len(pictures) == _COLUMNS:
            break
    title = "examples by client and label"
    return {f"{title}: {name}" if len(pictures) > 1 else title: counts for name, counts in pictures.items()}


def _draw_labels(axes: Any, counts: np.ndarray, title: str) -> None:
    image = axes.imshow(
        counts[:, :_MOST_CLIENTS], aspect="auto", cmap="Blues", vmin=0, interpolation="nearest"
    )
    shown = f" (the first {_MOST_CLIENTS} of {counts.shape[1]:,})" if counts.shape[1] > _MOST_CLIENTS else ""
    axes.set(title=title, xlabel=f"client{shown}", ylabel="label")
    axes.locator_params(integer=True)
    axes.figure.colorbar(image, cax=axes.inset_axes([1.01, 0, 0.015, 1]))
