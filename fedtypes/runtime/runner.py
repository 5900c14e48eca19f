"""Runs a plan on this machine's devices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.federated.primitives import COHORT
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import PerClient, Sizes, bind_shapes, run_node, size_of
from fedtypes.core.graph.evaluator import Runner as RunGraph
from fedtypes.core.graph.nodes import Graph
from fedtypes.core.language.arguments import fetch_all, owned
from fedtypes.runtime import memo as compiled
from fedtypes.runtime.cpu.stepwise import run_stepwise
from fedtypes.runtime.cpu.vm import frame, threads
from fedtypes.runtime.cpu.vm.clients import Round, Share, block_size
from fedtypes.runtime.cpu.vm.prefetcher import Column
from fedtypes.runtime.cpu.vm.program import Options
from fedtypes.runtime.planner.stages import ClientStage, ServerStage
from fedtypes.runtime.reduction_tree import Outcome

# From a stage, its shared and own inputs and the sizes, to the outcome of all its clients.
RunCohort = Callable[[ClientStage, Sequence[Any], Sequence[Column], Sizes], Outcome]


class _Call:
    """The job of a `LocalProgram`."""

    def __init__(self, inputs: Sequence[Any], run_graph: RunGraph, check_wanted: Callable[[], None]) -> None:
        self.inputs, self.run_graph, self.check_wanted = inputs, run_graph, check_wanted
        self.results: Sequence[Any] = ()

    def finish(self, results: Sequence[Any]) -> list[Any]:
        self.results = results
        return []


def _always_wanted() -> None:
    """Only a signal ends the work early, and that raises by itself."""


@attrs.frozen
class Runner:
    """`server_team` and `client_team` are the numbers of devices that share one large kernel."""

    devices: int
    server_team: int = 1
    client_team: int = 1

    def run(
        self, graph: Graph, leaves: Sequence[Any], sizes: Sizes, elsewhere: RunCohort | None = None
    ) -> list[Any]:
        """The outputs of a federated graph, each in memory of its own. The clients may run `elsewhere`."""
        plan = compiled.plan_of(graph)
        values = dict(zip(plan.params, leaves))
        bind_shapes(plan.params, leaves, sizes)
        fresh = set()  # The results that a stage has made, and that nothing else holds.
        for stage, expiring in zip(plan.stages, plan.expiring):
            inputs = [values[var] for var in stage.inputs]
            if isinstance(stage, ServerStage):
                results = self.run_graph(stage.graph, inputs, sizes, self.server_team)
                bind_shapes(stage.outputs, results, sizes)
            elif isinstance(stage, ClientStage):
                results = self._run_clients(stage, inputs, sizes, elsewhere)
            else:
                results = run_node(stage.node, fetch_all(inputs), sizes, self.run_graph)
            if isinstance(stage, ServerStage | ClientStage):
                returned = (value for var, value in zip(stage.outputs, results) if var in plan.returned)
                fresh |= set(map(id, returned)) - set(map(id, inputs))
            values.update(zip(stage.outputs, results))
            for var in expiring:
                del values[var]
        return [_released(leaf, fresh) for leaf in fetch_all([values[var] for var in plan.outputs])]

    def run_graph(
        self,
        graph: Graph,
        args: Sequence[Any],
        sizes: Mapping[Symbol, int],
        team: int = 1,
        check_wanted: Callable[[], None] = _always_wanted,
    ) -> list[Any]:
        local = compiled.local_program(graph, Options.current(team))
        call = _Call([*(sizes[symbol] for symbol in local.symbols), *args], self.run_graph, check_wanted)
        if local.program.can_share:
            with threads.team(team) as mailbox:
                frame.run(local.program, call, mailbox)
        elif graph.nodes:
            frame.run(local.program, call)
        found = [*args, *call.results]
        return [found[i] for i in local.sources]

    def _run_clients(
        self, stage: ClientStage, inputs: Sequence[Any], sizes: Sizes, elsewhere: RunCohort | None
    ) -> list[Any]:
        count, shared, sizes = size_of(COHORT, sizes), inputs[: len(stage.shared)], dict(sizes)
        bind_shapes(stage.start.params, shared, sizes)
        if count == 0:
            return [
                *map(owned, self.run_graph(stage.start, shared, sizes)),
                *(PerClient([]) for _ in stage.kept),
            ]
        own = inputs[len(shared) :]
        if elsewhere is None:
            totals, kept = self.run_share(stage, shared, own, sizes, Share(0, count, block_size(count)))
        else:
            totals, kept = elsewhere(stage, shared, own, sizes)
        return [*totals, *kept]

    def run_share(
        self,
        stage: ClientStage,
        shared: Sequence[Any],
        own: Sequence[Column],
        sizes: Sizes,
        share: Share,
    ) -> Outcome:
        """The outcome of some of a stage's clients, on all devices."""
        if not stage.has_fixed_state:
            run_graph = functools.partial(self.run_graph, team=self.client_team)
            return run_stepwise(stage, shared, own, sizes, share, run_graph, self.devices // self.client_team)
        program = compiled.client_program(stage, Options.current(self.client_team))
        inputs = [*(sizes[symbol] for symbol in program.symbols), *shared]
        return Round(program, inputs, own, share, self.run_graph).run(self.devices, self.client_team)


def _released(leaf: Any, fresh: set[int]) -> Any:
    """The leaf itself the first time, if it is fresh and native, and otherwise a copy."""
    sample = leaf.values[0] if isinstance(leaf, PerClient) and len(leaf.values) else leaf
    is_copied_out = (
        isinstance(sample, np.ndarray)
        and sample.base is None
        and sample.dtype.kind != "U"
        and sample.dtype != np.float16
    )
    if id(leaf) in fresh and is_copied_out:
        fresh.remove(id(leaf))
        return leaf
    return owned(leaf)
