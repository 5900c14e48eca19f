"""How many clients train at once, and which."""

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Graph, Shaped, Var
from fedtypes.runtime.xla.buckets import bucket, bucket_below
from fedtypes.runtime.xla.devices import Devices
from fedtypes.runtime.xla.rules.products import CONVOLUTIONS

_LANES_SHARE = 0.5  # Of a device's memory. The rest is for the examples and the server's state.
_CACHE_BYTES = 2**20  # A CPU gains from more lanes only while they fit into its cache.
_MOST_LANES = 4096
# XLA stores the results of these ops. Those of others are mostly fused away, and a factor stands for them.
_STORED = (
    "contract",
    "gather",
    "scatter",
    "scan",
    "sequence_reduce",
    "sequence_scan",
    "while_loop",
    *CONVOLUTIONS,
)
_COPIES = 2


def estimate_bytes(var: Var, unknown: int) -> int:
    """The size of a tensor whose unknown sizes are all `unknown`."""
    if not isinstance(var.type, Shaped):
        return 0
    count = dims.product(var.type.shape)
    known = dims.substitute(count, dict.fromkeys(dims.symbols(count), unknown))
    assert isinstance(known, int)
    return max(0, known) * var.type.dtype.itemsize


def most_lanes(graph: Graph, accumulators: int, devices: Devices, unknown: int) -> int:
    """A guess at how many fit. It depends on no measurement, since the lanes decide how sums round."""
    stored = [node for node in graph.walk() if node.op.name in _STORED]
    if devices.is_cpu and any(node.op.name in CONVOLUTIONS for node in stored):
        return 1  # In lockstep a convolution is a grouped one, which is very slow there.
    arrays = [*graph.outputs[:accumulators], *(var for node in stored for var in node.outputs)]
    needed = _COPIES * sum(estimate_bytes(var, unknown) for var in arrays)
    room = _CACHE_BYTES if devices.is_cpu else int(_LANES_SHARE * devices.memory)
    return bucket_below(min(_MOST_LANES, room // max(needed, 1)))


def count_lanes(clients: int, devices: int, most: int) -> int:
    """As few as take no more turns than `most` would."""
    each = -(-clients // devices)
    return min(most, bucket(-(-each // -(-each // most))))


def schedule(work: np.ndarray, devices: int, lanes: int, commutes: bool) -> np.ndarray:
    """The client of each `[device, turn, lane]`, or -1.

    A turn lasts as long as its longest client, so clients of like `work` go together if their order is free.
    Otherwise each lane takes a run of neighbours.
    """
    turns = -(-len(work) // (devices * lanes))
    slots = np.full(devices * turns * lanes, -1)
    if commutes:
        slots[: len(work)] = np.argsort(-work, kind="stable")
        return slots.reshape(turns, lanes, devices).transpose(2, 0, 1)
    slots[: len(work)] = np.arange(len(work))
    return slots.reshape(devices, lanes, turns).transpose(0, 2, 1)
