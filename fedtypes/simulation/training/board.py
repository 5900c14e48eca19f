"""The TensorBoard page of a training run."""

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from fedtypes.program import TensorBoardReleaseManager
from fedtypes.program.release.charts import Histogram, Point
from fedtypes.simulation.clock.timeline import VIRTUAL_TIME
from fedtypes.simulation.data.census import count_labels, sizes_of
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.training.rounds import WALL_CLOCK

# The other axes for accuracy: a released total, the end of the tag, and a factor, since steps are integers.
_AXES = (
    (WALL_CLOCK, "by_wall_clock_time_ms", 1000),
    (VIRTUAL_TIME, "by_virtual_time_ms", 1000),
    ("epochs", "by_epochs_x1000", 1000),
    ("uploads", "by_uploads", 1),
)
_MOST_CLIENTS = 1000  # Each is an event, and TensorBoard draws only a sample of them.


class TrainingBoard(TensorBoardReleaseManager):
    """Adds to the curves by round: accuracy by time, epochs and uploads, and histograms of `client_data`.

    The accuracy's tag gains `_by_wall_clock_time_ms`, `_by_virtual_time_ms`, `_by_epochs_x1000` or
    `_by_uploads`. The histograms are `data/client_sizes`, and for the first 1,000 clients
    `data/labels_by_client` and `data/clients_by_label`, whose steps are the client and the label.
    """

    def __init__(self, summary_dir: str | PathLike[str], client_data: ClientData | None = None) -> None:
        super().__init__(summary_dir)
        self._data, self._is_first = client_data, True

    async def rewind(self, key: int, count: int) -> None:
        self._is_first = count == 0
        await super().rewind(key, count)

    def _points(self, leaves: Mapping[str, Any], key: int) -> Iterator[Point]:
        if self._is_first and self._data is not None:
            yield from _data_points(self._data)
        self._is_first = False
        yield from super()._points({name: x for name, x in leaves.items() if name != "round_number"}, key)
        for name in ("test/accuracy", "evaluation/accuracy"):
            for total, suffix, factor in _AXES:
                if name in leaves and total in leaves:
                    yield Point(f"{name}_{suffix}", round(leaves[total] * factor), float(leaves[name]))


def _data_points(data: ClientData) -> Iterator[Point]:
    if (sizes := sizes_of(data)) is not None:
        yield Point("data/client_sizes", 0, Histogram.of_values(sizes))
    if (counts := count_labels(data)) is not None:
        shown = counts[:_MOST_CLIENTS]
        for tag, rows in (("data/labels_by_client", shown), ("data/clients_by_label", shown.T)):
            yield from (Point(tag, step, Histogram.of_counts(row)) for step, row in enumerate(rows))
