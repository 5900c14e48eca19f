"""TensorBoard's event files, written so that a kill loses and doubles nothing.

The events of one release follow a marker: an event with the key as its step and nothing in it. So the
offset at which a checkpoint was saved can be found again, by reading the files up to the next marker.
"""

import contextlib
import os
import struct
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary
from tensorboardX.record_writer import RecordWriter

from fedtypes.core.files import accessing
from fedtypes.program.release.charts import Histogram, Point

_NAME = "events.out.tfevents.{:06d}.fedtypes"
_HEADER = struct.Struct("<QI")  # A record is its length, a checksum, its data and another checksum.
_FOOTER_BYTES = 4


class EventLog:
    """The event files in a folder. Each `EventLog` starts a new file at its first write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def append(self, key: int, points: Iterable[Point]) -> None:
        """Returns when the points are on the disk."""
        now = time.time()
        events = [Event(wall_time=now, step=key, summary=Summary())]
        events += [Event(wall_time=now, step=point.step, summary=_summary(point)) for point in points]
        with accessing(self._folder):
            try:
                if self._writer is None:
                    self._open()
                    events.insert(0, Event(wall_time=now, file_version="brain.Event:2"))
                for event in events:
                    self._writer.write(event.SerializeToString())
                self._writer.flush()
            except OSError:
                self._close()  # Nothing may follow half a record.
                raise

    def truncate(self, key: int) -> None:
        """Removes the releases after `key`, and any half-written record."""
        self._close()
        with accessing(self._folder):
            for path in self._files():
                size = _offset_after(path.read_bytes(), key)
                if size:
                    os.truncate(path, size)
                else:
                    path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(_NAME.replace("{:06d}", "[0-9]" * 6)))

    def _open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        number = max((int(path.name.split(".")[3]) for path in self._files()), default=0) + 1
        self._writer = RecordWriter(str(self._folder / _NAME.format(number)))
        self._finalizer = weakref.finalize(self, _close_quietly, self._writer)

    def _close(self) -> None:
        if self._writer is not None:
            self._finalizer()
            self._writer = None


def _close_quietly(writer: Any) -> None:
    # Each append flushes, so only what one has failed to write, and reported, can fail here again.
    with contextlib.suppress(OSError):
        writer.close()


def _summary(point: Point) -> Any:
    if not isinstance(point.value, Histogram):
        return Summary(value=[Summary.Value(tag=point.tag, simple_value=point.value)])
    edges, counts = (np.asarray(part, np.float64) for part in point.value)
    centres = (edges[:-1] + edges[1:]) / 2
    histogram = HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=counts.sum(),
        sum=counts @ centres,
        sum_squares=counts @ centres**2,
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )
    return Summary(value=[Summary.Value(tag=point.tag, histo=histogram)])


def _records(content: bytes) -> Iterator[tuple[Any, int]]:
    """Each whole event, and the offset of its end."""
    offset = 0
    while (start := offset + _HEADER.size) <= len(content):
        length, _ = _HEADER.unpack_from(content, offset)
        offset = start + length + _FOOTER_BYTES
        if not length or offset > len(content):
            return
        try:
            yield Event.FromString(content[start : start + length]), offset
        except DecodeError:
            return


def _offset_after(content: bytes, key: int) -> int:
    """Where the releases up to `key` end, or 0 if the file holds none of them."""
    offset = 0
    for event, end in _records(content):
        if event.HasField("summary"):
            if not event.summary.value and event.step > key:
                break
            offset = end
    return offset
