"""Puts the steps of a native pipeline together, where a loop reads it."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.core.graph.nodes import Graph, Node, Var, bind_sizes
from fedtypes.core.graph.replay import rebuild
from fedtypes.runtime.cpu.ir.statements import Tensor
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.pipelines import sources, steps
from fedtypes.runtime.cpu.lowering.pipelines.plan import Demand, sources_of
from fedtypes.runtime.cpu.lowering.pipelines.runs import Element, Source

# Emits a graph, given its arguments and how a native loop reads its result, if one does.
Lower = Callable[[Emitter, Graph, Sequence[Any], Demand | None], list[Any]]

_STEPS: dict[str, Callable[..., Source]] = {
    "sequence_batch": steps.batched,
    "sequence_concatenate": steps.concatenated,
    "sequence_enumerate": steps.enumerated,
    "sequence_epochs": steps.with_epochs,
    "sequence_filter": steps.filtered,
    "sequence_flat_map": steps.flat_mapped,
    "sequence_map": steps.mapped,
    "sequence_range": sources.from_range,
    "sequence_reorder": steps.reordered,
    "sequence_repeat": steps.repeat,
    "sequence_skip": steps.skip,
    "sequence_slices": sources.from_slices,
    "sequence_take": steps.take,
    "sequence_unbatch": steps.unbatched,
}


@attrs.frozen(eq=False)
class Deferred:
    """What a sequence is lowered to if its step runs inside each loop that reads it."""

    step: Node
    inputs: Sequence[Any]


def source_of(e: Emitter, value: Any, var: Var, demand: Demand, lower: Lower) -> Source:
    """Opens the datasets of a pipeline, and checks its counts."""
    if not isinstance(value, Deferred):
        return sources.from_dataset(e, value, var.type, demand)
    step, after = value.step, demand.through(value.step)
    given = [source_of(e, x, source, after, lower) for x, source in zip(value.inputs, sources_of(step))]
    rest = value.inputs[len(given) :]
    if not step.subgraphs:
        return _STEPS[step.op.name](e, step, *given, *rest)

    def function(element: Element) -> Any:
        body = specialized(step.params["body"], element)
        args = [*map(e.repeatable, element), *rest]
        if step.op.name != "sequence_flat_map":
            return lower(e, body, args, None)
        return source_of(e, lower(e, body, args, after)[0], body.outputs[0], after, lower)

    return _STEPS[step.op.name](e, step, *given, function)


def specialized(body: Graph, first: Sequence[Tensor]) -> Graph:
    """`body` for first arguments of these sizes."""
    sizes: dict[Symbol, Dim] = {}
    for param, x in zip(body.params, first):
        bind_sizes(param.type, x.shape, sizes)
    own = {symbol: size for symbol, size in sizes.items() if symbol in body.binds}
    return rebuild(attrs.evolve(body, binds=body.binds - own.keys()), sizes=own) if own else body
