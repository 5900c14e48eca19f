"""Counts of a population's examples. Data that a function makes on demand is too costly to count."""

import zlib

import numpy as np

from fedtypes.core.containers import fields_of
from fedtypes.core.types.leaves import unflatten
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.sources import Rows, is_mapped

_MOST_COUNTS = 20_000_000
_MOST_CLASSES = 1000


def sizes_of(data: ClientData) -> np.ndarray | None:
    """Each client's number of examples."""
    return data.client_sizes if isinstance(data._source, Rows) else None


def count_examples(data: ClientData) -> int | None:
    sizes = sizes_of(data)
    return None if sizes is None else int(sizes.sum())


def labels_of(data: ClientData) -> np.ndarray | None:
    """The field `y` of each example, or the second of a pair, client after client."""
    rows = data._source
    if not isinstance(rows, Rows):
        return None
    fields = fields_of(unflatten(rows.element_type, rows.columns)) or []
    labels = dict(fields).get("y", fields[1][1] if len(fields) == 2 else None)
    if not isinstance(labels, np.ndarray):
        return None
    return labels if rows.order is None else labels[rows.order]


def count_classes(data: ClientData) -> int | None:
    """One more than the largest label, if the labels are classes."""
    labels = labels_of(data)
    if labels is None or labels.dtype.kind not in "biu" or not labels.size or labels.min() < 0:
        return None
    return int(labels.max()) + 1


def count_labels(data: ClientData) -> np.ndarray | None:
    """How often each client, by row, has each class, by column. Every token of a sequence counts."""
    classes, labels, clients = count_classes(data), labels_of(data), len(data.client_ids)
    if classes is None or labels is None or classes > min(_MOST_CLASSES, _MOST_COUNTS // clients):
        return None
    owners = np.repeat(np.arange(clients), data.client_sizes)
    cells = owners[:, None] * classes + labels.reshape(len(owners), -1).astype(np.int64)
    return np.bincount(cells.ravel(), minlength=clients * classes).reshape(clients, classes)


def fingerprint(data: ClientData) -> str:
    """Changes if the clients do, or any example that is held in memory."""
    checksum = zlib.crc32(repr((data.client_ids, str(data.element_type))).encode())
    if isinstance(rows := data._source, Rows):
        for array in (rows.offsets, *(column for column in rows.columns if not is_mapped(column))):
            checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
