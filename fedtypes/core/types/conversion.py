"""Types from the shorthands that users write."""

import reprlib
from typing import Any

import numpy as np

from fedtypes.core.containers import Fields, Name, container_of, fields_of
from fedtypes.core.types.annotations import annotation_type, is_annotation
from fedtypes.core.types.classes import (
    CLIENTS,
    DTYPES,
    SERVER,
    FederatedType,
    StructType,
    TensorType,
    Type,
    check_depth,
    invalid,
)
from fedtypes.core.types.notation import parse_type

_NOTHING = StructType([], type(None))


def to_type(obj: Any) -> Type:
    """The type that `obj` stands for.

    That is a type, its text, a dtype, a `(dtype, shape)` pair, an annotation such as
    `ft.AtServer[np.float32]` or a class of annotated fields, or any struct of those.
    """
    return obj if isinstance(obj, Type) else _convert(obj, 0, {})


def _convert(spec: Any, depth: int, seen: dict[int, tuple[Type, Any]]) -> Type:
    """`seen` has each struct once, so that one that repeats its parts meets the limit on size at once."""
    check_depth(depth)
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, str):
        return parse_type(spec)
    if _is_dtype(spec):
        return TensorType(spec)
    if _is_pair(spec) and _is_dtype(spec[0]) and _is_shape(spec[1]):
        return TensorType(*spec)
    if is_annotation(spec) and (annotated := annotation_type(spec)) is not None:
        return annotated
    if id(spec) not in seen:
        fields, container = _fields(spec)
        members = [
            (name, _NOTHING if item is None else _convert(item, depth + 1, seen)) for name, item in fields
        ]
        seen[id(spec)] = StructType(members, container), spec
    return seen[id(spec)][0]


def _fields(spec: Any) -> tuple[Fields, type | None]:
    fields = fields_of(spec)
    if spec is None or fields is None:
        is_value = isinstance(spec, np.ndarray | np.generic | int | float)
        hint = "for the type of a value, use `ft.type_from_tensors`" if is_value else None
        raise invalid(f"{reprlib.repr(spec)} is not a type", hint)
    if type(spec) in (list, tuple) and any(_is_pair(item) and _is_name(item[0]) for item in spec):
        return [item if _is_pair(item) and isinstance(item[0], Name) else (None, item) for item in spec], None
    return fields, container_of(spec)


def _is_pair(spec: Any) -> bool:
    return type(spec) is tuple and len(spec) == 2


def _is_dtype(spec: Any) -> bool:
    if isinstance(spec, type):
        return issubclass(spec, np.generic | bool | int | float | str)
    return isinstance(spec, np.dtype) or (isinstance(spec, str) and spec in DTYPES)


def _is_shape(spec: Any) -> bool:
    sizes = (int, np.integer, type(None))
    return spec is None or (isinstance(spec, list | tuple) and all(isinstance(n, sizes) for n in spec))


def _is_name(spec: Any) -> bool:
    """Whether `spec` names a field or leaves it unnamed, and is not the text of a type."""
    if not isinstance(spec, str):
        return spec is None
    return spec not in DTYPES and not any(mark in spec for mark in "<[({*@")


def type_at_server(type_spec: Any) -> FederatedType:
    """The type `T@SERVER`."""
    return FederatedType(type_spec, SERVER)


def type_at_clients(type_spec: Any, all_equal: bool = False) -> FederatedType:
    """The type `{T}@CLIENTS`, or `T@CLIENTS` if `all_equal`."""
    return FederatedType(type_spec, CLIENTS, all_equal)
