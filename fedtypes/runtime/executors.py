"""The executors: for this machine, and for a cluster."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError, MissingExtraError
from fedtypes.core.extras import require
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.context import current_executor
from fedtypes.core.language.executor import GraphExecutor
from fedtypes.runtime import runner
from fedtypes.runtime.backend import Backend, backend_from_environment, checked_backend
from fedtypes.runtime.cpu.backend import CpuBackend
from fedtypes.runtime.cpu.native.target import count_cores

_PRECISIONS = ("highest", "tf32", "bfloat16")
_OLDEST_JAX = (0, 10)
# At least. More would even out the load, and each costs a task and a partial sum. A GPU takes one.
_SHARDS_PER_THREAD = 3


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


class _PlannedExecutor(GraphExecutor):
    """Runs a computation's stages on a back end."""

    backend: str
    _backend: Backend
    hardware: str  # What this process computes on, in words.

    def _run(self, computation: Computation, leaves: list[Any], sizes: dict[Symbol, int]) -> list[Any]:
        return runner.run(self._backend, computation._graph, leaves, sizes)

    def _use_xla(self, devices: Any, precision: str, clients_per_step: int | None, cores: int) -> int:
        """Gives the number of devices."""
        jax = require("jax", "gpu")
        if jax.__version_info__ < _OLDEST_JAX:
            raise MissingExtraError(
                f"the xla back end needs JAX 0.{_OLDEST_JAX[1]} or later, found {jax.__version__}",
                hint='upgrade it with `pip install -U "fedtypes[gpu]"`',
            )
        from fedtypes.runtime.xla.backend import XlaBackend  # These import JAX.
        from fedtypes.runtime.xla.devices import find_devices

        if precision not in _PRECISIONS:
            choices = ", ".join(map(repr, _PRECISIONS))
            raise FedtypesValueError(
                f"precision must be one of {choices}, found {precision!r}", Code.EXECUTOR
            )
        lanes = _optional_count(clients_per_step, "clients_per_step", 1)
        found = find_devices(
            devices if isinstance(devices, list | tuple) else _optional_count(devices, "devices", 1)
        )
        self._backend = XlaBackend(found, precision, lanes, CpuBackend(cores))
        self.hardware, self._takes_device_arrays = str(found), True
        return len(found)

    def _use_cpu(self, backend: CpuBackend, precision: str, clients_per_step: int | None) -> None:
        if precision != _PRECISIONS[0] or clients_per_step is not None:
            raise FedtypesValueError("precision and clients_per_step need backend='xla'", Code.EXECUTOR)
        self._backend, self.hardware = backend, f"{backend.devices} × CPU thread"


class LocalExecutor(_PlannedExecutor):
    """Runs the computations called inside its `with` block, on this machine.

    Args:
        devices: The number of threads, which changes no bit. The default is one for each core, or the size
            of a larger mesh. For "xla" it is a number or a list of JAX's devices, by default all.
        num_clients: The cohort's size, for calls that have no argument at CLIENTS.
        backend: "numba" compiles kernels for the CPU, "xla" compiles for GPUs through JAX, and "numpy"
            evaluates the graph plainly on one thread.
        server_mesh: Splits the large ops of unplaced and server computations between threads.
        client_mesh: Splits those of each client, so that `devices // client_mesh.devices` run at once.
        precision: For "xla", how products read float32 factors: "highest", "tf32" or "bfloat16".
        clients_per_step: For "xla", how many clients each device trains at once. The default is all that fit.
    """

    def __init__(
        self,
        devices: int | Sequence[Any] | None = None,
        *,
        num_clients: int | None = None,
        backend: str = "numba",
        server_mesh: Mesh | None = None,
        client_mesh: Mesh | None = None,
        precision: str = "highest",
        clients_per_step: int | None = None,
    ) -> None:
        self.backend = checked_backend(backend)
        self.num_clients = _optional_count(num_clients, "num_clients", 0)
        meshes = _devices_of(server_mesh), _devices_of(client_mesh)
        if backend == "xla":
            if max(meshes) > 1:
                raise FedtypesValueError(
                    "a mesh splits ops between CPU threads, and the xla back end takes none", Code.EXECUTOR
                )
            self.devices = self._use_xla(devices, precision, clients_per_step, count_cores())
            return
        self.devices = _optional_count(devices, "devices", 1) or max(count_cores(), *meshes)
        if max(meshes) > self.devices:
            raise FedtypesValueError(
                f"a mesh of {max(meshes)} needs more than {devices} devices", Code.EXECUTOR
            )
        self._use_cpu(CpuBackend(self.devices, *meshes), precision, clients_per_step)

    def _run(self, computation: Computation, leaves: list[Any], sizes: dict[Symbol, int]) -> list[Any]:
        if self.backend == "numpy":
            return GraphExecutor._run(self, computation, leaves, sizes)
        return super()._run(computation, leaves, sizes)


class DaskExecutor(_PlannedExecutor):
    """Runs the clients on a Dask cluster, and the server here. On like CPUs the bits are a `LocalExecutor`'s.

    Args:
        client: A `distributed.Client`. Each thread of a worker is one device.
        num_clients: The cohort's size, for calls that have no argument at CLIENTS.
        timeout: How many seconds a call waits while the cluster has no worker, before it fails.
        backend: "numba", or "xla" for each worker to use all the devices that its JAX sees.
        precision: As for a `LocalExecutor`.
        clients_per_step: As for a `LocalExecutor`.
    """

    def __init__(
        self,
        client: Any,
        *,
        num_clients: int | None = None,
        timeout: float = 60,
        backend: str = "numba",
        precision: str = "highest",
        clients_per_step: int | None = None,
    ) -> None:
        if not isinstance(client, require("distributed", "dask").Client) or client.asynchronous:
            raise FedtypesValueError(
                f"expected a synchronous `distributed.Client`, found {client!r}", Code.EXECUTOR
            )
        if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
            raise FedtypesValueError(f"timeout must be a number of seconds, found {timeout!r}", Code.EXECUTOR)
        if checked_backend(backend) == "numpy":
            raise FedtypesValueError("a cluster's backend must be 'numba' or 'xla'", Code.EXECUTOR)
        from fedtypes.runtime.distributed.backend import DaskBackend  # It imports Dask.

        self.num_clients = _optional_count(num_clients, "num_clients", 0)
        self.client, self.backend = client, backend
        if backend == "xla":
            self._use_xla(None, precision, clients_per_step, 1)
        else:
            self._use_cpu(CpuBackend(1), precision, clients_per_step)
        self._backend = DaskBackend(
            self._backend, client, timeout, 1 if backend == "xla" else _SHARDS_PER_THREAD
        )
        self.hardware += ", and the cluster's workers"


def _optional_count(value: Any, name: str, least: int) -> int | None:
    return None if value is None else checked_count(value, name, least)


def _devices_of(mesh: Mesh | None) -> int:
    if not isinstance(mesh, Mesh | None):
        raise FedtypesValueError(f"expected an `ft.Mesh`, found {mesh!r}", Code.EXECUTOR)
    return 1 if mesh is None else mesh.devices


def default_executor() -> LocalExecutor:
    return _executor_for(backend_from_environment() or "numba")


@functools.cache
def _executor_for(backend: str) -> LocalExecutor:
    return LocalExecutor(backend=backend)


def current_backend() -> Backend:
    """The back end of the executor in use, or else that of the default one."""
    executor = current_executor()
    return (executor if isinstance(executor, _PlannedExecutor) else default_executor())._backend
