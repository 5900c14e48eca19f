"""A run as it can be looked at afterwards."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np

from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError, FedtypesValueError
from fedtypes.program.release.tables import read_rows
from fedtypes.simulation.experiments.config.imports import IMPORT_PATH
from fedtypes.simulation.experiments.config.keys import flatten
from fedtypes.simulation.experiments.config.sections import resolve_config
from fedtypes.simulation.experiments.config.toml import Table
from fedtypes.simulation.experiments.records import (
    CLIENT_METRICS,
    METRICS,
    RECORD,
    WEIGHTS,
    read_numbers,
    read_record,
)
from fedtypes.simulation.training.divergence import has_diverged
from fedtypes.simulation.training.stopping import EarlyStopping, Streak

ROUND, BYTES_UP, BYTES_DOWN = "round_number", "bytes_up", "bytes_down"
Columns = dict[str, np.ndarray]


@attrs.frozen(eq=False, kw_only=True, repr=False)
class Run:
    """What one run has measured. `run_experiment` and `load_runs` make these.

    Attributes:
        folder: None if nothing was written.
        config: Its settings with their defaults. It is empty for a folder that a config did not make.
        variants: The name of its variant on each axis of `[variants]`.
        status: "finished" (also by early stopping or at its privacy budget), "unfinished" or "diverged".
        metrics: An array for each number in `metrics.csv`, with NaN in the rounds that lack it. `bytes_up`
            and `bytes_down` are running totals for the clients whose uploads arrived, as
            `ft.analyze_traffic` counts them, without the frozen weights that are sent once.
        final: The metrics of the model that the run ended with, which early stopping may have restored.
        client_metrics: That model's scores on each client's test data, beside `client_id`. It is empty if
            the test data does not belong to clients.
    """

    folder: Path | None
    config: Table
    variants: dict[str, str]
    status: Literal["finished", "unfinished", "diverged"]
    metrics: Columns
    final: dict[str, float]
    client_metrics: Columns
    _record: Table

    def __repr__(self) -> str:
        return f"<Run {self._name}: {self.status} at round {self._last_round}>"

    @property
    def _name(self) -> str:
        """What messages call it."""
        if self.folder is not None:
            return str(self.folder)
        return ", ".join([*self.variants.values(), f"seed {self.config['seed']}"])

    @property
    def _last_round(self) -> int:
        return int(np.nan_to_num(self.metrics.get(ROUND, ())).max(initial=0))


Source = str | PathLike[str] | Run


def load_runs(folders: Source | Iterable[Source]) -> list[Run]:
    """The runs in these folders or in their subfolders, each once. It runs none of a config's code."""
    given = [folders] if isinstance(folders, str) or not isinstance(folders, Iterable) else folders
    found: dict[Any, Run] = {}
    for source in given:
        for run in [source] if isinstance(source, Run) else _runs_below(source):
            found.setdefault(id(run) if run.folder is None else run.folder.resolve(), run)
    if not found:
        raise FedtypesValueError("there are no runs to load")
    return list(found.values())


def _runs_below(source: Any) -> list[Run]:
    if not isinstance(source, str | PathLike):
        raise FedtypesTypeError(f"expected a folder or a `Run`, found {describe(source)}")
    top = Path(source).expanduser()
    paths = [top / name for name in (METRICS, RECORD) if (top / name).is_file()]
    paths = paths or [*top.rglob(METRICS), *top.rglob(RECORD)]
    if not paths:
        raise FedtypesValueError(f"{top} holds no {METRICS}", hint="give a folder of `fedtypes run --out`")
    return sorted(map(read_run, {path.parent for path in paths}), key=_order_in_sweep)


def _order_in_sweep(run: Run) -> tuple[Any, ...]:
    """Variants come as the config lists them, and numbers by their size."""
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", run._name)
    positions = [variant["position"] for variant in run._record.get("variants", [])]
    return positions, [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)], pieces


def read_run(folder: Path) -> Run:
    """The run in just this folder."""
    record = read_record(folder) or {}
    metrics = read_numbers(folder / METRICS) if (folder / METRICS).exists() else {}
    if record and ROUND not in metrics and (folder / METRICS).exists() and read_rows(folder / METRICS)[1]:
        hint = "if a spreadsheet has saved it, save it again with commas between cells and points in numbers"
        raise FedtypesValueError(f"{folder / METRICS} has no column {ROUND!r}", Code.FORMAT, hint=hint)
    clients: Columns = {}
    if (path := folder / CLIENT_METRICS).exists():
        ids = [_without_apostrophe(row.get("client_id", "")) for row in read_rows(path)[1]]
        clients = read_numbers(path) | {"client_id": np.array(ids)}
    try:
        return make_run(folder, record, metrics, clients)
    except (TypeError, KeyError, AttributeError) as error:
        raise FedtypesValueError(f"{folder / RECORD} is damaged: {error!r}", Code.FORMAT) from error


