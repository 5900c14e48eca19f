"""Releases values to TensorBoard."""

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np

from fedtypes.core.checks import check_integer, check_path
from fedtypes.core.containers import tree_leaves
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.program.execution.references import materialize_value
from fedtypes.program.release.charts import Histogram, Point
from fedtypes.program.release.managers import ReleaseManager, named_leaves


class TensorBoardReleaseManager(ReleaseManager):
    """Writes numbers as scalars and arrays as histograms, with the integer key as the step. Text is left out.

    A release is on the disk when it returns.
    """

    def __init__(self, summary_dir: str | PathLike[str]) -> None:
        from fedtypes.program.release.events import EventLog  # tensorboardX is slow to import.

        self._log = EventLog(check_path("summary_dir", summary_dir))

    async def release(self, value: Any, key: int) -> None:
        key = check_integer("key", key)
        self._log.append(key, self._points(dict(named_leaves(await materialize_value(value))), key))

    async def rewind(self, key: int, count: int) -> None:
        self._log.truncate(key)

    def _points(self, leaves: Mapping[str, Any], key: int) -> Iterator[Point]:
        for name, leaf in leaves.items():
            array = _all_values(leaf) if isinstance(leaf, Dataset) else np.asarray(leaf)
            if array.dtype.kind in "biuf":
                yield Point(name or "value", key, Histogram.of_values(array) if array.ndim else float(array))


def _all_values(dataset: Dataset) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, tree_leaves(list(dataset)))])
