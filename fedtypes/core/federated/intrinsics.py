"""The intrinsics that place, send and map values."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

from fedtypes.core.containers import container_of, fields_of, tree_leaves
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.federated import primitives
from fedtypes.core.graph.builder import Scope, emit, innermost_scope, is_tracing, new_scope
from fedtypes.core.graph.nodes import Var
from fedtypes.core.language.binding import call_with, name_of, signature_error, takes
from fedtypes.core.language.placed import AtClients, AtServer, Placed
from fedtypes.core.language.static import (
    AtOnePlacement,
    ClientsStruct,
    ClientsValue,
    NotPlaced,
    ServerStruct,
    ServerValue,
    T,
)
from fedtypes.core.language.values import flatten, flatten_result, from_vars, type_of
from fedtypes.core.tensor import random
from fedtypes.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
)
from fedtypes.core.types.classes import contains
from fedtypes.core.types.leaves import leaf_paths, leaf_types
from fedtypes.core.types.relations import Difference, mismatch


def require_tracing(name: str) -> None:
    if not is_tracing():
        raise signature_error(f"`{name}` works only inside a `federated_computation`")


def zipped(value: Any, name: str, placement: Placement | None = None) -> Any:
    """`value` as one placed value, at `placement` if that is given. A struct of placed values is zipped."""
    require_tracing(name)
    leaves = tree_leaves(value)
    places = {leaf.type_signature.placement if isinstance(leaf, Placed) else None for leaf in leaves}
    wanted = placement or (CLIENTS if CLIENTS in places else SERVER)
    if places != {wanted}:
        raise _misplaced(value, name, wanted, placement is not None)
    if isinstance(value, Placed):
        return value
    return Placed(FederatedType(_member_type(value), wanted), [v for leaf in leaves for v in leaf._variables])


def _member_type(value: Any) -> Any:
    fields = fields_of(value)
    if fields is None:
        return value.type_signature.member if isinstance(value, Placed) else type_of(value)
    return StructType([(name, _member_type(item)) for name, item in fields], container_of(value))


def _misplaced(value: Any, name: str, wanted: Placement, is_required: bool) -> FedtypesTypeError:
    message = f"`{name}` needs " + (f"a value at {wanted}" if is_required else "values at one placement")
    type_, _ = flatten(value)
    found = [
        Difference(path, FederatedType(getattr(leaf, "member", leaf), wanted), leaf)
        for path, leaf in zip(leaf_paths(type_), leaf_types(type_))
        if getattr(leaf, "placement", None) is not wanted
    ]
    if not found:
        return FedtypesTypeError(f"{message}, found {type_}", Code.PLACEMENT)
    error = mismatch(message, found)
    first = found[0].found
    if not innermost_scope().is_federated and not isinstance(first, FederatedType):
        error.hint = (
            "this function runs at one place: call intrinsics in the body of a `federated_computation`, "
            "and pass their results to `federated_map`"
        )
    elif name == "federated_broadcast" and isinstance(first, FederatedType) and first.all_equal:
        error.hint = "this value is at CLIENTS already: use it as it is"
    return error


def require_member(value: Placed, fits: Callable[[TensorType], bool], wanted: str) -> None:
    """Raises `wanted` unless the member of `value` is one tensor that `fits`."""
    member = value.type_signature.member
    if not isinstance(member, TensorType) or not fits(member):
        raise FedtypesTypeError(f"{wanted}, found {member}")


def _check_placement(placement: Any) -> None:
    if not isinstance(placement, Placement):
        raise FedtypesTypeError(
            f"{placement!r} is not a placement", Code.PLACEMENT, hint="use ft.SERVER or ft.CLIENTS"
        )


@overload
def federated_zip(value: AtOnePlacement) -> Any: ...
@overload
def federated_zip(value: ClientsStruct) -> AtClients: ...  # type: ignore[overload-overlap]
@overload
def federated_zip(value: ServerStruct) -> AtServer: ...
def federated_zip(value: Any) -> Any:
    """`<{A}@CLIENTS,{B}@CLIENTS> -> {<A,B>}@CLIENTS`, and the same at SERVER."""
    if fields_of(value) is None:
        raise FedtypesTypeError(f"`federated_zip` needs a struct of placed values, found {type_of(value)}")
    return zipped(value, "federated_zip")


def federated_broadcast(value: ServerValue[T]) -> AtClients[T]:
    """`T@SERVER -> T@CLIENTS`: sends the server's value to every client."""
    whole = zipped(value, "federated_broadcast", SERVER)
    sent = emit(primitives.BROADCAST, whole._variables)
    return AtClients(FederatedType(whole.type_signature.member, CLIENTS, True), sent)


def broadcast_partly_once(value: Any, once: Sequence[bool]) -> Any:
    """`federated_broadcast`, with a flag for each leaf that says whether a client downloads it only once."""
    value = zipped(value, "federated_broadcast", SERVER)
    parts = {
        flag: [var for var, own in zip(value._variables, once, strict=True) if own == flag]
        for flag in (True, False)
    }
    sent = {
        True: iter(emit(primitives.BROADCAST, parts[True], once=True)),
        False: iter(emit(primitives.BROADCAST, parts[False])),
    }
    return Placed(
        FederatedType(value.type_signature.member, CLIENTS, True), [next(sent[flag]) for flag in once]
    )


