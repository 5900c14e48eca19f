"""The executor that runs on this machine."""

import functools

from fedtypes.core.language.executor import GraphExecutor


class LocalExecutor(GraphExecutor):
    """Runs computations on this machine."""

    def __init__(
        self, devices: int | None = None, *, num_clients: int | None = None, backend: str = "numba"
    ) -> None:
        self.devices, self.num_clients, self.backend = devices, num_clients, backend


@functools.cache
def default_executor() -> LocalExecutor:
    return LocalExecutor()
