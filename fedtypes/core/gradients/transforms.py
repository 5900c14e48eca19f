"""`grad` and `value_and_grad`, of local functions and of federated ones."""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from fedtypes.core.containers import Struct, describe, tree_leaves, tree_map
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.gradients import loops, rounds
from fedtypes.core.gradients.parties import member_of, placement_of, zeros_at_server
from fedtypes.core.gradients.pipelines import fuse_pipelines
from fedtypes.core.graph.builder import innermost_scope, is_tracing, new_scope
from fedtypes.core.graph.nodes import Graph, Var
from fedtypes.core.language.binding import name_of, signature_error
from fedtypes.core.language.control_flow import staged
from fedtypes.core.language.placed import Placed, unzip
from fedtypes.core.language.sequence_value import SequenceValue
from fedtypes.core.language.static import Gradient, ValueAndGradient
from fedtypes.core.language.values import flatten, from_vars, type_of
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.backward import RULES, Flags, is_float, linearize
from fedtypes.core.tensor.operands import lift
from fedtypes.core.tensor.primitives.layout import zeros_as
from fedtypes.core.tensor.promotion import strong
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, TensorType, Type
from fedtypes.core.types.classes import contains
from fedtypes.core.types.leaves import replace_leaves

RULES.update(loops.RULES)  # Every gradient starts here, so `linearize` knows of datasets in time.

Value = TypeVar("Value")


@overload
def value_and_grad(function: Callable[..., Value], *, has_aux: bool = False) -> ValueAndGradient[Value]: ...
@overload
def value_and_grad(
    function: Callable[..., Value], argnums: int | Sequence[int], has_aux: bool = False
) -> Callable[..., tuple[Value, Any]]: ...
def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the value of `function` and its gradient for the arguments at `argnums`.

    They may be structs, whose leaves that are not floats get zeros. The value must be a float scalar,
    or with `has_aux` a pair of that and anything else.

    Inside a federated computation the value may be at the server, and then so is the gradient. The arguments
    at `argnums` are at the server too, or unplaced. The backward pass is made of intrinsics: for each round,
    a broadcast of cotangents, a map that computes the clients' work again and pulls it back, and a sum.
    That sum has no noise, so a gradient through a private aggregator or DP-SGD is not private, and warns.
    Opaque code inside that work, or inside a dataset's `reduce`, must give the same results a second time.
    """
    if not callable(function):
        raise signature_error(f"a gradient needs a function, found {describe(function)}")
    is_single = not isinstance(argnums, Iterable)
    asked: list[Any] = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(isinstance(i, numbers.Integral) for i in asked):
        raise signature_error(f"`argnums` must be a position or several, found {argnums!r}")

    @staged
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= i < len(args) for i in asked):
            raise signature_error(f"cannot differentiate by argument {argnums} of {len(args)}")
        positions = list(dict.fromkeys(i % len(args) for i in asked))
        type_, inputs = flatten([args[i] for i in positions])
        active, is_federated = _floats(type_[0], inputs) if inputs else [], innermost_scope().is_federated
        with new_scope() as scope:
            scope.is_federated, given = is_federated, list(args)
            for i, traced in zip(positions, from_vars(type_, [scope.param(var.type) for var in inputs])):
                given[i] = traced
            value = function(*given, **kwargs)
            value = _with_aux(value) if has_aux else _scalar(value)
            closure = scope.finish(var for leaf in tree_leaves(value) for var in _variables(leaf))
        operands, flags = [*inputs, *closure.captured], [*active, *[False] * len(closure.captured)]
        if placement_of(closure.graph.outputs[0]):
            outputs, found = rounds.differentiate(closure.graph, operands, flags)
            type_ = replace_leaves(
                lambda x: FederatedType(x, SERVER) if isinstance(x, TensorType) else x, type_
            )
            zeros = zeros_at_server([var for var, g in zip(inputs, found) if g is None])
        else:
            outputs, found = _differentiate_locally(closure.graph, operands, flags)
            zeros = zeros_at_server(list(filter(placement_of, inputs)))
        gradients = from_vars(
            type_,
            [g or zeros.get(var) or zeros_as(TracedArray(var)).variable for g, var in zip(found, inputs)],
        )
        value = tree_map(functools.partial(_with_variables, iter(outputs)), value)
        results = tuple(gradients[positions.index(i % len(args))] for i in asked)
        return value, results[0] if is_single else results

    @functools.wraps(function, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            _refuse_federated(function)
        return differentiate(*args, **kwargs)

    return checked


@overload
def grad(function: Callable[..., Any]) -> Gradient: ...
@overload
def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]: ...
def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value: the gradient, or with `has_aux` the pair `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def _differentiate_locally(
    graph: Graph, args: Sequence[Var], active: Flags
) -> tuple[list[Var], list[Var | None]]:
    active = [flag and is_float(var) for var, flag in zip(args, active)]
    wanted = [i == 0 for i in range(len(graph.outputs))]
    outputs, pull_back = linearize(fuse_pipelines(graph, active), args, active, wanted)
    return outputs, list(pull_back([lift(1, outputs[0].type.dtype).variable, *[None] * (len(outputs) - 1)]))


def _refuse_federated(function: Any) -> None:
    signature = getattr(function, "type_signature", None)
    if isinstance(signature, Type) and contains(signature, FederatedType):
        raise FedtypesTypeError(
            f"the gradient of `{name_of(function)}` can be taken only inside a federated computation",
            Code.GRADIENT,
            hint="call `ft.grad` in the body of a `federated_computation` that takes the same arguments",
        )


def _floats(first: Type, inputs: Sequence[Var]) -> list[bool]:
    """Flags the arguments' leaves that get a gradient. `first` is the type of the first argument."""
    if at_clients := [var.type for var in inputs if placement_of(var) is CLIENTS]:
        raise FedtypesTypeError(
            f"a gradient needs floats at the server, found {at_clients[0]}",
            Code.GRADIENT,
            hint="broadcast inside the function; for a client's own gradient, use `ft.grad` in a map",
        )
    leaves = list(map(member_of, inputs))
    flags = [isinstance(leaf, TensorType) and leaf.dtype.kind == "f" for leaf in leaves]
    if not (any(flags) and all(isinstance(leaf, TensorType) for leaf in leaves)):
        raise FedtypesTypeError(f"a gradient needs arrays of floats, found {first}", Code.GRADIENT)
    return flags


