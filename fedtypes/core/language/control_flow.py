"""Control flow: `scan`, `cond` and `while_loop`. They also work on ordinary arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fedtypes.core.containers import tree_leaves, tree_like, tree_map
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.graph.builder import emit, is_tracing, new_scope, share_captures
from fedtypes.core.graph.dims import Dim, never_negative
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.graph.nodes import Shaped, Var
from fedtypes.core.language.binding import signature_error
from fedtypes.core.language.values import LoopState, flatten, from_vars, match_shapes, to_vars, type_of
from fedtypes.core.tensor.array import Array, TracedArray, as_dim
from fedtypes.core.tensor.control import COND, SCAN, WHILE
from fedtypes.core.tensor.operands import lift, shape_error
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.layout import ensure_shape
from fedtypes.core.tensor.promotion import common_size, default_dtype, is_weak, strong
from fedtypes.core.tensor.refusals import unmasked_refusals
from fedtypes.core.types import TensorType

F = TypeVar("F", bound=Callable[..., Any])


def _traced_arrays(tree: Any) -> list[TracedArray]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, TracedArray)]


def _replace_traced(tree: Any, replace: Callable[[TracedArray, Any], Any], news: Sequence[Any]) -> Any:
    remaining = iter(news)
    return tree_map(
        lambda leaf: replace(leaf, next(remaining)) if isinstance(leaf, TracedArray) else leaf, tree
    )


def _as_ordinary(traced: TracedArray, value: np.ndarray) -> Any:
    if traced.weak and not value.ndim:
        return value.item()
    return np.array(value, default_dtype(traced))[()]


def staged(function: F) -> F:
    """Outside a computation, traces `function` and evaluates the graph at once."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return function(*args, **kwargs)
        with new_scope() as scope, unmasked_refusals():
            result = function(*args, **kwargs)
            graph = scope.finish(leaf.variable for leaf in _traced_arrays(result)).graph
        return _replace_traced(result, _as_ordinary, evaluate(graph, []))

    return wrapper  # type: ignore[return-value]


def _count_steps(stacks: Sequence[TracedArray], length: Array) -> Dim:
    if not all(x.dims for x in stacks) or (length is None and not stacks):
        raise shape_error("a scan needs arrays with a first axis, or a length")
    given = [] if length is None else [as_dim(length)]
    steps = common_size(given + [x.dims[0] for x in stacks])
    if isinstance(steps, int) and steps < 0:
        raise shape_error(f"the length of a scan cannot be negative, found {steps}")
    if given and given != [steps]:
        check(length == steps, "the length of a scan must be that of its arrays", Code.SHAPE)
    elif given and not never_negative(steps):
        check(length >= 0, "the length of a scan cannot be negative", Code.SHAPE)
    return steps


@staged
def scan(
    function: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Array = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, y = function(state, x)` for each row `x` of `xs`.

    Gives the last state and the stacked `y`. All may be structs. Without `xs`, it takes `length` steps.
    """
    state, stacks = LoopState.of(init), [lift(strong(x)) for x in tree_leaves(xs)]
    steps = _count_steps(stacks, length)
    stacks = [ensure_shape(x, (steps, *x.dims[1:])) for x in stacks]
    with new_scope() as scope:
        params, before = state.declare(scope)
        rows = [TracedArray(scope.param(Shaped(x.dtype, x.dims[1:]))) for x in stacks]
        result = function(before, tree_like(xs, rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise signature_error(
                "the step of a scan must return a pair", "return `state, None` for no output"
            )
        row_type, outputs = flatten(result[1])
        body = scope.finish([*state.next(result[0], params), *outputs])
    initial, step = state.without_unchanged(body)
    inputs = [*initial, *(x.variable for x in stacks), *step.captured]
    counts = {"carries": len(initial), "sliced": len(stacks), "length": steps}
    results = emit(SCAN, inputs, body=step.graph, reverse=bool(reverse), **counts)
    return state.final(body, results), from_vars(row_type, results[len(initial) :])


def _predicate(value: Any) -> Var:
    return to_vars(value, TensorType(bool), "a condition must be one boolean")[0]


def _branch_type(first: Any, second: Any) -> Any:
    """The type of `first`, whose weak leaves give way to those of `second`."""

    def leading(x: Any, y: Any) -> Any:
        return y if is_weak(x) and not (is_weak(y) and default_dtype(x).kind == "f") else x

    try:
        return type_of(tree_map(leading, first, second))
    except FedtypesTypeError:
        return type_of(first)  # Binding `second` to it will say where the two differ.


@staged
def cond(predicate: Array, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Only one runs, and both must give one type."""
    condition, message = _predicate(predicate), "the branches of a `cond` must give one type"
    with new_scope() as first_scope:
        first_result = if_true(*operands)
        # The first stays open, since a Python number in it takes its dtype from the second.
        with new_scope() as second_scope:
            second_result = if_false(*operands)
            type_ = _branch_type(first_result, second_result)
            others = to_vars(second_result, type_, message)
            second = second_scope.finish(others)
        first = first_scope.finish(match_shapes(to_vars(first_result, type_, message), others))
    graphs, captured = share_captures(first, second)
    return from_vars(type_, emit(COND, [condition, *captured], if_true=graphs[0], if_false=graphs[1]))


@staged
def while_loop(condition: Callable[[Any], Array], body: Callable[[Any], Any], init: Any) -> Any:
    """Runs `state = body(state)` while `condition(state)`. It has no gradient."""
    state = LoopState.of(init)
    with new_scope() as scope:
        test = scope.finish([_predicate(condition(state.declare(scope)[1]))])
    with new_scope() as scope:
        params, before = state.declare(scope)
        step = scope.finish(state.next(body(before), params))
    graphs, captured = share_captures(test, step)
    return from_vars(
        state.type, emit(WHILE, [*state.initial, *captured], condition=graphs[0], body=graphs[1])
    )
