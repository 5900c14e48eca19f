"""Reads SQLite files of `tf.train.Example` records, as TensorFlow Federated's data sets are."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedtypes.core.checks import choices
from fedtypes.core.errors import Code, warn
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.ids import as_id

T = TypeVar("T")
Features = dict[str, np.ndarray]
_BYTES, _FLOATS = 1, 2  # The fields of a feature. The third holds integers.
_DAMAGED = "the record is damaged"


def read_split(path: Path, split: str, convert: Callable[[Features], T]) -> dict[str, list[T]]:
    """Each client's examples as `convert` makes them. That raises a ValueError or KeyError for a bad one."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            listed = database.execute(
                "SELECT split_name, client_id, num_examples FROM client_metadata"
            ).fetchall()
            sizes = {as_id(client): size for name, client, size in listed if name == split}
            if not sizes:
                raise data_error(
                    f"{path} has no split {split!r}", choices(split, sorted({x[0] for x in listed}))
                )
            clients: dict[str, list[T]] = {client: [] for client in sizes}
            query = (
                "SELECT client_id, serialized_example_proto FROM examples NOT INDEXED WHERE split_name = ?"
            )
            for client, record in database.execute(query, [split]):
                examples = clients.setdefault(as_id(client), [])
                try:
                    examples.append(convert(parse_example(record)))
                except (ValueError, TypeError, LookupError) as error:
                    problem = f"it lacks {error}" if isinstance(error, KeyError) else error
                    place = f"{path}, split {split!r}, client {client!r}, example {len(examples)}"
                    raise data_error(f"{place}: {problem}") from error
    except sqlite3.Error as error:
        raise data_error(f"cannot read {path} as a data set of TensorFlow Federated: {error}") from error
    if odd := [client for client, examples in clients.items() if len(examples) != sizes.get(client)]:
        found = f"{len(clients[odd[0]])} examples in {split!r}, and the metadata lists {sizes.get(odd[0], 0)}"
        warn(f"{path}: the client {odd[0]!r} has {found}", Code.DOUBTFUL_DATA)
    return clients


def parse_example(record: bytes) -> Features:
    """The flat values of each feature: float32, int64, or objects that are bytes."""
    features = {}
    for _, entries in _fields(memoryview(record)):
        for _, entry in _fields(entries):
            name_and_feature = dict(_fields(entry))
            for kind, values in _fields(name_and_feature[2]):
                features[str(name_and_feature[1], "utf-8")] = _values(kind, [x for _, x in _fields(values)])
    return features


def _values(kind: int, parts: list[memoryview]) -> np.ndarray:
    if kind == _BYTES:
        return np.array([bytes(part) for part in parts], object)
    packed = b"".join(parts)
    return np.frombuffer(packed, "<f4") if kind == _FLOATS else _varints(np.frombuffer(packed, np.uint8))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and content of each field of a protocol buffer. In an example, all have a length."""
    at, end = 0, len(message)
    while at < end:
        number, wire_type = divmod(message[at], 8)
        length, start = _length(message, at + 1)
        at = start + length
        if wire_type != 2 or not 1 <= number <= 3 or at > end:
            raise ValueError(_DAMAGED)
        yield number, message[start:at]


def _length(message: memoryview, start: int) -> tuple[int, int]:
    """The varint at `start`, and the position after it."""
    length = 0
    for count, byte in enumerate(message[start : start + 5]):
        length |= (byte & 127) << 7 * count
        if byte < 128:
            return length, start + count + 1
    raise ValueError(_DAMAGED)


def _varints(packed: np.ndarray) -> np.ndarray:
    """Integers of seven bits a byte, the lowest first. Each ends with a byte below 128."""
    if packed.size == 0 or (packed.size == 1 and packed[0] < 128):  # Most are one small label.
        return packed.astype(np.int64)
    if packed[-1] >= 128:
        raise ValueError(_DAMAGED)
    ends = np.flatnonzero(packed < 128) + 1
    starts = np.concatenate([[0], ends[:-1]])
    shifts = 7 * (np.arange(len(packed)) - np.repeat(starts, ends - starts))
    integers: np.ndarray = np.add.reduceat((packed & 127).astype(np.int64) << shifts, starts)
    return integers
