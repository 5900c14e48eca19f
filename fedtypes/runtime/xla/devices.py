"""The devices that a back end runs on, and what is put there."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.core.shared import find_shared

AXIS = "devices"
_HOST_BYTES = 2**32  # What a back end takes of a CPU's memory, which JAX does not report.


class Devices:
    """Each holds a copy of every value but the clients' own, and runs the same program.

    Attributes:
        memory: The bytes that each has.
        lock: Is held from uploading a program's data to starting it, since a later upload may reuse buffers.
    """

    def __init__(self, members: tuple[Any, ...]) -> None:
        self.members, self.lock = members, threading.RLock()
        self.is_cpu = members[0].platform == "cpu"
        self.memory = min((x.memory_stats() or {}).get("bytes_limit", _HOST_BYTES) for x in members)
        self.mesh = Mesh(np.array(members), (AXIS,))
        self.everywhere = self.divided = SingleDeviceSharding(members[0])
        if len(members) > 1:
            self.everywhere = NamedSharding(self.mesh, PartitionSpec())
            self.divided = NamedSharding(self.mesh, PartitionSpec(AXIS))
        self._frozen: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self.members)

    def __str__(self) -> str:
        first = self.members[0]
        return f"{len(self)} × {first.device_kind}, through JAX {jax.__version__} for {first.platform}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine uses its own."""
        return find_devices, (None,)

    def put(self, arrays: Any, sharding: Any = None) -> Any:
        with jax.enable_x64(True):
            return jax.device_put(arrays, sharding or self.everywhere)

    def argument(self, array: Any) -> Any:
        """An array as a program takes it. A shared one never changes, and so is uploaded once."""
        if isinstance(array, jax.Array):
            return array if array.sharding == self.everywhere else self.put(array)
        if (shared := find_shared(array)) is None:
            return array
        if (key := id(shared)) not in self._frozen:
            # A CPU's buffer is the array's own memory. It keeps the owner of that alive, and not the array.
            self._frozen[key] = self.put(np.asarray(shared.base))
            weakref.finalize(shared, self._frozen.pop, key, None)
        return self._frozen[key]


_devices = functools.cache(Devices)


def find_devices(wanted: int | Sequence[Any] | None) -> Devices:
    """The devices listed, or that many of JAX's default platform, or all of those."""
    if isinstance(wanted, Sequence):
        return _devices(_checked(tuple(wanted)))
    found = jax.local_devices()
    if wanted is not None and wanted > len(found):
        raise FedtypesValueError(
            f"{wanted} devices are asked for, and JAX has {len(found)}: {found[0].device_kind}", Code.EXECUTOR
        )
    if found[0].platform == "cpu":
        warn(
            'JAX found no accelerator, so the "xla" back end runs on the CPU, where "numba" is faster',
            Code.EXECUTOR,
            hint='for an NVIDIA GPU, `pip install "fedtypes[gpu]"`',
        )
    return _devices(tuple(found[:wanted]))


def _checked(members: tuple[Any, ...]) -> tuple[Any, ...]:
    are_devices = all(isinstance(member, jax.Device) for member in members)
    if not are_devices or len({x.platform for x in members}) != 1 or len(set(members)) < len(members):
        raise FedtypesValueError(
            f"expected different devices of one platform, found {list(members)}",
            Code.EXECUTOR,
            hint="choose them from `jax.local_devices()`",
        )
    return members
