"""The value that a federated computation sees at SERVER or CLIENTS."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn

import attrs
from typing_extensions import TypeVar

from fedtypes.core.containers import build, field_position
from fedtypes.core.errors import Code, FedtypesTypeError, FieldError
from fedtypes.core.graph.builder import innermost_scope, is_tracing
from fedtypes.core.graph.nodes import Var
from fedtypes.core.memo import memoize_by_identity
from fedtypes.core.tensor.refusals import format_traced
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, StructType, Type
from fedtypes.core.types.leaves import count_leaves

T_co = TypeVar("T_co", covariant=True, default=Any)

_HINT = "put the operation in a `numpy_computation`, and apply that with `federated_map`"
_AGGREGATIONS = {"mean": "mean", "average": "mean", "sum": "sum", "max": "max", "min": "min"}
_OVER_CLIENTS_HINT = (
    "a computation cannot loop over the clients: aggregate with `federated_sum` or `federated_mean`, "
    "and count them with `federated_sum(federated_value(1, ft.CLIENTS))`"
)


class Placed:
    """Stands for a placed value. A struct's fields are read by attribute, name, index, slice or unpacking."""

    __slots__ = ("_variables", "type_signature")

    def __new__(cls, type_signature: FederatedType | None = None, variables: Sequence[Var] = ()) -> Placed:
        if type_signature is None:  # As `copy` calls it.
            return object.__new__(cls)
        return object.__new__(AtServer if type_signature.placement is SERVER else AtClients)

    def __init__(self, type_signature: FederatedType, variables: Sequence[Var]) -> None:
        self.type_signature, self._variables = type_signature, tuple(variables)

    def __getitem__(self, key: str | int | slice) -> Placed:
        struct = _struct(self)
        if isinstance(key, slice):
            return _part(self, struct[key], range(len(struct))[key])
        position = field_position(struct._names, key)
        return _part(self, struct[position], [position])

    def __getattr__(self, name: str) -> Placed:
        if name.startswith("_") or name == "type_signature":
            raise AttributeError(name)
        if name in _AGGREGATIONS and not isinstance(self.type_signature.member, StructType):
            raise FieldError(f"a placed value has no `.{name}`", hint=_hint(self, name))
        return self[name]

    def __iter__(self) -> Iterator[Placed]:
        return (self[position] for position in range(len(self)))

    def __len__(self) -> int:
        type_ = self.type_signature
        if type_.placement is CLIENTS and not isinstance(type_.member, StructType):
            raise FieldError(f"a value of type {type_} has no length and no items", hint=_OVER_CLIENTS_HINT)
        return len(_struct(self))

    def __contains__(self, name: str) -> bool:
        return name in _struct(self)

    def __repr__(self) -> str:
        return f"Placed({self.type_signature})"

    __format__ = format_traced

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(self, "")

    if TYPE_CHECKING:  # Checkers see no operators, and so flag each use of one.
        __hash__: ClassVar[None]  # type: ignore[assignment]
        __sizeof__: ClassVar[None]  # type: ignore[assignment]  # See `static.NotPlaced`.
    else:

        def __array_function__(self, function: Any, *args: Any) -> NoReturn:
            raise _refusal(self, function.__name__)

        __array__ = __array_ufunc__ = __bool__ = __float__ = __int__ = __index__ = _refuse
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
        __matmul__ = __rmatmul__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _refuse
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse
        __neg__ = __abs__ = __invert__ = __setitem__ = _refuse


class AtServer(Placed, Generic[T_co]):
    """The annotation of a value at the server: `AtServer[T]` is `T@SERVER`."""

    __slots__ = ()

    @staticmethod
    def _annotated_type(member: Type) -> Type:
        return FederatedType(member, SERVER)

    if TYPE_CHECKING:

        def __getitem__(self, key: str | int | slice) -> AtServer: ...
        def __getattr__(self, name: str) -> AtServer: ...
        def __iter__(self) -> Iterator[AtServer]: ...


class AtClients(Placed, Generic[T_co]):
    """The annotation of a value at each client: `AtClients[T]` is `{T}@CLIENTS`."""

    __slots__ = ()

    @staticmethod
    def _annotated_type(member: Type) -> Type:
        return FederatedType(member, CLIENTS)

    if TYPE_CHECKING:

        def __getitem__(self, key: str | int | slice) -> AtClients: ...
        def __getattr__(self, name: str) -> AtClients: ...
        def __iter__(self) -> Iterator[AtClients]: ...


def _refusal(value: Placed, operation: str) -> FedtypesTypeError:
    message = f"a value of type {value.type_signature} is placed, so it cannot be computed with directly"
    return FedtypesTypeError(message, Code.PLACEMENT, hint=_hint(value, operation))


def _hint(value: Placed, operation: str) -> str:
    is_at_clients = value.type_signature.placement is CLIENTS
    if is_tracing() and not innermost_scope().is_federated:
        sent = "" if is_at_clients else ", through `federated_broadcast` if the map is at CLIENTS"
        return f"a mapped function cannot read it from outside: pass it in as an argument of the map{sent}"
    if is_at_clients and operation in _AGGREGATIONS:
        return (
            f"over the clients that is `federated_{_AGGREGATIONS[operation]}`; within each client's value, "
            f"apply `np.{operation}` with `federated_map`"
        )
    return _HINT


def _struct(value: Placed) -> StructType:
    member = value.type_signature.member
    if not isinstance(member, StructType):
        raise FieldError(f"a value of type {value.type_signature} has no fields", hint=_HINT)
    return member


@memoize_by_identity
def _offsets(struct: StructType) -> list[int]:
    """Where the leaves of each field start, and where those of the last one end."""
    return list(itertools.accumulate(map(count_leaves, struct), initial=0))


def _part(value: Placed, member: Type, positions: Iterable[int]) -> Placed:
    """The fields at these positions, as one value with this member."""
    offsets = _offsets(_struct(value))
    variables = [var for i in positions for var in value._variables[offsets[i] : offsets[i + 1]]]
    return Placed(attrs.evolve(value.type_signature, member=member), variables)


def unzip(value: Any) -> Any:
    """A placed struct as a struct of placed values. Anything else stays as it is."""
    if not isinstance(value, Placed) or not isinstance(member := value.type_signature.member, StructType):
        return value
    return build(member._container, member._names, list(value))
