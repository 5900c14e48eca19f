"""The curves of several runs in one figure, with a picture of their data."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.checks import look_up
from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.core.extras import require
from fedtypes.simulation.clock.timeline import VIRTUAL_TIME
from fedtypes.simulation.experiments.records import CLIENTS, read_numbers
from fedtypes.simulation.experiments.results.formats import one_line
from fedtypes.simulation.experiments.results.groups import Group, group_runs, notes_across
from fedtypes.simulation.experiments.results.labels import label_text, split_labels
from fedtypes.simulation.experiments.results.measures import choose_metrics
from fedtypes.simulation.experiments.results.runs import BYTES_UP, ROUND, Run, Source, load_runs
from fedtypes.simulation.training.rounds import WALL_CLOCK

_AXES = {"round": ROUND, "time": WALL_CLOCK, "virtual_time": VIRTUAL_TIME, "bytes": BYTES_UP}
_COLUMNS = 3
_MOST_CLIENTS = 100
_CHARACTERS_PER_INCH = 12
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
Curve = tuple[np.ndarray, np.ndarray]


@attrs.frozen
class _Entry:
    """A group of runs, the title of its panel, and its name in the legend."""

    group: Group
    panel: str
    name: str


def plot_runs(
    folders: Source | Iterable[Source],
    *,
    x: str = "round",
    y: Sequence[str] = (),
    by: str | None = None,
    data: bool = True,
) -> Any:
    """A matplotlib figure of `Run`s, or of the runs in these folders or below. Needs the extra `plot`.

    Finished runs that differ only in seed share one curve: their mean, in a band of their standard deviation
    (with `ddof=0`). Thin lines show what is not averaged: unfinished and diverged runs, and the rounds that
    only some of the runs have.

    Args:
        x: "round", "time", "virtual_time", "epochs", "uploads", "bytes" (sent up), or any other column.
        y: The columns of `metrics.csv` to draw. By default, accuracy and losses.
        by: A setting, a section or an axis of variants. Each of its values gets a panel.
        data: Whether to draw each client's labels below the curves.
    """
    matplotlib, figures = require("matplotlib", "plot"), require("matplotlib.figure", "plot")
    runs = load_runs(folders)
    metrics, column = choose_metrics(runs, y), _choose_axis(runs, x)
    groups = group_runs(runs)
    entries = [
        _Entry(group, one_line(title), one_line(label_text(label)))
        for group, (title, label) in zip(groups, split_labels(groups, by))
    ]
    for entry in entries:
        for note in entry.group.notes() + _lacking(entry.group, column, metrics):
            warn(f"{', '.join(filter(None, (entry.name, entry.panel)))}: {note}", Code.INCOMPLETE)
    for note in notes_across(groups):
        warn(note, Code.INCOMPLETE)
    with matplotlib.rc_context(_STYLE):
        figure = figures.Figure(layout="constrained")
        _draw(figure, entries, column, metrics, _pictures(entries) if data else {})
    return figure


def _choose_axis(runs: Sequence[Run], x: str) -> str:
    known = {name: name for run in runs for name in run.metrics}
    column = look_up(known | _AXES, x, "axis")
    if column not in known:
        hints = {
            BYTES_UP: "if an earlier fedtypes made them, repeat `fedtypes run`, which trains no further",
            VIRTUAL_TIME: "only a run with a [clock] has it",
        }
        raise FedtypesValueError(f"these runs have no {x}", hint=hints.get(column))
    return column


def _lacking(group: Group, x: str, metrics: Sequence[str]) -> list[str]:
    """Notes of the runs that no panel shows."""
    unseen = [run for run in group.finished if not any(len(_curve(run, x, y)[0]) for y in metrics)]
    return [f"{run._name} is left out: it has no {metrics[0]} by {x}" for run in unseen]


def _draw(
    figure: Any, entries: Sequence[_Entry], x: str, metrics: Sequence[str], pictures: dict[str, np.ndarray]
) -> None:
    panels = list(dict.fromkeys(entry.panel for entry in entries))
    names = list(dict.fromkeys(entry.name for entry in entries))
    width = min(len(metrics), _COLUMNS) if panels == [""] else min(len(panels), _COLUMNS + 1)
    # With `by`, each metric starts a new row, so that its panels stand side by side and share their scale.
    cells_per_metric = 1 if panels == [""] else -(-len(panels) // width) * width
    rows = -(-len(metrics) * cells_per_metric // width)
    heights = [3.4 if panels == [""] else 2.8] * rows + [2.0] * len(pictures)
    grid = figure.add_gridspec(len(heights), width, height_ratios=heights)
    is_all_diverged = all(run.status == "diverged" for entry in entries for run in entry.group.runs)
    lines: dict[int, Any] = {}
    for number, metric in enumerate(metrics):
        shared = None
        for index, panel in enumerate(panels, number * cells_per_metric):
            axes = figure.add_subplot(grid[divmod(index, width)], sharey=shared)
            own = [entry for entry in entries if entry.panel == panel]
            lines |= _draw_curves(
                axes, {names.index(entry.name): entry.group for entry in own}, x, metric, is_all_diverged
            )
            words = metric.replace("/", " ")
            axes.set(title=panel or words, ylabel=words if panel and index % width == 0 else "")
            shared = shared or axes
    for row, (title, counts) in enumerate(pictures.items(), rows):
        _draw_labels(figure.add_subplot(grid[row, :]), counts, title)
    labels = [_legend_text(name, [e.group for e in entries if e.name == name]) for name in names]
    inches = max(8 if pictures or width > 1 else 5.5, 4.3 * width)
    across = max(1, min(len(names), int(inches * _CHARACTERS_PER_INCH) // (max(map(len, labels)) + 8)))
    figure.set_size_inches(inches, sum(heights) + 0.25 * -(-len(names) // across))
    if any(labels):
        handles = [lines[index] for index in range(len(names))]
        figure.legend(handles, labels, loc="outside upper center", ncols=across, frameon=False)


def _legend_text(name: str, groups: Sequence[Group]) -> str:
    """With the number of runs in each of its means, and of those that are in none."""
    counts = sorted({len(group.finished) for group in groups} - {0})
    others = collections.Counter(run.status for x in groups for run in x.runs if run.status != "finished")
    averaged = [f"{' or '.join(map(str, counts))} run{'s' * (counts != [1])}"] if counts else []
    words = averaged * (counts != [1] or bool(others)) + [f"{n} {status}" for status, n in others.items()]
    return f"{name} ({', '.join(words)})".strip() if words else name


def _curve(run: Run, x: str, y: str) -> Curve:
    if x not in run.metrics or y not in run.metrics:
        return np.zeros(0), np.zeros(0)
    known = np.isfinite(run.metrics[x]) & np.isfinite(run.metrics[y])
    return run.metrics[x][known], run.metrics[y][known]


def _mean_and_spread(curves: Sequence[Curve]) -> tuple[np.ndarray, ...]:
    """At those points of the shortest curve that all curves span."""
    if not curves:
        return np.zeros(0), np.zeros(0), np.zeros(0)
    points, values = min(curves, key=lambda curve: curve[0][-1])
    others = [
        np.interp(points, *other, left=np.nan, right=np.nan) for other in curves if other[0] is not points
    ]
    table = np.array([values, *others])
    is_spanned = ~np.isnan(table).any(axis=0)
    return points[is_spanned], table.mean(axis=0)[is_spanned], table.std(axis=0)[is_spanned]


def _draw_curves(
    axes: Any, groups: dict[int, Group], x: str, y: str, is_all_diverged: bool
) -> dict[int, Any]:
    """Takes the groups, and gives their lines, by their position in the legend."""
    lines, singles, diverged = {}, [], []
    for index, group in groups.items():
        curves = [curve for run in group.finished if len((curve := _curve(run, x, y))[0])]
        points, mean, spread = _mean_and_spread(curves)
        style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
        (lines[index],) = axes.plot(points, mean, marker="o" if len(points) == 1 else None, **style)
        axes.fill_between(points, mean - spread, mean + spread, color=f"C{index}", alpha=0.2, linewidth=0)
        end = points[-1] if len(points) else -np.inf
        singles += [(style, xs[xs >= end], ys[xs >= end]) for xs, ys in curves if xs[-1] > end]
        singles += [(style, *_curve(run, x, y)) for run in group.runs if run.status == "unfinished"]
        diverged += [(style, *_curve(run, x, y)) for run in group.runs if run.status == "diverged"]
    for style, xs, ys in singles:
        axes.plot(xs, ys, linewidth=0.6, **style)
    limits = axes.dataLim.intervaly.copy()
    for style, xs, ys in diverged:
        axes.plot(xs, ys, linewidth=0.6, **style)
    if not is_all_diverged:  # Or one loss of 1e30 would flatten all other curves.
        axes.dataLim.intervaly = limits
    axes.set(xlabel=x.removesuffix("_number").replace("_", " "))
    axes.locator_params("x", integer=x != WALL_CLOCK)
    axes.grid(alpha=0.3)
    return lines


def _pictures(entries: Sequence[_Entry]) -> dict[str, np.ndarray]:
    """The label counts, by label and client, of the first few different ways in which the data is divided."""
    pictures: dict[str, np.ndarray] = {}
    for entry in entries:
        folder = entry.group.runs[0].folder
        columns = read_numbers(folder / CLIENTS) if folder and (folder / CLIENTS).is_file() else {}
        counts = np.array([column for key, column in columns.items() if key.startswith("label_")])
        if counts.size and not any(np.array_equal(counts, other) for other in pictures.values()):
            is_new_panel = entry.panel and entry.panel not in pictures
            pictures[entry.panel if is_new_panel else ", ".join(filter(None, (entry.name, entry.panel)))] = (
                counts
            )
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
