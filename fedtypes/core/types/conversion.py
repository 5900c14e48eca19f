"""Types from the shorthands that users write."""

from typing import Any

import numpy as np

from fedtypes.core.containers import container_of, fields_of
from fedtypes.core.types.classes import CLIENTS, SERVER, FederatedType, StructType, TensorType, Type, invalid
from fedtypes.core.types.notation import parse_type


def to_type(spec: Any) -> Type:
    """The type that `spec` stands for.

    That is a type, its text, a dtype, a `(dtype, shape)` pair, or any struct of those.
    """
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, str):
        return parse_type(spec)
    if _is_dtype(spec):
        return TensorType(spec)
    if type(spec) is tuple and len(spec) == 2 and _is_dtype(spec[0]) and _is_shape(spec[1]):
        return TensorType(*spec)
    fields = fields_of(spec)
    if spec is None or fields is None:
        is_value = isinstance(spec, np.ndarray | np.generic | int | float)
        raise invalid(
            f"{spec!r} is not a type", "for a value, use ft.type_from_tensors" if is_value else None
        )
    if type(spec) in (list, tuple) and any(_is_named_field(item) for item in spec):
        return StructType(spec)
    members = [(name, StructType([], type(None)) if item is None else to_type(item)) for name, item in fields]
    return StructType(members, container_of(spec))


def _is_dtype(spec: Any) -> bool:
    scalars = (np.generic, bool, int, float, str)
    return isinstance(spec, np.dtype) or (isinstance(spec, type) and issubclass(spec, scalars))


def _is_shape(spec: Any) -> bool:
    sizes = (int, np.integer, type(None))
    return spec is None or (isinstance(spec, list | tuple) and all(isinstance(n, sizes) for n in spec))


def _is_named_field(spec: Any) -> bool:
    """Whether `spec` is `("w", type)`, and not a pair of types whose first is given as text."""
    if type(spec) is not tuple or len(spec) != 2 or not isinstance(spec[0], str):
        return False
    try:
        parse_type(spec[0])
    except TypeError:
        return True
    return False


def type_at_server(member: Any) -> FederatedType:
    """The type `member@SERVER`."""
    return FederatedType(member, SERVER)


def type_at_clients(member: Any, all_equal: bool = False) -> FederatedType:
    """The type `{member}@CLIENTS`, or `member@CLIENTS` if `all_equal`."""
    return FederatedType(member, CLIENTS, all_equal)