def _with_aux(value: Any) -> tuple[Any, Any]:
    pair = unzip(value)
    if not isinstance(pair, tuple | list | Struct) or len(pair) != 2:
        raise FedtypesTypeError("with `has_aux` the function must return a pair", Code.GRADIENT)
    return _scalar(pair[0]), pair[1]


def _scalar(value: Any) -> TracedArray | Placed:
    found = type_of(value)
    is_placed = isinstance(found, FederatedType)
    member = found.member if is_placed else found
    is_scalar = isinstance(member, TensorType) and member.shape == ()
    if is_placed and found.placement is CLIENTS:
        hint = "aggregate it with `federated_mean`, or take each client's own gradient inside `federated_map`"
    elif is_scalar and member.dtype.kind == "f":
        return value if is_placed else lift(strong(value))
    elif is_scalar:
        hint = "compute it from floats: integers and booleans have no gradient"
    elif is_placed:
        hint = "map `np.sum` over it with `federated_map`, and return other values with `has_aux=True`"
    else:
        hint = "reduce it with `np.mean` or `np.sum`, and return other values with `has_aux=True`"
    raise FedtypesTypeError(f"a gradient needs a float scalar, found {found}", Code.GRADIENT, hint=hint)


def _variables(leaf: Any) -> Sequence[Var]:
    """Those that a leaf of the function's result holds. Any other leaf is passed on as it is."""
    if isinstance(leaf, SequenceValue):
        return [leaf._source] if isinstance(leaf._source, Var) else []
    if isinstance(leaf, Placed):
        return leaf._variables
    return [leaf.variable] if isinstance(leaf, TracedArray) else []


def _with_variables(remaining: Iterator[Var], leaf: Any) -> Any:
    if isinstance(leaf, TracedArray):
        return TracedArray(next(remaining), leaf.weak)
    return from_vars(leaf.type_signature, remaining) if _variables(leaf) else leaf
