"""Lays a window of clients out for the lockstep program, and puts its results back in the cohort's order."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import jax
import numpy as np

from fedtypes.core.data.primitives import is_sequence
from fedtypes.core.graph.nodes import Var
from fedtypes.core.shared import find_shared
from fedtypes.runtime.xla import lanes
from fedtypes.runtime.xla.buckets import Capacities, bucket
from fedtypes.runtime.xla.feeds import Sequences
from fedtypes.runtime.xla.lockstep import Clients
from fedtypes.runtime.xla.padding import stack_padded, trimmed
from fedtypes.runtime.xla.pipeline import is_ragged
from fedtypes.runtime.xla.windows import Window


@attrs.frozen(eq=False)
class Layout:
    """
    Attributes:
        slots: The window's `lanes.schedule`.
        sequences: Those that `clients` has spans of.
        frozen: The clients' own values that are one shared array at all of them, and so need no stack.
    """

    window: Window
    slots: np.ndarray
    clients: Clients
    sequences: dict[int, Sequences]
    frozen: dict[int, np.ndarray]

    def in_order(self, kept: Any) -> Any:
        """One of the program's kept values, as a stack or a list with a row for each client."""
        if isinstance(kept, tuple):
            return list(map(trimmed, *map(self.in_order, kept)))
        devices, slots = len(self.slots), self.slots
        grid = np.asarray(kept).reshape(devices, len(kept) // devices, *kept.shape[1:])
        return grid[np.unravel_index(np.argsort(slots, None)[np.count_nonzero(slots < 0) :], slots.shape)]


@attrs.frozen(eq=False)
class Planner:
    """
    Attributes:
        variables: Those of the clients' own values that the program reads, by their numbers.
        kept_bytes: About how much each client gives back.
    """

    variables: Mapping[int, Var]
    devices: int
    commutes: bool
    kept_bytes: int
    _capacities: Capacities = attrs.field(factory=Capacities, init=False)

    def lay_out(self, window: Window, most_lanes: Callable[[int], int]) -> Layout:
        """`most_lanes` is told how large the unknown sizes are."""
        own: dict[int, Any] = {}
        count, sequences, frozen = len(window.clients), {}, {}
        work, unknown = np.zeros(count, np.int64), 1
        for number, var in self.variables.items():
            values = window.column(number)
            if is_sequence(var):
                sequences[number] = found = Sequences(values, var.type, var)
                own[number], work, unknown = (
                    found.spans,
                    work + found.lengths,
                    max(unknown, found.largest_batch),
                )
            elif is_ragged(var):
                own[number] = stack_padded(values, var.type.shape, var.type.dtype, count)
                sizes = zip(own[number][0].shape[1:], var.type.shape)
                unknown = max(unknown, *(bound for bound, dim in sizes if not isinstance(dim, int)))
            elif (one := find_shared(values[0])) is not None and all(find_shared(x) is one for x in values):
                frozen[number] = one
            else:
                own[number] = np.array(values, var.type.dtype)
        width = lanes.count_lanes(count, self.devices, most_lanes(bucket(unknown)))
        slots = lanes.schedule(work, self.devices, width, self.commutes)
        size = self.kept_bytes + 8 + sum(x.nbytes for x in jax.tree.leaves(own)) // count
        turns, is_present = slots.shape[1], slots >= 0
        capacity = self._capacities.at_least(width, turns, width * size)

        def arranged(values: np.ndarray, absent: int = 0) -> np.ndarray:
            grid = np.full((self.devices, capacity, width, *values.shape[1:]), absent, values.dtype)
            grid[:, :turns][is_present] = values[slots[is_present]]
            return grid.reshape(self.devices * capacity, *grid.shape[2:])

        clients = Clients(arranged(window.start + np.arange(count), -1), jax.tree.map(arranged, own))
        return Layout(window, slots, clients, sequences, frozen)
