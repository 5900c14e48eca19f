"""The names of the files in the folder of a run, and readers of its record and its tables."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.files import accessing
from fedtypes.program.release.tables import read_rows

RECORD, METRICS, CLIENTS = "run.json", "metrics.csv", "clients.csv"
CLIENT_METRICS, WEIGHTS = "client_metrics.csv", "weights.safetensors"
RECORD_VERSION = 1
# The first records of this version had only the former.
_REQUIRED, _OPTIONAL = (
    ("format_version", "versions", "data", "config"),
    ("files", "variants", "traffic", "result"),
)


def read_record(folder: Path) -> dict[str, Any] | None:
    """What `run.json` says of a run, or None if no run has begun here."""
    path = folder / RECORD
    if not path.exists():
        return None
    with accessing(path, "read"):
        content = path.read_bytes()
    try:
        record = dict(json.loads(content))
        if record["format_version"] != RECORD_VERSION:
            raise ValueError(f"its format has version {record['format_version']}, not {RECORD_VERSION}")
        return {name: record[name] for name in (*_REQUIRED, *(x for x in _OPTIONAL if x in record))}
    except (ValueError, TypeError, KeyError) as error:
        raise FedtypesValueError(
            f"cannot read {path}: {type(error).__name__}: {error}", Code.FORMAT
        ) from None


def read_numbers(path: Path) -> dict[str, np.ndarray]:
    """The columns of a CSV file that hold numbers. An empty cell is NaN."""
    names, rows = read_rows(path)
    columns = {}
    for name in names:
        with contextlib.suppress(ValueError):
            columns[name] = np.array([float(row.get(name) or "nan") for row in rows])
    return columns
