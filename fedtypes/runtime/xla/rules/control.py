"""Loops and branches. Each hands on whether a check inside it has failed.

Under `vmap`, JAX runs both branches and the longest loop for all lanes, and then selects each lane's own
results. The flag is one of those, so a check counts only where the evaluator would have reached it.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Graph, Node
from fedtypes.runtime.xla.frame import Elements, Frame, Rule
from fedtypes.runtime.xla.sizes import Size


def _cond(frame: Frame, node: Node, predicate: Any, *outer: Any, if_true: Graph, if_false: Graph) -> Any:
    extents = list(map(frame.extent, node.inputs[1:]))

    def branch(graph: Graph, is_taken: Any) -> Callable[[], Any]:
        return lambda: frame.call(graph, outer, extents, is_taken)

    results, failed = lax.cond(predicate, branch(if_true, predicate), branch(if_false, ~predicate))
    frame.fail_if(failed)
    return results


def _scan(
    frame: Frame,
    node: Node,
    *inputs: Any,
    body: Graph,
    carries: int,
    sliced: int,
    length: Dim,
    reverse: bool,
    source: Elements | None = None,
) -> list[Any]:
    own, steps = carries + sliced, frame.size(length)
    extents = list(map(frame.extent, node.inputs if source is None else node.inputs[1:]))
    extents[carries:own] = [extent[1:] for extent in extents[carries:own]]
    frame.require(True if steps.is_exact else steps.value >= 0)

    def step(carry: Any, taken: Any) -> Any:
        (state, failed), (index, rows) = carry, taken
        is_live = True if steps.is_exact else index < steps.value
        leaves = [] if source is None else source.element(index.astype(np.int32))
        args = [*state, *(leaf for leaf, _ in leaves), *rows, *inputs[own:]]
        shapes = [*extents[:carries], *(extent for _, extent in leaves), *extents[carries:]]
        results, fails = frame.call(body, args, shapes, is_live & ~failed)
        new = results[:carries]
        if not steps.is_exact:
            new, fails = [lax.select(is_live, *pair) for pair in zip(new, state)], fails & is_live
        return (new, failed | fails), results[carries:]

    taken = (
        None if steps.is_exact and source is None else lax.iota(np.int64, steps.bound),
        inputs[carries:own],
    )
    first = list(inputs[:carries]), jnp.asarray(frame.failed)
    (state, frame.failed), stacks = lax.scan(step, first, taken, steps.bound, reverse)
    return [*state, *stacks]


def _while(frame: Frame, node: Node, *inputs: Any, condition: Graph, body: Graph) -> Any:
    carries, extents = len(body.outputs), list(map(frame.extent, node.inputs))

    def tested(state: list[Any], failed: Any, is_live: Any) -> Any:
        (holds,), fails = frame.call(condition, [*state, *inputs[carries:]], extents, is_live & ~failed)
        return holds & frame.is_live & ~(failed | fails), state, failed | fails

    def step(carry: Any) -> Any:
        goes_on, state, _ = carry
        return tested(*frame.call(body, [*state, *inputs[carries:]], extents, goes_on), goes_on)

    first = tested(list(inputs[:carries]), jnp.asarray(frame.failed), True)
    _, state, frame.failed = lax.while_loop(lambda carry: carry[0], step, first)
    return state


def _sequence_reduce(frame: Frame, node: Node, source: Elements, *inputs: Any, body: Graph) -> Any:
    carries, extents = len(body.outputs), list(map(frame.extent, node.inputs[1:]))

    def step(carry: Any) -> Any:
        index, state, failed = carry
        leaves = source.element(index)
        args = [*state, *(leaf for leaf, _ in leaves), *inputs[carries:]]
        shapes = [*extents[:carries], *(extent for _, extent in leaves), *extents[carries:]]
        state, fails = frame.call(body, args, shapes, (index < source.length) & ~failed)
        return index + 1, state, failed | fails

    first = np.int32(0), list(inputs[:carries]), jnp.asarray(frame.failed)
    _, state, frame.failed = lax.while_loop(lambda carry: carry[0] < source.length, step, first)
    return state


def _sequence_positions(frame: Frame, node: Node, source: Elements) -> Any:
    frame.bind(node.outputs[0], (Size(source.longest, source.length.astype(np.int64)),))
    return lax.iota(np.int64, source.longest)


def _sequence_scan(frame: Frame, node: Node, source: Elements, *inputs: Any, **loop: Any) -> Any:
    frame.require(source.length == frame.size(loop["length"]).value)
    return _scan(frame, node, *inputs, source=source, **loop)


RULES: dict[str, Rule] = {
    "cond": _cond,
    "scan": _scan,
    "sequence_positions": _sequence_positions,
    "sequence_reduce": _sequence_reduce,
    "sequence_scan": _sequence_scan,
    "while_loop": _while,
}
