"""The value that a federated computation sees at SERVER or CLIENTS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from fedtypes.core.containers import build, field_position
from fedtypes.core.errors import Code, FedtypesTypeError, FieldError
from fedtypes.core.graph.nodes import Var
from fedtypes.core.types import FederatedType, StructType
from fedtypes.core.types.leaves import count_leaves

_HINT = "put the operation in a `numpy_computation`, and apply that with `federated_map`"


class Placed:
    """Stands for a placed value. A struct's fields are read by attribute, name, index or unpacking."""

    __slots__ = ("_variables", "type_signature")

    def __init__(self, type_signature: FederatedType, variables: Sequence[Var]) -> None:
        self.type_signature, self._variables = type_signature, tuple(variables)

    def __getitem__(self, key: str | int) -> Placed:
        return _fields(self)[field_position(_struct(self)._names, key)]

    def __getattr__(self, name: str) -> Placed:
        if name.startswith("_") or name == "type_signature":
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Placed]:
        return iter(_fields(self))

    def __len__(self) -> int:
        return len(_struct(self))

    def __repr__(self) -> str:
        return f"Placed({self.type_signature})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        message = f"a value of type {self.type_signature} is placed, so it cannot be computed with directly"
        raise FedtypesTypeError(message, Code.PLACEMENT, hint=_HINT)

    __array__ = __array_ufunc__ = __array_function__ = __bool__ = __float__ = __int__ = __index__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = (
        _refuse
    )
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __neg__ = __abs__ = _refuse


def _struct(value: Placed) -> StructType:
    member = value.type_signature.member
    if not isinstance(member, StructType):
        raise FieldError(f"a value of type {value.type_signature} has no fields", hint=_HINT)
    return member


def _fields(value: Placed) -> list[Placed]:
    whole, fields, start = value.type_signature, [], 0
    for member in _struct(value):
        stop = start + count_leaves(member)
        fields.append(
            Placed(FederatedType(member, whole.placement, whole.all_equal), value._variables[start:stop])
        )
        start = stop
    return fields


def unzip(value: Any) -> Any:
    """A placed struct as a struct of placed values. Anything else stays as it is."""
    if not isinstance(value, Placed) or not isinstance(member := value.type_signature.member, StructType):
        return value
    return build(member._container, member._names, _fields(value))
