"""What the runtime asks of a back end."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import PerClient, Sizes
from fedtypes.core.graph.nodes import Graph
from fedtypes.core.language.arguments import CohortLeaf
from fedtypes.runtime.planner.stages import ClientStage
from fedtypes.runtime.profiling import KernelInfo
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate

Column = PerClient | CohortLeaf  # One leaf of every client: at hand, or fetched when its turn comes.
Unit = Graph | ClientStage  # What a back end compiles at once.
BACKENDS = ("numba", "numpy", "xla")


def checked_backend(name: Any, setting: str = "backend") -> str:
    if not isinstance(name, str) or name not in BACKENDS:
        raise FedtypesValueError(
            f"{setting} must be 'numba' or 'numpy', or 'xla' for GPUs, found {name!r}", Code.EXECUTOR
        )
    return name


def backend_from_environment() -> str | None:
    """The back end that `FEDTYPES_BACKEND` names, if it is set."""
    name = os.environ.get("FEDTYPES_BACKEND")
    return checked_backend(name, "FEDTYPES_BACKEND") if name else None


class Backend(Protocol):
    """Runs the stages of a plan. Between stages, values stay in whatever form it gives them."""

    def run_graph(self, graph: Graph, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        """The outputs of a graph without placements. Each is new, or is one of the arguments itself."""
        ...

    def run_cohort(
        self,
        stage: ClientStage,
        shared: Sequence[Any],
        per_client: Sequence[Column],
        sizes: Sizes,
        shard: CohortShard,
    ) -> PartialAggregate:
        """Runs a stage for the clients of `shard`, of which there is at least one."""
        ...

    def to_host(self, value: Any) -> Any:
        """A value of its own in the form that the NumPy evaluator takes."""
        ...

    def kernels(self, unit: Unit) -> list[KernelInfo]:
        """Compiles the unit, and lists what will run."""
        ...

    def ir(self, unit: Unit, after: str | None) -> str:
        """The unit as text, after the pass of that name or else after the last."""
        ...