def _without_apostrophe(cell: str) -> str:
    """Undoes what keeps a spreadsheet from taking an id for a number or a formula."""
    return re.sub(r"^'(?=[\s\d.=+@＝＋－＠-])", "", cell)


def make_run(folder: Path | None, record: Table, metrics: Columns, clients: Columns) -> Run:
    """From the contents of a run's files."""
    config = _with_new_defaults(record.get("config", {}))
    rounds = metrics.get(ROUND, np.zeros(0))
    result = record.get("result") if "traffic" in record else _infer_result(folder, record, metrics)
    if config and result and not _has_diverged(result) and len(rounds) != result["last_round"] + 1:
        result = None  # It is being done again from an earlier checkpoint, or rows were lost.
    final = {}
    if result is not None:
        (rows,) = np.nonzero(rounds == result["model_round"])
        final = _row(metrics, rows[-1] if len(rows) else -1)
        final |= {name: math.nan if x is None else x for name, x in result["scores"].items()}
    return Run(
        folder=folder,
        config=config,
        variants={variant["axis"]: variant["name"] for variant in record.get("variants", [])},
        status="unfinished" if result is None else "diverged" if _has_diverged(result) else "finished",
        metrics=metrics | _bytes(record.get("traffic"), metrics),
        final=final,
        client_metrics={} if result is None else clients,
        record=record,
    )


def _has_diverged(result: Table) -> bool:
    """In training, or so that the test loss is not finite."""
    return bool(result["diverged"]) or result["scores"].get("test/loss", 0) is None


def _with_new_defaults(config: Table) -> Table:
    """So that a key which came after a run was made does not set it apart from later ones."""
    if config and not any(IMPORT_PATH.search(str(value)) for _, value in flatten(config)):
        with contextlib.suppress(FedtypesError):
            return resolve_config(config).as_table()
    return dict(config)


def _row(metrics: Columns, index: int) -> dict[str, float]:
    cells = {name: float(column[index]) for name, column in metrics.items() if len(column)}
    return {name: cell for name, cell in cells.items() if not math.isnan(cell)}


def _rows(metrics: Columns) -> Iterator[dict[str, float]]:
    return (_row(metrics, index) for index in range(max(map(len, metrics.values()), default=0)))


def _infer_result(folder: Path | None, record: Table, metrics: Columns) -> Table | None:
    """How a run has ended, for a folder that does not say: one of fedtypes 0.1, or of a user's own loop."""
    rows, config = list(_rows(metrics)), record.get("config", {})
    if not rows:
        return None
    last = int(rows[-1].get(ROUND, 0))
    lacks_loss = "test/num_examples" in rows[-1] and not math.isfinite(rows[-1].get("test/loss", math.nan))
    diverged = has_diverged(rows[-1]) or lacks_loss
    has_stopped, model_round = _replay_early_stopping(config.get("early_stopping"), rows)
    if config:
        has_budget = "target_epsilon" in config.get("privacy", {})
        has_ended = last == config["rounds"] or has_stopped or diverged or has_budget
        if not (has_ended and folder is not None and (folder / WEIGHTS).exists()):
            return None
    return {"last_round": last, "model_round": model_round or last, "diverged": diverged, "scores": {}}


def _replay_early_stopping(section: Table | None, rows: list[dict[str, float]]) -> tuple[bool, int | None]:
    """Whether the rule has ended the run, and the round that it has restored."""
    if section is None:
        return False, None
    rule, streak, best_round = EarlyStopping(**section), Streak(), None
    for row in rows[1:]:
        before, streak = streak, rule._advance(streak, row, is_complete=False)
        if streak.best < before.best and rule.restore_best_weights:
            best_round = int(row[ROUND])
    return streak.waited >= rule.patience, best_round


def _bytes(traffic: Mapping[str, Any] | None, metrics: Columns) -> Columns:
    if traffic is None or None in traffic.values() or not {ROUND, "uploads"} <= metrics.keys():
        return {}
    # Between peers, each message is one client's upload and another's download.
    between_peers = np.cumsum([0, *traffic["between_peers"]])
    so_far = between_peers[np.minimum(metrics[ROUND], len(between_peers) - 1).astype(int)]
    return {
        BYTES_UP: metrics["uploads"] * traffic["upload"] + so_far,
        BYTES_DOWN: metrics["uploads"] * traffic["download"] + so_far,
    }
