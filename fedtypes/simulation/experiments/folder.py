"""The folder of a run: what it holds, and who may write to it."""

import contextlib
import importlib.metadata
import json
import platform
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

import fedtypes
from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.core.files import accessing, write_atomically
from fedtypes.core.spans import is_installed, is_library
from fedtypes.program.release.tables import read_rows, write_rows
from fedtypes.simulation.data.census import count_labels, fingerprint, sizes_of
from fedtypes.simulation.experiments.config.imports import IMPORT_PATH
from fedtypes.simulation.experiments.config.keys import flatten
from fedtypes.simulation.experiments.config.sections import Config, resolve_config
from fedtypes.simulation.experiments.config.sweeps import Trial
from fedtypes.simulation.experiments.config.toml import Table, inline, to_toml
from fedtypes.simulation.experiments.population import Population
from fedtypes.simulation.experiments.records import (
    CLIENT_METRICS,
    CLIENTS,
    METRICS,
    RECORD,
    RECORD_VERSION,
    WEIGHTS,
    read_record,
)

CONFIG, SCHEMA, CHECKPOINTS = "config.toml", "schema.json", "checkpoints"
_LARGEST_CHECKED_FILE = 1 << 28
_PACKAGES = ("numpy", "numba", "llvmlite")
_ELSEWHERE = "choose another folder with --out, or remove this one"


@contextlib.contextmanager
def claim(folder: Path, config: Config) -> Iterator[None]:
    """Keeps other processes out of `folder`, which must be new, or hold a run that `config` continues."""
    with accessing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("ab")
    with lock:
        if not _try_lock(lock):
            raise FedtypesValueError(f"another process is running in {folder}", Code.STORAGE)
        record = read_record(folder)
        if record is not None and _has_no_results(folder):  # So a config that failed at once can be mended.
            with accessing(folder):
                for name in (CONFIG, METRICS, CLIENTS, SCHEMA, RECORD):
                    (folder / name).unlink(missing_ok=True)
        elif record is not None:
            _check_continues(resolve_config(record["config"]), config, folder)
        elif taken := [
            x
            for x in (CONFIG, METRICS, CLIENTS, CLIENT_METRICS, SCHEMA, CHECKPOINTS, WEIGHTS)
            if (folder / x).exists()
        ]:
            raise FedtypesValueError(
                f"{folder} is no run's folder, and has {taken[0]}", Code.STORAGE, hint=_ELSEWHERE
            )
        yield


def _has_no_results(folder: Path) -> bool:
    has_rows = (folder / METRICS).exists() and bool(read_rows(folder / METRICS)[1])
    return not (has_rows or (folder / CHECKPOINTS).exists() or (folder / WEIGHTS).exists())


def _try_lock(file: IO[bytes]) -> bool:
    """The system releases the lock when the process ends, however it ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        warn(f"cannot lock {file.name}, so a second process would not be refused: {error}", Code.UNPROTECTED)
    return True


def _check_continues(before: Config, now: Config, folder: Path) -> None:
    old, new = dict(flatten(before.as_table())), dict(flatten(now.as_table()))
    changes = {
        key: f"{key}: was {_shown(old, key)}, is now {_shown(new, key)}"
        for key in old | new
        if _shown(old, key) != _shown(new, key) and old.get(key) != new.get(key)
    }
    changes.pop("backend", None)  # Like the number of devices, it is no part of the experiment.
    is_calibrated = now.calibrates_noise()
    if now.rounds > before.rounds and not is_calibrated:
        del changes["rounds"]
    if changes:
        rule = (
            "its noise is calibrated to its rounds" if is_calibrated else "only more rounds can be asked for"
        )
        message = f"{folder} holds a run with another config, and {rule}"
        raise FedtypesValueError(message, Code.CONFIG, details=list(changes.values()), hint=_ELSEWHERE)


def _shown(settings: dict[str, Any], key: str) -> str:
    return inline(settings[key]) if key in settings else "not set"


def new_record(trial: Trial, population: Population) -> Table:
    """What `run.json` holds of a run that is about to start."""
    return {
        "format_version": RECORD_VERSION,
        "versions": [_versions()],
        "data": [fingerprint(population.train), fingerprint(population.test)],
        "config": trial.config.as_table(),
        "files": _checksums(trial.config),
        "variants": [variant.as_record() for variant in trial.variants],
    }


def describe_run(folder: Path, new: Table, population: Population) -> Table:
    """Writes the record, the config and the facts of the data, and gives the record as it is then."""
    old = read_record(folder)
    record = new if old is None else _continued(old, new, folder)
    _write_record(folder, record)
    write_atomically(folder / CONFIG, to_toml(record["config"]).encode())
    if population.schema is not None:
        write_atomically(folder / SCHEMA, population.schema.to_json().encode())
    if (sizes := sizes_of(population.train)) is not None and not (folder / CLIENTS).exists():
        counts = count_labels(population.train)
        table = sizes[:, None] if counts is None else np.column_stack([sizes, counts])
        header = ["client_id", "examples", *(f"label_{label}" for label in range(table.shape[1] - 1))]
        rows = ([client_id, *row] for client_id, row in zip(population.train.client_ids, table.tolist()))
        write_rows(folder / CLIENTS, [header, *rows])
    return record


def _continued(old: Table, new: Table, folder: Path) -> Table:
    if old["data"] != new["data"]:
        raise FedtypesValueError(
            f"the data has changed since the run in {folder} began", Code.DATA, hint=_ELSEWHERE
        )
    checksums = (new | old)["files"]
    record: Table = new | {"versions": old["versions"], "files": checksums}
    if old["versions"][-1:] != new["versions"]:
        warn("this run goes on with other versions of software, so its bits may differ", Code.INCOMPLETE)
        record["versions"] = old["versions"] + new["versions"]
    if changed := [name for name, checksum in new["files"].items() if checksums.get(name) != checksum]:
        message = (
            f"{', '.join(changed)} has changed since the run in {folder} began, and its rounds so far stay"
        )
        warn(message, Code.INCOMPLETE, hint=_ELSEWHERE)
    record["variants"] = new["variants"] or old.get("variants", [])  # Its own config.toml names none.
    if "result" in old and old["config"]["rounds"] == new["config"]["rounds"]:
        record["result"] = old["result"]
    return record


def record_result(folder: Path, record: Table, clients: dict[str, np.ndarray]) -> None:
    """The record comes last, since its `result` tells that all else is there."""
    if clients:
        write_rows(folder / CLIENT_METRICS, [list(clients), *zip(*(x.tolist() for x in clients.values()))])
    _write_record(folder, record)


def _write_record(folder: Path, record: Table) -> None:
    write_atomically(folder / RECORD, json.dumps(record, indent=2).encode() + b"\n")


def _checksums(config: Config) -> dict[str, str]:
    """Of the data's files and the user's modules that a config names, so that a table notices an edit."""
    paths = [Path(x) for x in (config.data.get("path"), config.test.get("path")) if isinstance(x, str)]
    for _, value in flatten(config.as_table()):
        if isinstance(value, str) and IMPORT_PATH.fullmatch(value):
            file = getattr(sys.modules.get(value.partition(":")[0]), "__file__", None)
            paths += [Path(file)] if file and not is_library(file) and not is_installed(file) else []
    checksums = {}
    for path in dict.fromkeys(paths):
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size <= _LARGEST_CHECKED_FILE:
                checksums[path.name] = f"{zlib.crc32(path.read_bytes()):08x}"
    return checksums


def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"fedtypes": fedtypes.__version__, "python": platform.python_version(), **packages}
