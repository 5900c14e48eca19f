"""The gradient of a loop over a sequence.

Batches differ in shape, so what a step computes cannot be stacked as it is in a `scan`. The forward loop
stacks the state before each step instead, and the backward loop computes each step again from there.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from fedtypes.core.data import primitives, scan
from fedtypes.core.data.loops import Loop
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.gradients.parties import open_producers
from fedtypes.core.gradients.pipelines import MOVABLE
from fedtypes.core.gradients.recomputation import for_recomputing, warn_of_opaque_code
from fedtypes.core.graph.builder import new_scope
from fedtypes.core.graph.nodes import Graph, Op, Shaped, Var
from fedtypes.core.tensor import control
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.backward import Cotangents, Flags, LinearizeRule, PullBack, linearize, or_zeros
from fedtypes.core.tensor.primitives.layout import zeros_as


@attrs.frozen
class _BackwardStep:
    """The body of the backward loop, and the positions of the forward loop's values that it deals with.

    Attributes:
        outer: The outer values whose cotangents the backward loop adds up in its state.
        state: The parts of the forward state whose cotangents it carries.
        stacks: The stacked inputs. Each step gives one row of their cotangents.
        results: The stacked results. Each step takes one row of their cotangents.
        saved: The parts of the forward state that the forward loop must stack for it.
    """

    body: Graph
    captured: Sequence[Var]
    outer: list[int]
    state: list[int]
    stacks: list[int]
    results: list[int]
    saved: list[int]

    @property
    def is_sum(self) -> bool:
        """Whether the steps pass the state's cotangent on unchanged, so that they may run in any order."""
        carried = slice(len(self.outer), len(self.outer) + len(self.state))
        return self.body.outputs[carried] == self.body.params[carried]


def _positions(flags: Flags) -> list[int]:
    return list(itertools.compress(itertools.count(), flags))


def _backward_step(loop: Loop, active: Flags, wanted: Flags) -> _BackwardStep:
    """`active` flags the params of the body, and `wanted` its outputs."""
    carries, first_outer = len(loop.state), len(active) - len(loop.outer)
    first_row = first_outer - len(loop.stacks)
    active, wanted = control.on_gradient_path(loop.body, carries, active, wanted)
    active_state, stacks, outer = map(
        _positions, (active[:carries], active[first_row:first_outer], active[first_outer:])
    )
    seeded = _positions(wanted)
    with new_scope() as scope:
        state, element, rows = loop.declare(scope)
        args = [*state, *element, *rows, *loop.outer]
        results, pull_back = linearize(for_recomputing(loop.body), args, active, wanted)
        totals = [scope.param(loop.outer[i].type) for i in outer]
        seeds = {i: scope.param(results[i].type) for i in seeded}
        found = or_zeros(pull_back([seeds.get(i) for i in range(len(results))]), args)
        sums = [
            (TracedArray(t) + TracedArray(found[first_outer + i])).variable for t, i in zip(totals, outer)
        ]
        step = scope.finish(
            [*sums, *(found[i] for i in active_state), *(found[first_row + i] for i in stacks)]
        )
    warn_of_opaque_code(step.graph)
    read = {var for node in step.graph.nodes for var in node.inputs}
    saved = _positions([var in read for var in state])
    if not all(isinstance(state[i].type, Shaped) for i in saved):
        raise FedtypesTypeError("a loop whose state holds a dataset has no gradient", Code.GRADIENT)
    carried, stacked = list(seeds.values())[: len(active_state)], list(seeds.values())[len(active_state) :]
    params = (*totals, *carried, *element, *stacked, *(state[i] for i in saved), *rows, *step.captured)
    body = attrs.evolve(step.graph, params=params)
    return _BackwardStep(body, step.captured, outer, active_state, stacks, seeded[len(active_state) :], saved)


def _linearize_loop(
    op: Op, inputs: Sequence[Var], active: Flags, wanted: Flags, **params: Any
) -> tuple[Sequence[Var], PullBack]:
    loop = Loop.of(op, inputs, params)
    if loop.source and active[0]:
        return loop.emit(), functools.partial(_refuse, loop.source)
    back = _backward_step(loop, loop.for_params(active), wanted)
    count, body = len(loop.body.outputs), loop.body
    saving = attrs.evolve(body, outputs=(*body.outputs, *(body.params[i] for i in back.saved)))
    outputs = attrs.evolve(loop, body=saving).emit()
    results, saved = outputs[:count], outputs[count:]

    def pull_back(cotangents: Cotangents) -> Cotangents:
        seeds = or_zeros(cotangents, results)
        totals = [zeros_as(TracedArray(loop.outer[i])).variable for i in back.outer]
        state = [*totals, *(seeds[i] for i in back.state)]
        stacks = [*(seeds[i] for i in back.results), *saved, *loop.stacks]
        length = stacks[0].type.shape[0] if stacks else loop.length
        reverse = not (back.is_sum or loop.reverse)
        found = Loop(loop.source, state, stacks, back.captured, back.body, length, reverse).emit()
        first_stack, first_outer = (len(inputs) - len(loop.outer) - n for n in (len(loop.stacks), 0))
        places = [
            *(first_outer + i for i in back.outer),
            *(first_stack - len(loop.state) + i for i in back.state),
            *(first_stack + i for i in back.stacks),
        ]
        return list(map(dict(zip(places, found)).get, range(len(inputs))))

    return results, pull_back


def _linearize_scan(inputs: Sequence[Var], active: Flags, wanted: Flags, **params: Any) -> Any:
    """A scan around loops over datasets recomputes its steps: their saved values have unknown lengths."""
    assert control.SCAN.linearize is not None
    if any(node.op in (primitives.REDUCE, scan.SCAN) for node in params["body"].walk()):
        return _linearize_loop(control.SCAN, inputs, active, wanted, **params)
    return control.SCAN.linearize(inputs, active, wanted, **params)


def _refuse(source: Var, cotangents: Cotangents) -> Cotangents:
    """Raises for a dataset that depends on the argument by a step that `pipelines` could not move."""
    producers = open_producers()
    while (producer := producers.get(source)) and producer.op in MOVABLE:
        source = producer.inputs[0]
    raise FedtypesTypeError(
        f"`{producer.op.name}` has no gradient here"
        if producer
        else "a dataset that is sent has no gradient",
        Code.GRADIENT,
        hint="do what depends on the argument last, in a `map` right before `reduce` or in the step itself",
        span=producer.span if producer else None,
    )


RULES: dict[Op, LinearizeRule] = {
    control.SCAN: _linearize_scan,
    primitives.REDUCE: functools.partial(_linearize_loop, primitives.REDUCE),
    scan.SCAN: functools.partial(_linearize_loop, scan.SCAN),
}
