"""Converts between the Python values that traced functions handle and the flat variables of the graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import (
    child_path,
    container_of,
    describe,
    fields_of,
    join_paths,
    match_fields,
    tree_leaves,
)
from fedtypes.core.data.primitives import REORDER
from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError
from fedtypes.core.graph.builder import Closure, Scope, emit
from fedtypes.core.graph.nodes import Shaped, Var
from fedtypes.core.language.binding import name_of
from fedtypes.core.language.placed import Placed, unzip
from fedtypes.core.language.sequence_value import SequenceValue, to_stream
from fedtypes.core.language.tensors import column_order, to_tensor
from fedtypes.core.spans import definition_span
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.operands import lift, to_numpy
from fedtypes.core.tensor.primitives.effects import OPAQUE, Opaque
from fedtypes.core.tensor.primitives.layout import ensure_shape
from fedtypes.core.tensor.promotion import convert, default_dtype, is_weak, strong
from fedtypes.core.types import FederatedType, FunctionType, SequenceType, StructType, TensorType, Type
from fedtypes.core.types.classes import check_depth, contains
from fedtypes.core.types.leaves import count_leaves, leaf_paths, leaf_types, map_type
from fedtypes.core.types.relations import Difference, differences, mismatch


def type_of(tensors: Any) -> Any:
    """The type of an array, a dataset, or a struct of them. A Python float is float32, and an int int32."""
    return _type_of(tensors, 0)


def _type_of(value: Any, depth: int) -> Type:
    if is_weak(value):
        shape = value.type_signature.shape if isinstance(value, TracedArray) else ()
        return TensorType(default_dtype(value), shape)
    if isinstance(value, np.ndarray | np.generic | bool | str | bytes):
        array = to_numpy(value)
        return TensorType(array.dtype, array.shape)
    if (fields := fields_of(value)) is not None:
        check_depth(depth)
        return StructType([(name, _type_of(item, depth + 1)) for name, item in fields], container_of(value))
    if isinstance(signature := getattr(value, "type_signature", None), Type):
        return signature
    if hasattr(value, "__array__"):
        return _type_of(to_numpy(value), depth)
    hint = "call it" if callable(value) else "make it a list" if isinstance(value, Iterable) else None
    raise FedtypesTypeError(
        f"{describe(value)} has no type: it is no array, dataset or struct of them", hint=hint
    )


class _Declared(TracedArray):
    """A result whose type is the one that its computation declares, although the graph knows more."""

    __slots__ = ("_declared",)

    def __init__(self, var: Var, declared: TensorType) -> None:
        super().__init__(var)
        self._declared = declared

    @property
    def type_signature(self) -> TensorType:
        return self._declared


def from_vars(type_: Type, variables: Iterable[Var], *, declared: bool = False) -> Any:
    """The value of type `type_` that a traced function sees.

    An array reports the shape that its variable has, unless `declared` holds it to `type_`.
    """
    remaining = iter(variables)

    def leaf(part: Any) -> Any:
        if isinstance(part, FederatedType):
            return Placed(part, [next(remaining) for _ in range(count_leaves(part))])
        if isinstance(part, SequenceType):
            return SequenceValue._public_class(part.element, next(remaining))
        array = TracedArray(next(remaining))
        return _Declared(array.variable, part) if declared and array.type_signature != part else array

    return map_type(leaf, type_)


def declare(scope: Scope, type_: Type) -> Any:
    """Adds parameters for a value of `type_` to `scope`, and gives that value."""
    return from_vars(type_, [scope.declare(leaf) for leaf in leaf_types(type_)])


def to_vars(value: Any, expected: Type, message: str, path: str = "") -> list[Var]:
    """The variables of `value`, in the order of `expected`. Raises `message` with each difference."""
    binder = _Binder()
    binder.bind(value, expected, path)
    if binder.problems:
        raise mismatch(message, binder.problems, list(dict.fromkeys(binder.notes)))
    return binder.variables


def is_same(a: Any, b: Any) -> bool:
    """Whether two leaves are known to be one value: the same object, or while tracing the same variable."""
    return a is b or (isinstance(a, TracedArray) and isinstance(b, TracedArray) and a.variable is b.variable)


def call_opaque(code: Opaque, argument: Any = None) -> Any:
    """Adds a call of code that is not traced to the graph, and gives its result."""
    message = "the argument has the wrong type"
    inputs = [] if code.parameter is None else to_vars(argument, code.parameter, message)
    return from_vars(code.result, emit(OPAQUE, inputs, code=code))


def flatten(value: Any) -> tuple[Any, list[Var]]:
    """The type of `value`, and its variables."""
    type_ = type_of(value)
    if contains(type_, FunctionType):
        raise FedtypesTypeError(f"expected a value, found the computation {type_}", hint="call it")
    return type_, to_vars(value, type_, "this value has no type")


def flatten_result(result: Any, function: Any) -> tuple[Any, list[Var]]:
    check_returned(result, function)
    return flatten(result)


def check_returned(result: Any, function: Any) -> None:
    if result is None:
        name = "the step" if function is None else f"`{name_of(function)}`"
        hint = "add the missing `return`; to return nothing, return `()`"
        raise FedtypesTypeError(
            f"{name} returned None", Code.SIGNATURE, hint=hint, span=definition_span(function)
        )


def _is_constant_sequence(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not any(isinstance(leaf, TracedArray | Placed) for leaf in tree_leaves(value))
    return isinstance(value, SequenceValue)


class _Binder:
    def __init__(self) -> None:
        self.variables: list[Var] = []
        self.problems: list[Difference] = []
        self.notes: list[str] = []

    def bind(self, value: Any, expected: Type, path: str) -> None:
        match expected:
            case StructType():
                self.struct(unzip(value) if contains(expected, FederatedType) else value, expected, path)
            case FederatedType(StructType() as member) if self.may_zip(value, expected):
                fields = [(name, attrs.evolve(expected, member=field)) for name, field in member.items()]
                self.struct(unzip(value), StructType(fields), path)
            case FederatedType() if isinstance(value, Placed):
                self.leaf(value._variables, expected, value.type_signature, path)
            case SequenceType() if isinstance(value, SequenceValue) and isinstance(value._source, Var):
                self.sequence(value, expected, path)
            case SequenceType() if _is_constant_sequence(value):
                constant = SequenceValue(expected.element, to_stream(value, expected, path))
                self.variables.append(constant._variable)
            case TensorType() if not isinstance(value, Placed):
                self.tensor(as_operand(value), expected, path)
            case _:
                self.problems.append(Difference(path, expected, type_of(value)))

    @staticmethod
    def may_zip(value: Any, expected: FederatedType) -> bool:
        if isinstance(value, Placed):
            found = value.type_signature
            return found.placement is expected.placement and found.all_equal >= expected.all_equal
        return all(isinstance(leaf, Placed) for leaf in tree_leaves(value))

    def struct(self, value: Any, expected: StructType, path: str) -> None:
        fields = match_fields(value, expected._names)
        if fields is None:
            self.problems.append(Difference(path, expected, type_of(value)))
        for index, (field, (name, type_)) in enumerate(zip(fields or (), expected.items())):
            self.bind(field, type_, child_path(path, name, index))

    def leaf(self, variables: Sequence[Var], expected: Type, found: Type, path: str) -> None:
        self.variables.extend(variables)
        for difference in differences(expected, found, path):
            self.problems.append(difference)
            dtypes = {getattr(side, "dtype", None) for side in (difference.expected, difference.found)}
            for span in (var.widened_at for var in variables if var.widened_at and len(dtypes) > 1):
                self.notes.append(f"note: the dtype was widened at {span}: {span.source.strip()}")

    def sequence(self, value: SequenceValue, expected: SequenceType, path: str) -> None:
        order = column_order(expected.element, value.element_type)
        if order is None or order == sorted(order):
            self.leaf([value._variable], expected, value.type_signature, path)
            return
        self.variables.extend(emit(REORDER, [value._variable], order=tuple(order)))
        found = leaf_types(value.element_type)
        for wanted, own, index in zip(leaf_types(expected.element), leaf_paths(expected.element), order):
            self.problems.extend(differences(wanted, found[index], join_paths(path, own)))

    def tensor(self, value: Any, expected: TensorType, path: str) -> None:
        if not isinstance(value, TracedArray):
            try:
                value = lift(to_tensor(value, expected, path), expected.dtype)
            except FedtypesTypeError:
                self.problems.append(Difference(path, expected, type_of(value)))
                return
        elif value.weak:
            fits = expected.dtype.kind == "f" or (expected.dtype.kind in "iu" and value.dtype.kind in "iu")
            value = convert(value, expected.dtype) if fits else strong(value)
        self.leaf([value.variable], expected, value.type_signature, path)


@attrs.frozen
class LoopState:
    """What a loop carries from step to step."""

    type: Type
    initial: list[Var]

    @staticmethod
    def of(value: Any, step: Any = None) -> LoopState:
        """If the step is a computation, the state has its declared type, and constants convert to that."""
        parameter = getattr(getattr(step, "type_signature", None), "parameter", None)
        if isinstance(parameter, StructType) and len(parameter) == 2:
            message = "the initial state does not have the type that the step takes"
            variables = to_vars(value, parameter[0], message)
            return LoopState(type_of(from_vars(parameter[0], variables)), variables)
        return LoopState(*flatten(value))

    def declare(self, scope: Scope) -> tuple[list[Var], Any]:
        params = [scope.param(var.type) for var in self.initial]
        return params, from_vars(self.type, params)

    def next(self, value: Any, params: Sequence[Var]) -> list[Var]:
        if self.initial:
            check_returned(value, None)
        try:
            variables = to_vars(value, self.type, "a loop's state must keep its type and shape")
        except FedtypesTypeError as error:
            error.hint = "start from a state of the type that the step gives, or convert what the step gives"
            raise
        return match_shapes(variables, params)

    def without_unchanged(self, body: Closure) -> tuple[list[Var], Closure]:
        """The initial state and the body, once the leaves that no step changes have become outer values.

        The state comes first in the parameters and in the outputs of `body`.
        """
        graph, same = body.graph, self._unchanged(body)
        params = (*_without(graph.params, same), *(graph.params[i] for i in same))
        outer = (*body.captured, *(self.initial[i] for i in same))
        graph = attrs.evolve(graph, params=params, outputs=tuple(_without(graph.outputs, same)))
        return _without(self.initial, same), Closure(graph, outer)

    def final(self, body: Closure, results: Iterable[Var]) -> Any:
        """The last state, from the results of that loop. An unchanged leaf is the variable that went in."""
        same, remaining = self._unchanged(body), iter(results)
        return from_vars(
            self.type, [var if i in same else next(remaining) for i, var in enumerate(self.initial)]
        )

    def _unchanged(self, body: Closure) -> dict[int, None]:
        graph = body.graph
        return dict.fromkeys(i for i in range(len(self.initial)) if graph.outputs[i] is graph.params[i])


def _without(variables: Sequence[Var], positions: Container[int]) -> list[Var]:
    return [var for i, var in enumerate(variables) if i not in positions]


def match_shapes(variables: Sequence[Var], like: Sequence[Var]) -> list[Var]:
    """The variables, with the symbols that those in `like` have for their unknown sizes."""
    try:
        return [
            ensure_shape(TracedArray(var), other.type.shape).variable
            if isinstance(other.type, Shaped) and other.type.ranked
            else var
            for var, other in zip(variables, like, strict=True)
        ]
    except FedtypesError as error:
        error.hint = "the state of a loop, and the result of a `cond`, must have one shape"
        raise
