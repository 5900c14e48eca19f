"""Runs the stages of a plan on a back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.federated.primitives import COHORT
from fedtypes.core.graph.evaluator import PerClient, Sizes, bind_shapes, run_node, size_of
from fedtypes.core.graph.nodes import Graph, Var
from fedtypes.core.language.arguments import fetch_all, owned
from fedtypes.core.language.device_array import DeviceArray
from fedtypes.core.types import SERVER, FederatedType
from fedtypes.runtime.backend import Backend
from fedtypes.runtime.memo import once
from fedtypes.runtime.planner.schedule import Plan, plan_of
from fedtypes.runtime.planner.stages import ClientStage, CollectiveStage, ServerStage
from fedtypes.runtime.reduction_tree import CohortShard


def run(backend: Backend, graph: Graph, leaves: Sequence[Any], sizes: Sizes) -> list[Any]:
    """The outputs of a federated graph, each in memory of its own."""
    plan = plan_of(graph)
    values = dict(zip(plan.params, leaves))
    bind_shapes(plan.params, leaves, sizes)
    fresh = set()  # The ids of the results that a stage has made, and that nothing else holds.
    for stage, expiring in zip(plan.stages, plan.expiring):
        inputs = [values[var] for var in stage.inputs]
        if isinstance(stage, ServerStage):
            results = backend.run_graph(stage.graph, inputs, sizes)
            bind_shapes(stage.outputs, results, sizes)
        elif isinstance(stage, ClientStage):
            results = _run_clients(backend, stage, inputs, dict(sizes))
        else:
            results = _run_collective(backend, stage, inputs, sizes)
        if not isinstance(stage, CollectiveStage):
            returned = (value for var, value in zip(stage.outputs, results) if var in plan.returned)
            fresh |= set(map(id, returned)) - set(map(id, inputs))
        values.update(zip(stage.outputs, results))
        for var in expiring:
            del values[var]
    return [
        DeviceArray(leaf) if _stays(var, leaf, plan) else _released(backend.to_host(leaf), fresh)
        for var, leaf in zip(plan.outputs, fetch_all([values[var] for var in plan.outputs]))
    ]


def _stays(var: Var, leaf: Any, plan: Plan) -> bool:
    """Whether a result is on a device, and may be state: an array at the server, like an argument."""
    if isinstance(leaf, np.ndarray) or not getattr(leaf, "ndim", 0):
        return False
    return var.type in once(plan, _stays, lambda: {x.type for x in plan.params if _is_at_server(x)})


def _is_at_server(var: Var) -> bool:
    return isinstance(var.type, FederatedType) and var.type.placement is SERVER


def _run_clients(backend: Backend, stage: ClientStage, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
    count, shared, per_client = (
        size_of(COHORT, sizes),
        inputs[: len(stage.shared)],
        inputs[len(stage.shared) :],
    )
    bind_shapes(stage.zero.params, shared, sizes)
    if count == 0:
        return [
            *map(owned, backend.run_graph(stage.zero, shared, sizes)),
            *(PerClient([]) for _ in stage.kept),
        ]
    totals, kept = backend.run_cohort(stage, shared, per_client, sizes, CohortShard.whole(count))
    return [*totals, *kept]


def _run_collective(
    backend: Backend, stage: CollectiveStage, inputs: Sequence[Any], sizes: Sizes
) -> list[Any]:
    """The op's NumPy reference does the work, and the back end runs the functions inside it."""

    def run_graph(*arguments: Any) -> list[Any]:
        return list(map(backend.to_host, backend.run_graph(*arguments)))

    return run_node(stage.node, list(map(backend.to_host, fetch_all(inputs))), sizes, run_graph)


def _released(leaf: Any, fresh: set[int]) -> Any:
    """The leaf itself the first time, if it is fresh and a kernel wrote it, and otherwise a copy."""
    sample = leaf.values[0] if isinstance(leaf, PerClient) and len(leaf.values) else leaf
    is_copied_out = (
        isinstance(sample, np.ndarray)
        and sample.base is None
        and sample.flags.writeable
        and sample.dtype.kind != "U"
        and sample.dtype != np.float16
    )
    if id(leaf) in fresh and is_copied_out:
        fresh.remove(id(leaf))
        return leaf
    return owned(leaf)
