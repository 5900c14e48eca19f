"""The CPU's side of the `Backend` protocol."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import Runner, Sizes
from fedtypes.core.graph.nodes import Graph, Shaped
from fedtypes.runtime.backend import Column, Unit
from fedtypes.runtime.cpu import pipeline
from fedtypes.runtime.cpu.native.target import count_cores
from fedtypes.runtime.cpu.stepwise import run_stepwise
from fedtypes.runtime.cpu.vm import frame, threads
from fedtypes.runtime.cpu.vm.clients import Round
from fedtypes.runtime.cpu.vm.program import ClientProgram, LocalProgram, Options
from fedtypes.runtime.planner.stages import ClientStage
from fedtypes.runtime.profiling import KernelInfo
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate

_LARGEST_GROUP = 8  # Devices that share one client without a mesh. More would mostly wait for each other.
_cores = functools.cache(count_cores)


def _never_cancelled() -> None:
    """Only a signal ends the work early, and that raises by itself."""


@attrs.define
class _LocalJob:
    """What the host calls of a `LocalProgram` work on."""

    inputs: Sequence[Any]
    run_graph: Runner
    check_cancelled: Callable[[], None]
    results: Sequence[Any] = ()

    def allocate(self, types: Sequence[Shaped]) -> Sequence[Any]:
        """Makes the results that kernels write in place. They come before those that `finish` gets."""
        self.results = [np.empty(type_.shape, type_.dtype) for type_ in types]
        return self.results

    def finish(self, results: Sequence[Any]) -> list[Any]:
        self.results = [*self.results, *results]
        return []


def _run_graph(
    graph: Graph,
    args: Sequence[Any],
    sizes: Mapping[Symbol, int],
    group_size: int = 1,
    check_cancelled: Callable[[], None] = _never_cancelled,
) -> list[Any]:
    local: LocalProgram = pipeline.compiled(graph, Options.current(group_size))
    job = _LocalJob([*(sizes[symbol] for symbol in local.symbols), *args], _run_graph, check_cancelled)
    if local.program.can_share:
        with threads.group(group_size) as slots:
            frame.run(local.program, job, slots)
    elif graph.nodes:
        frame.run(local.program, job)
    found = [*args, *job.results]
    return [found[i] for i in local.sources]


@attrs.frozen
class CpuBackend:
    """Runs on `devices` threads. Those of a mesh share each large kernel of the server, or of one client."""

    devices: int
    server_mesh: int = 1
    client_mesh: int = 1

    def run_graph(self, graph: Graph, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        return _run_graph(graph, args, sizes, self.server_mesh)

    def run_cohort(
        self,
        stage: ClientStage,
        shared: Sequence[Any],
        per_client: Sequence[Column],
        sizes: Sizes,
        shard: CohortShard,
    ) -> PartialAggregate:
        if not stage.has_fixed_state:
            run_graph = functools.partial(_run_graph, group_size=self.client_mesh)
            return run_stepwise(
                stage, shared, per_client, sizes, shard, run_graph, self.devices // self.client_mesh
            )
        program: ClientProgram = pipeline.compiled(stage, self._options(stage))
        inputs = [*(sizes[symbol] for symbol in program.symbols), *shared]
        return Round(program, inputs, per_client, shard, _run_graph).run(self.devices, self.client_mesh)

    def to_host(self, value: Any) -> Any:
        return value

    def kernels(self, unit: Unit) -> list[KernelInfo]:
        if isinstance(unit, ClientStage) and not unit.has_fixed_state:
            reason = "an aggregation's state has a string, a float16 or an unknown size"
            loop = KernelInfo("the loop over clients", None, reason=reason)
            return [loop, *self._kernels_of([unit.accumulate, unit.merge])]
        program = pipeline.compiled(unit, self._options(unit)).program
        found = [info for _, info in sorted(program.kernels.items())]
        # A step in Python calls the graphs inside it, which are programs of their own.
        in_python = {(info.name, info.span) for info in found if info.reason}
        graph = unit.accumulate if isinstance(unit, ClientStage) else unit
        nodes = [node for node in graph.walk() if (node.op.name, node.span) in in_python]
        return found + self._kernels_of(inner for node in nodes for inner in node.subgraphs)

    def ir(self, unit: Unit, after: str | None) -> str:
        if isinstance(unit, ClientStage) and not unit.has_fixed_state:
            return "\n".join(pipeline.ir(graph, self._options(unit), after) for graph in unit.graphs.values())
        return pipeline.ir(unit, self._options(unit), after)

    def _kernels_of(self, graphs: Iterable[Graph]) -> list[KernelInfo]:
        return [info for graph in graphs for info in self.kernels(graph)]

    def _options(self, unit: Unit) -> Options:
        if isinstance(unit, Graph) or self.client_mesh > 1:
            return Options.current(self.server_mesh if isinstance(unit, Graph) else self.client_mesh)
        return Options.current(min(self.devices, _cores(), _LARGEST_GROUP), is_mesh=False)
