"""The executors: for this machine, and for a cluster."""

import functools
import numbers
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.context import current_executor
from fedtypes.core.language.executor import GraphExecutor
from fedtypes.runtime import runner
from fedtypes.runtime.backend import Backend
from fedtypes.runtime.cpu.backend import CpuBackend
from fedtypes.runtime.cpu.native.target import count_cores


def checked_count(value: Any, name: str, least: int) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise FedtypesValueError(
            f"{name} must be an integer of at least {least}, found {value!r}", Code.EXECUTOR
        )
    return int(value)


def _mesh_size(devices: int) -> int:
    return checked_count(devices, "a mesh's devices", 1)


@attrs.frozen
class Mesh:
    """A number of logical devices that split each large op between them, without changing its bits."""

    devices: int = attrs.field(converter=_mesh_size)


class LocalExecutor(GraphExecutor):
    """Runs the computations called inside its `with` block, with the same bits on any number of devices.

    Args:
        devices: The number of threads. The default is one for each core, or the size of a larger mesh.
        num_clients: The cohort's size, for calls that have no argument at CLIENTS.
        backend: "numba" compiles kernels, and "numpy" evaluates the graph plainly on one thread.
        server_mesh: Splits the large ops of unplaced and server computations.
        client_mesh: Splits those of each client, so that `devices // client_mesh.devices` run at once.
    """

    def __init__(
        self,
        devices: int | None = None,
        *,
        num_clients: int | None = None,
        backend: str = "numba",
        server_mesh: Mesh | None = None,
        client_mesh: Mesh | None = None,
    ) -> None:
        if backend not in ("numba", "numpy"):
            raise FedtypesValueError(f"backend must be 'numba' or 'numpy', found {backend!r}", Code.EXECUTOR)
        meshes = [_devices_of(server_mesh), _devices_of(client_mesh)]
        self.devices = (
            max(count_cores(), *meshes) if devices is None else checked_count(devices, "devices", 1)
        )
        if max(meshes) > self.devices:
            raise FedtypesValueError(
                f"a mesh of {max(meshes)} needs more than {devices} devices", Code.EXECUTOR
            )
        self.num_clients = None if num_clients is None else checked_count(num_clients, "num_clients", 0)
        self.backend = backend
        self._backend: Backend = CpuBackend(self.devices, *meshes)

    def _run(self, computation: Computation, leaves: list[Any], sizes: dict[Symbol, int]) -> list[Any]:
        if self.backend == "numpy":
            return super()._run(computation, leaves, sizes)
        return runner.run(self._backend, computation._graph, leaves, sizes)


class DaskExecutor(GraphExecutor):
    """Runs the clients on a Dask cluster, and the server here. On like CPUs the bits are a `LocalExecutor`'s.

    Args:
        client: A `distributed.Client`. Each thread of a worker is one device.
        num_clients: The cohort's size, for calls that have no argument at CLIENTS.
        timeout: How many seconds a call waits while the cluster has no worker, before it fails.
    """

    def __init__(self, client: Any, *, num_clients: int | None = None, timeout: float = 60) -> None:
        if not isinstance(client, require("distributed", "dask").Client) or client.asynchronous:
            raise FedtypesValueError(
                f"expected a synchronous `distributed.Client`, found {client!r}", Code.EXECUTOR
            )
        if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
            raise FedtypesValueError(f"timeout must be a number of seconds, found {timeout!r}", Code.EXECUTOR)
        from fedtypes.runtime.distributed.backend import DaskBackend  # It imports Dask.

        self.num_clients = None if num_clients is None else checked_count(num_clients, "num_clients", 0)
        self.client = client
        self._backend: Backend = DaskBackend(CpuBackend(1), client, timeout)

    def _run(self, computation: Computation, leaves: list[Any], sizes: dict[Symbol, int]) -> list[Any]:
        return runner.run(self._backend, computation._graph, leaves, sizes)


def _devices_of(mesh: Mesh | None) -> int:
    if not isinstance(mesh, Mesh | None):
        raise FedtypesValueError(f"expected an `ft.Mesh`, found {mesh!r}", Code.EXECUTOR)
    return 1 if mesh is None else mesh.devices


@functools.cache
def default_executor() -> LocalExecutor:
    return LocalExecutor()


def current_backend() -> Backend:
    """The back end of the executor in use, or else that of the default one."""
    executor = current_executor()
    return (executor if isinstance(executor, LocalExecutor | DaskExecutor) else default_executor())._backend
