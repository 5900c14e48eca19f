"""The table of a paper: a row for each experiment, with the mean and the spread over its seeds."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from fedtypes.core.checks import check_choice, check_number, look_up
from fedtypes.core.errors import FedtypesValueError
from fedtypes.program.release.tables import render_rows
from fedtypes.simulation.experiments.results.formats import Grid, as_latex, as_markdown, as_text, one_line
from fedtypes.simulation.experiments.results.groups import Group, group_runs, notes_across
from fedtypes.simulation.experiments.results.labels import (
    Label,
    label_groups,
    label_text,
    split_labels,
    value_text,
)
from fedtypes.simulation.experiments.results.measures import Measures, Missing, choose_metrics, is_cost
from fedtypes.simulation.experiments.results.runs import ROUND, Run, Source, load_runs

FORMATS = ("text", "markdown", "csv", "latex")
_TO_TARGET = ("rounds", "bytes")


@attrs.frozen(repr=False)
class ResultTable:
    """What `tabulate_runs` gives. It prints as text, and a notebook shows it as a table.

    Attributes:
        rows: A dict for each experiment, as `pandas.DataFrame` takes them: its settings, its number of
            `runs`, its `notes`, and for each column the mean, the `std` and the number `n` of runs in them.
        notes: Which runs were left out and why, and whatever else makes a mean doubtful.
    """

    rows: list[dict[str, Any]]
    notes: list[str]
    _grid: Grid

    def render(self, format: str = "text") -> str:
        """As "text", "markdown", "latex", or "csv", which has the `rows` with all their digits."""
        if check_choice(format, FORMATS, "format") == "csv":
            lines = [self.rows[0], *(row.values() for row in self.rows)]
            cells = ([one_line(x) if isinstance(x, str) else x for x in line] for line in lines)
            return "\n".join(render_rows(cells).decode().splitlines())
        return {"text": as_text, "markdown": as_markdown, "latex": as_latex}[format](self._grid)

    def __repr__(self) -> str:
        return self.render()

    def _repr_markdown_(self) -> str:
        return self.render("markdown")


def tabulate_runs(
    folders: Source | Iterable[Source],
    *,
    metrics: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    target: float | None = None,
    by: str | None = None,
    mode: str = "auto",
) -> ResultTable:
    """The mean and the sample standard deviation over seeds, of `Run`s or of the runs in these folders.

    Unfinished and diverged runs and copies are left out, and the table says so. Runs that differ in any
    setting but `seed` have rows of their own.

    Args:
        metrics: Columns of `metrics.csv`. By default the test accuracy, or else the test loss.
        columns: Any of "last" (the model that a run ended with), "best" (its best round), "worst" (the mean
            of the worst tenth of the clients, at the end), and "rounds" and "bytes" to the target. By
            default, all that are known. The last three are for the first metric.
        target: A value of the first metric.
        by: A setting, a section or an axis of variants. Each of its values gets columns in place of rows.
        mode: Whether the first metric is best at its "min" or its "max". "auto" minimises a name that holds
            "loss", "error", "perplexity" or "epsilon", as is done for the other metrics.
    """
    runs = load_runs(folders)
    names = choose_metrics(runs, metrics)[: None if metrics else 1]
    wanted = [columns] if isinstance(columns, str) else list(columns)
    if not wanted:
        has_clients = any(names[0] in run.client_metrics for run in runs)
        wanted = ["last", "best", *["worst"] * has_clients, *_TO_TARGET * (target is not None)]
    if target is None and (needing := [name for name in wanted if name in _TO_TARGET]):
        raise FedtypesValueError(f"the column {needing[0]!r} needs a target")
    first = Measures(names[0], _sign(names[0], mode), _checked_target(names[0], target))
    measures = [first, *(Measures(name, _sign(name, "auto")) for name in names[1:])]
    shown = _columns(measures, wanted)
    groups = group_runs(runs)
    rows = [_row(group, label, shown, measures) for group, label in zip(groups, label_groups(groups))]
    notes = _notes(rows) + notes_across(groups)
    grid = _grid(rows, split_labels(groups, by), shown, _caption(measures), notes)
    keys = dict.fromkeys(key for row in rows for key in row.label)
    return ResultTable([row.as_dict(keys, shown) for row in rows], notes, grid)


def _sign(metric: str, mode: str) -> int:
    return look_up({"auto": -1 if is_cost(metric) else 1, "min": -1, "max": 1}, mode, "mode")


def _is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "success_rate"))


def _checked_target(metric: str, target: float | None) -> float | None:
    if target is not None and check_number("target", target) > 1 and _is_share(metric):
        message = f"{metric} is at most 1, so it cannot reach {target:g}"
        raise FedtypesValueError(message, hint=f"for {target:g}%, write {target / 100:g}")
    return target


def _caption(measures: Sequence[Measures]) -> str:
    names = ", ".join(each.metric + " in %" * _is_share(each.metric) for each in measures)
    metric, target = measures[0].metric, measures[0].target
    goal = "" if target is None else f" The target is {target * (100 if _is_share(metric) else 1):g}."
    return f"{names}: mean ± standard deviation over seeds.{goal}"


@attrs.frozen
class _Column:
    heading: str
    measure: Callable[[Run], float]
    write: Callable[[float, float], str]
    """Gives a number in words, given also the mean that it stands beside."""


def _columns(measures: Sequence[Measures], wanted: Sequence[str]) -> list[_Column]:
    columns = []
    for each in measures:
        for name in dict.fromkeys(wanted):
            if each is measures[0] or name in ("last", "best"):
                score = _percent if _is_share(each.metric) else _number
                write = {"rounds": _count, "bytes": _size}.get(name, score)
                prefix = f"{each.metric} " * (len(measures) > 1)
                found = look_up(each.by_column(), name, "column")
                columns += [_Column(prefix + heading, measure, write) for heading, measure in found.items()]
    return columns


def _percent(value: float, mean: float) -> str:
    return f"{100 * value:.2f}"


def _count(value: float, mean: float) -> str:
    return f"{value:.1f}"


def _number(value: float, mean: float) -> str:
    """With the decimals that give the mean four digits."""
    magnitude = math.floor(math.log10(abs(mean))) if mean else 0
    return f"{value:.{max(0, 3 - magnitude)}f}" if -5 < magnitude < 7 else f"{value:.3e}"


def _size(value: float, mean: float) -> str:
    power = min(int(math.log10(max(mean, 1))) // 3, 4)
    return f"{value / 1000**power:.{2 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


@attrs.frozen
class _Cell:
    mean: float | None
    std: float | None
    count: int
    text: str


@attrs.frozen
class _Row:
    label: Label
    runs: int
    cells: list[_Cell]
    notes: list[str]

    def as_dict(self, keys: Iterable[str], columns: Sequence[_Column]) -> dict[str, Any]:
        row = {key: _plain(self.label.get(key)) for key in keys} | {"runs": self.runs}
        for column, cell in zip(columns, self.cells):
            name = column.heading
            row |= {name: cell.mean, f"{name} std": cell.std, f"{name} n": cell.count}
        return row | {"notes": "; ".join(self.notes)}


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else str(value_text(value))


def _row(group: Group, label: Label, columns: Sequence[_Column], measures: Sequence[Measures]) -> _Row:
    cells, lacking = [], dict[str, dict[Run, None]]()
    for column in columns:
        values: list[float] = []
        words: list[str] = [run.status for run in group.runs if run.status != "finished"]
        for run in group.finished:
            try:
                values.append(column.measure(run))
            except Missing as missing:
                words.append(missing.word)
                lacking.setdefault(missing.reason, {})[run] = None
        cells.append(_cell(values, words, column.write))
    notes = group.notes() + [_of_seeds(list(runs), group) + reason for reason, runs in lacking.items()]
    if any(column.heading.endswith("last") for column in columns):
        for run, each in itertools.product(group.finished, measures):
            notes += [_of_seeds([run], group) + note] if (note := _not_last(run, each)) else []
    return _Row(label, len(group.runs), cells, list(dict.fromkeys(notes)))


def _of_seeds(runs: Sequence[Run], group: Group) -> str:
    """How a note starts that is about these runs of a group."""
    if len(runs) == len(group.runs):
        return ""
    return f"with seed {' and '.join(str(run.config['seed']) for run in runs)}, "


def _cell(values: Sequence[float], words: Sequence[str], write: Callable[[float, float], str]) -> _Cell:
    """`words` has one for each run that gave no value."""
    if not values:
        return _Cell(None, None, 0, ", ".join(dict.fromkeys(words)))
    mean, std = statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
    text = write(mean, mean) if std is None else f"{write(mean, mean).split()[0]} ± {write(std, mean)}"
    share = f" ({len(values)} of {len(values) + len(words)})" if words else ""
    return _Cell(mean, std, len(values), text + share)


def _not_last(run: Run, measures: Measures) -> str | None:
    """A note if the value under `last` is that of an earlier round."""
    if measures.metric not in run.metrics or ROUND not in run.final:
        return None
    rounds, is_final = run.metrics[ROUND], measures.is_final(run)
    try:
        found = int(run.final[ROUND] if is_final else rounds[measures.rows_up_to_the_end(run)[-1]])
    except Missing:
        return None
    why = "which early stopping restored" if is_final else f"since no later one has {measures.metric}"
    return None if found == run._last_round else f"the last value is that of round {found}, {why}"


def _notes(rows: Sequence[_Row]) -> list[str]:
    """Each once, after the rows that it is about, unless that is all of them."""
    about: dict[str, list[str]] = {}
    for row in rows:
        for note in row.notes:
            about.setdefault(note, []).append(label_text(row.label))
    return [
        note if len(names) == len(rows) else f"{'; '.join(names)}: {note}" for note, names in about.items()
    ]


def _grid(
    rows: Sequence[_Row],
    splits: Sequence[tuple[str, Label]],
    columns: Sequence[_Column],
    caption: str,
    notes: list[str],
) -> Grid:
    """Rows whose labels differ only in `by` stand side by side."""
    keys = list(dict.fromkeys(key for _, label in splits for key in label))
    titles = list(dict.fromkeys(title for title, _ in splits))
    lines: dict[tuple[str, ...], dict[str, _Row]] = {}
    for row, (title, label) in zip(rows, splits):
        lines.setdefault(tuple(value_text(label.get(key, "")) for key in keys), {})[title] = row
    headings = [
        title if title and len(columns) == 1 else ": ".join(filter(None, (title, column.heading)))
        for title in titles
        for column in columns
    ]
    if titles != [""] and len(columns) == 1:
        caption = f"{columns[0].heading.capitalize()} of {caption}"
    body = [
        [
            *names,
            " or ".join(dict.fromkeys(str(row.runs) for row in line.values())),
            *(
                line[title].cells[i].text if title in line else ""
                for title in titles
                for i in range(len(columns))
            ),
        ]
        for names, line in lines.items()
    ]
    return Grid(caption, [[*keys, "runs", *headings], *body], len(keys), notes)
