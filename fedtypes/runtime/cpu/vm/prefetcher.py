"""Fetches clients' values when their turn comes, and describes each client to kernels as a row of words."""

import threading
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph.evaluator import PerClient
from fedtypes.core.graph.nodes import Shaped
from fedtypes.core.language.arguments import CohortLeaf
from fedtypes.core.language.sequence_conversion import is_ready
from fedtypes.core.types import SequenceType
from fedtypes.runtime.backend import Column
from fedtypes.runtime.cpu.vm.memory import address_of, as_native
from fedtypes.runtime.cpu.vm.sequences import SequenceDescriptor, open_stream

# A device fetches ahead up to one of these, to spread the cost of returning to Python.
_MOST_CLIENTS, _MOST_BYTES = 64, 2**18


@attrs.frozen
class Window:
    """The rows of the clients from `start` on, and whatever must stay alive for them."""

    start: int
    table: np.ndarray
    leaves: Sequence[Sequence[Any]]
    pinned: Any
    descriptors: Sequence[SequenceDescriptor] = ()  # Each client's first sequence, if that is known.

    @property
    def stop(self) -> int:
        return self.start + len(self.table)


class Prefetcher:
    """`types` has the type of each column that stands in the rows, and None for the others."""

    def __init__(self, columns: Sequence[Column], types: Sequence[Any]) -> None:
        self._columns, self._types = columns, types
        self._cohorts = dict.fromkeys(column.cohort for column in columns if isinstance(column, CohortLeaf))
        self._lock = threading.Lock()  # A user's cohort need not be safe for threads.

    def all_at_once(self) -> Window | None:
        """The rows of all clients, if their values are in memory and need no conversion."""
        parts = [part for part in map(_ready_words, self._columns, self._types) if part is not None]
        if not parts or len(parts) < len(self._columns):
            return None
        table = parts[0][0] if len(parts) == 1 else np.column_stack([words for words, _ in parts])
        return Window(0, table, (), parts, next((held for _, held in parts if isinstance(held, list)), ()))

    def fetch(self, start: int, stop: int) -> Window:
        rows: list[list[int]] = []
        fetched: list[Sequence[Any]] = []
        pinned: list[Any] = []
        size = 0
        with self._lock:
            for position in range(start, min(stop, start + _MOST_CLIENTS)):
                try:
                    leaves = self._leaves(position)
                    row, held = self._describe(leaves, pinned)
                except Exception:
                    if not rows:
                        raise
                    break  # It raises again in its turn, unless an earlier client fails.
                rows.append(row)
                fetched.append(leaves)
                if (size := size + held) >= _MOST_BYTES:
                    break
        return Window(start, np.array(rows, np.int64), fetched, pinned)

    def _leaves(self, position: int) -> list[Any]:
        # The fast path, for a cohort of one dataset each.
        if len(self._columns) == 1 and type(only := self._columns[0]) is CohortLeaf:
            return [only.cohort.fetch(position)[only.index]]
        items = {cohort: cohort.fetch(position) for cohort in self._cohorts}
        return [
            c.values[position] if isinstance(c, PerClient) else items[c.cohort][c.index]
            for c in self._columns
        ]

    def _describe(self, leaves: Sequence[Any], pinned: list[Any]) -> tuple[list[int], int]:
        """A client's row, and the bytes that it holds."""
        row: list[int] = []
        size = 0
        for leaf, type_ in zip(leaves, self._types):
            if isinstance(type_, Shaped):
                pinned.append(array := as_native(leaf, type_.dtype))
                row += (address_of(array), *array.shape)
                size += array.nbytes
            elif type_ is None:
                size += _MOST_BYTES  # Its size is unknown, so nothing is fetched ahead.
            else:
                pinned.append(descriptor := open_stream(leaf, type_))
                row.append(descriptor.address)
                size += descriptor.size
        return row, size


def _ready_words(column: Column, type_: Any) -> tuple[np.ndarray, Any] | None:
    """A column's words for all clients, and what must stay alive for them. None if it has to be fetched."""
    if isinstance(column, PerClient):
        if not isinstance(column.values, np.ndarray) or not isinstance(type_, Shaped):
            return None
        stack = as_native(column.values, type_.dtype)
        words = np.empty((len(stack), stack.ndim), np.int64)
        words[:, 0] = address_of(stack) + np.arange(len(stack)) * stack[:1].nbytes
        words[:, 1:] = stack.shape[1:]
        return words, stack
    items, member = column.cohort.items, column.cohort.member
    if type_ is None or type(items) not in (list, tuple) or not isinstance(member, SequenceType):
        return None
    try:
        descriptors = [dataset._source.native for dataset in items]
        addresses = np.array([descriptor.address for descriptor in descriptors], np.int64)
    except AttributeError:  # One is no dataset, or has not been opened in an earlier round.
        return None
    first = items[0]._element_type
    others = [dataset._element_type for dataset in items if dataset._element_type is not first]
    return (
        (addresses, descriptors)
        if all(is_ready(found, member.element) for found in (first, *others))
        else None
    )