@overload
def federated_value(value: NotPlaced, placement: Literal[Placement.SERVER]) -> AtServer: ...
@overload
def federated_value(value: NotPlaced, placement: Literal[Placement.CLIENTS]) -> AtClients: ...
@overload
def federated_value(value: NotPlaced, placement: Placement) -> Any: ...
def federated_value(value: Any, placement: Placement) -> Any:
    """`T -> T@placement`: the same unplaced value for everyone there."""
    require_tracing("federated_value")
    _check_placement(placement)
    member, variables = flatten(value)
    if contains(member, FederatedType):
        raise FedtypesTypeError(f"`federated_value` needs an unplaced value, found {member}", Code.PLACEMENT)
    return Placed(
        FederatedType(member, placement, True), emit(primitives.VALUE, variables, placement=placement)
    )


def run_at(
    placement: Placement, function: Callable[..., Any], *values: Placed, result: Type | None = None
) -> Any:
    """Maps a Python function of the members of `values`. `result` is its declared type, if any."""
    given = [var for value in values for var in value._variables]
    with new_scope() as scope:
        found, outputs = flatten_result(function(*_declare_members(scope, values)), function)
        # What the server only passes on stays the same variable, so later steps see that it is unchanged.
        passed = dict(zip(scope.params, given)) if placement is SERVER else {}
        body = scope.finish(var for var in outputs if var not in passed)
    clients = primitives.COHORT if placement is CLIENTS else None
    params = {"body": body.graph, "placement": placement, "clients": clients}
    made = iter(emit(primitives.MAP, [*given, *body.captured], **params))
    results = [passed[var] if var in passed else next(made) for var in outputs]
    return Placed(FederatedType(as_declared(found, result), placement), results)


def _declare_members(scope: Scope, values: Sequence[Placed]) -> list[Any]:
    """Adds a parameter for each leaf, and gives the members. A leaf that is given twice is read as one."""
    members = [value.type_signature.member for value in values]
    first: dict[tuple[Var, Type], Var] = {}
    return [
        from_vars(
            member,
            [
                first.setdefault(key, scope.declare(key[1]))
                for key in zip(value._variables, leaf_types(member))
            ],
        )
        for value, member in zip(values, members)
    ]


def as_declared(found: Type, declared: Type | None) -> Type:
    """The declared result type if it fits. Inlining may find more exact sizes, which callers must not see."""
    return declared if declared is not None and declared.is_assignable_from(found) else found


def declared_result(function: Any, name: str) -> Type | None:
    """The type that a computation says it returns, or None for a function that is traced as needed."""
    if not callable(function):
        raise signature_error(
            f"`{name}` needs a function, found {type_of(function)}", "the function comes first"
        )
    if not isinstance(signature := getattr(function, "type_signature", None), FunctionType):
        return None
    if contains(signature, FederatedType):
        raise FedtypesTypeError(
            f"`{name}` needs a function of unplaced values, and `{name_of(function)}` is {signature}",
            Code.PLACEMENT,
            hint="call it directly, or declare the types of the members",
        )
    return signature.result


def require_binary(function: Any, name: str, role: str, operands: str) -> None:
    """Checks that the argument `role` of the intrinsic `name` is a function of two `operands`."""
    declared_result(function, name)
    if not takes(function, 2):
        raise signature_error(f"the `{role}` of `{name}` must take two arguments: {operands}")


@overload
def federated_map(fn: Callable[..., Any], arg: AtOnePlacement) -> Any: ...
@overload
def federated_map(fn: Callable[..., Any], arg: ClientsValue) -> AtClients: ...  # type: ignore[overload-overlap]
@overload
def federated_map(fn: Callable[..., Any], arg: ServerValue) -> AtServer: ...
def federated_map(fn: Callable[..., Any], arg: Any) -> Any:
    """`(T -> U), {T}@CLIENTS -> {U}@CLIENTS`, and the same at SERVER. A struct of placed values is zipped."""
    result, value = declared_result(fn, "federated_map"), zipped(arg, "federated_map")
    return run_at(value.type_signature.placement, lambda member: call_with(fn, member), value, result=result)


@overload
def federated_eval(fn: Callable[[], Any], placement: Literal[Placement.SERVER]) -> AtServer: ...
@overload
def federated_eval(fn: Callable[[], Any], placement: Literal[Placement.CLIENTS]) -> AtClients: ...
@overload
def federated_eval(fn: Callable[[], Any], placement: Placement) -> Any: ...
def federated_eval(fn: Callable[[], Any], placement: Placement) -> Any:
    """`( -> T) -> {T}@CLIENTS` or `T@SERVER`: runs a function without parameters there."""
    require_tracing("federated_eval")
    _check_placement(placement)
    result = declared_result(fn, "federated_eval")
    if not takes(fn, 0):
        raise signature_error("the `fn` of `federated_eval` must take no arguments", "use `federated_map`")
    return run_at(placement, fn, result=result)


def federated_split_key(key: AtServer) -> AtClients:
    """`key@SERVER -> {key}@CLIENTS`: an independent key for each position in the cohort."""
    sent = federated_broadcast(zipped(key, "federated_split_key", SERVER))
    (positions,) = emit(primitives.POSITIONS, [], clients=primitives.COHORT)
    keys: AtClients = run_at(CLIENTS, random.fold_in, sent, Placed(positions.type, [positions]))
    return keys
