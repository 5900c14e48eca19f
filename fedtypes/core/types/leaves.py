"""Types as flat lists of leaves. The graph has no structs: they exist in types and in Python only."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fedtypes.core.containers import build, child_path
from fedtypes.core.types.classes import FederatedType, SequenceType, StructType, TensorType, Type


def leaf_types(type_: Type) -> list[Type]:
    """The tensors and sequences in a type. Those of a placed struct are each placed."""
    match type_:
        case StructType():
            return [leaf for field in type_ for leaf in leaf_types(field)]
        case FederatedType(member, placement, all_equal):
            return [FederatedType(leaf, placement, all_equal) for leaf in leaf_types(member)]
    return [type_]


def leaf_paths(type_: Type, path: str = "") -> list[str]:
    """The path of each leaf, as in `model.layers[0]`."""
    if isinstance(type_, StructType):
        return [
            p for i, (name, t) in enumerate(type_.items()) for p in leaf_paths(t, child_path(path, name, i))
        ]
    return leaf_paths(type_.member, path) if isinstance(type_, FederatedType) else [path]


def count_leaves(type_: Type) -> int:
    if isinstance(type_, StructType):
        return sum(map(count_leaves, type_))
    return count_leaves(type_.member) if isinstance(type_, FederatedType) else 1


def tensor_types(type_: Type) -> list[TensorType]:
    """The leaves of a type that holds tensors alone, such as the element of a sequence."""
    return [leaf for leaf in leaf_types(type_) if isinstance(leaf, TensorType)]


def flat_sequence(columns: Iterable[Type]) -> SequenceType:
    """The type that a sequence has in the graph, where an element is a flat tuple of tensors."""
    return SequenceType(StructType(columns))


def map_type(function: Callable[[Type], Any], type_: Type) -> Any:
    """Builds the containers of a struct type, and fills them with `function` of each other type."""
    if isinstance(type_, StructType):
        return build(type_._container, type_._names, [map_type(function, field) for field in type_])
    return function(type_)


def as_struct(type_: Type) -> Any:
    """A struct type as a struct of types, in its own containers."""
    return map_type(lambda part: part, type_)


def replace_leaves(function: Callable[[Type], Type], type_: Type) -> Type:
    """The same struct type, with `function` applied to each type in it that is no struct."""
    if isinstance(type_, StructType):
        return StructType([(n, replace_leaves(function, t)) for n, t in type_.items()], type_._container)
    return function(type_)


def unflatten(type_: Type, leaves: Iterable[Any]) -> Any:
    """Puts `leaves` into the containers of an unplaced type."""
    remaining: Iterator[Any] = iter(leaves)
    return map_type(lambda _: next(remaining), type_)
