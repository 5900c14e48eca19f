"""XLA's side of the `Backend` protocol."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import jax

from fedtypes.core.data.primitives import is_sequence
from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.core.federated.primitives import as_client
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import Sizes, evaluate
from fedtypes.core.graph.nodes import Graph
from fedtypes.runtime.backend import Backend, Column, Unit
from fedtypes.runtime.memo import once
from fedtypes.runtime.passes.manager import format_graphs, run_passes
from fedtypes.runtime.planner.stages import POSITION, ClientStage
from fedtypes.runtime.profiling import KernelInfo, active_profiles
from fedtypes.runtime.reduction_tree import CohortShard, PartialAggregate
from fedtypes.runtime.xla.cohorts import CheckFailedError, CohortProgram
from fedtypes.runtime.xla.devices import Devices
from fedtypes.runtime.xla.feeds import UnboundedError
from fedtypes.runtime.xla.pipeline import PASSES
from fedtypes.runtime.xla.program import GraphProgram, to_host
from fedtypes.runtime.xla.windows import fetch


@attrs.frozen
class XlaBackend:
    """Runs each stage as one program on `devices`, or on `fallback` if XLA cannot take it.

    Attributes:
        clients_per_step: How many clients each device trains at once, or None for as many as fit.
    """

    devices: Devices
    precision: str
    clients_per_step: int | None
    fallback: Backend

    def run_graph(self, graph: Graph, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        program: GraphProgram = self._program(graph)
        if program.obstacle is None:
            with contextlib.suppress(UnboundedError), _running(graph):
                results, failed = program.start(args, sizes)
                if not failed:
                    return program.finish(results)
                results = evaluate(graph, list(map(to_host, args)), sizes)  # It raises the error.
                _warn_of_false_alarm()
                return results
        return self.fallback.run_graph(graph, list(map(to_host, args)), sizes)

    def run_cohort(
        self,
        stage: ClientStage,
        shared: Sequence[Any],
        per_client: Sequence[Column],
        sizes: Sizes,
        shard: CohortShard,
    ) -> PartialAggregate:
        program: CohortProgram = self._program(stage)
        failure = None
        if program.obstacle is None:
            try:
                with contextlib.suppress(UnboundedError), _running(stage):
                    return self._run_in_memory(program, shared, per_client, sizes, shard)
            except CheckFailedError as error:
                failure = error
        shared = list(map(to_host, shared))
        # The failing client alone mostly shows the error. Only an overflow of a sum needs the others too.
        if failure is not None and failure.position is not None:
            args = [*evaluate(stage.zero, shared, sizes), *shared, *fetch(per_client, failure.position)]
            with as_client(failure.position):
                evaluate(stage.accumulate, args, sizes | {POSITION: failure.position})
        results = self.fallback.run_cohort(stage, shared, per_client, sizes, shard)
        if failure is not None:
            _warn_of_false_alarm()
        return results

    def _run_in_memory(self, program: CohortProgram, *arguments: Any) -> PartialAggregate:
        """Halves the lanes until the clients fit. Later rounds start from there."""
        while True:
            try:
                return program.run(*arguments)
            except jax.errors.JaxRuntimeError as error:
                if not _is_out_of_memory(error) or program.lanes <= 1 or self.clients_per_step is not None:
                    raise
                program.most_lanes = program.lanes // 2
                warn(
                    f"{program.lanes} clients at once do not fit into the device's memory, "
                    f"so this goes on with clients_per_step={program.most_lanes}",
                    Code.EXECUTOR,
                )

    def to_host(self, value: Any) -> Any:
        return to_host(value)

    def kernels(self, unit: Unit) -> list[KernelInfo]:
        """It compiles nothing for XLA, since a program depends on the sizes of its data."""
        program = self._program(unit)
        if (found := program.obstacle) is not None:
            name = f"on the CPU back end, because of {found.name}: {found.reason}"
            return [KernelInfo(name, found.span), *self.fallback.kernels(unit)]
        steps = [node for node in program.parts.host.nodes if any(map(is_sequence, node.outputs))]
        wide = (x for x in program.parts.device.walk() if any(_is_wide_array(var) for var in x.outputs))
        first = next(wide, None)
        return [
            *(KernelInfo(node.op.name, node.span, reason="pipelines run on the host") for node in steps),
            KernelInfo(f"{_name(unit)}, on {self.devices}", first and first.span, first is not None),
        ]

    def ir(self, unit: Unit, after: str | None) -> str:
        if self._program(unit).obstacle is not None:
            return self.fallback.ir(unit, after)
        return format_graphs(run_passes(PASSES, unit, None, after))

    def _program(self, unit: Unit) -> Any:
        settings = self.devices, self.precision
        if isinstance(unit, Graph):
            return once(unit, settings, lambda: GraphProgram(unit, *settings))
        lanes = self.clients_per_step
        return once(unit, (*settings, lanes), lambda: CohortProgram(unit, *settings, lanes))


def _is_wide_array(var: Any) -> bool:
    return bool(var.type.dtype == "float64" and var.type.shape)


def _name(unit: Unit) -> str:
    return "one XLA program" + ("" if isinstance(unit, Graph) else " for the clients in lockstep")


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def _running(unit: Unit) -> Iterator[None]:
    start = time.perf_counter_ns()
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        raise FedtypesValueError(
            "the device is out of memory",
            Code.EXECUTOR,
            details=str(error).splitlines()[:1],
            hint="use smaller batches, or a smaller `clients_per_step` if you have set one",
        ) from error
    for profile in active_profiles():
        profile._add([(KernelInfo(_name(unit), None), time.perf_counter_ns() - start)])


def _warn_of_false_alarm() -> None:
    warn(
        "a check failed on the device and holds on the CPU, which rounds otherwise. The CPU's result is used",
        Code.EXECUTOR,
    )
