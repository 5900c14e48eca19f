"""Type aliases and protocols by which mypy and pyright check placements. Nothing here acts at run time.

The checkers follow placements, and tracing checks the rest. Where a placement cannot be known, a result is
`Any`, so that no correct line is flagged.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import Field
from typing import TYPE_CHECKING, Any, ClassVar, Never, Protocol, TypeAlias, overload

from typing_extensions import TypeVar

from fedtypes.core.language.placed import AtClients, AtServer

if TYPE_CHECKING:
    from fedtypes.core.language.computation import Computation

T = TypeVar("T", default=Any)
Value_co = TypeVar("Value_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class NotPlaced(Protocol):
    """Anything but a placed value. Python's types have no negation, so `Placed` sets this method to None."""

    def __sizeof__(self) -> int: ...


class _NamedTuple(Protocol):
    def _asdict(self) -> Any: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


class _AttrsClass(Protocol):
    __attrs_attrs__: ClassVar[Any]


_Record: TypeAlias = _NamedTuple | _Dataclass | _AttrsClass
Record = TypeVar("Record", bound=_Record)
Unplaced = TypeVar("Unplaced", bound=NotPlaced)

Opaque: TypeAlias = _Record | Mapping[str, Hashable]
"""A struct whose class does not say where its fields are. The mapping is a `TypedDict`, or a nested dict,
whose values mypy takes for `object`: that is hashable, and a placed value is not."""

AtOnePlacement: TypeAlias = "Opaque | Sequence[AtOnePlacement] | Mapping[str, AtOnePlacement]"
"""A struct that shows no placement, as one of `Any` does, and so is taken to have one. Its overload comes
first, or pyright would guess which. mypy gives this name as what it expected of a mixed struct."""

_ServerField: TypeAlias = "AtServer[Any] | ServerStruct"
_ClientsField: TypeAlias = "AtClients[Any] | ClientsStruct"
ServerStruct: TypeAlias = Sequence[_ServerField] | Mapping[str, _ServerField] | Opaque
"""A struct that can be zipped at the server, as far as a checker can tell."""
ClientsStruct: TypeAlias = Sequence[_ClientsField] | Mapping[str, _ClientsField] | Opaque
"""A struct that can be zipped at the clients, as far as a checker can tell."""

ServerValue: TypeAlias = AtServer[T] | ServerStruct
ClientsValue: TypeAlias = AtClients[T] | ClientsStruct

# A decorator's first argument may be a type or the function. If it is `Any`, the result is a `Computation`,
# which passes for either. As type variables, these and `F` all become `Any` then, so mypy takes the first.
Unknowable = TypeVar("Unknowable", bound=Never)
Class = TypeVar("Class", bound=type)
Spec = TypeVar("Spec")


class FederatedDecorator(Protocol):
    """The ways to call `federated_computation`."""

    @overload
    def __call__(self, first: Unknowable, /, *types: Any, returns: Any = None) -> Computation: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]  # A class is callable, and is a type here.
        self, first: Class, /, *types: Any, returns: Any = None
    ) -> Callable[[F], Computation[F]]: ...
    @overload
    def __call__(self, function: F, /, *, returns: Any = None) -> Computation[F]: ...
    @overload  # One variable may be given several of these in turn, so they share a type.
    def __call__(self, function: F, /, *types: Any, returns: Any = None) -> Computation: ...
    @overload
    def __call__(
        self, first: Spec = ..., /, *types: Any, returns: Any = None
    ) -> Callable[[F], Computation[F]]: ...


class LocalDecorator(Protocol):
    """The ways to call `numpy_computation` and its like."""

    @overload
    def __call__(self, first: Unknowable, /, *types: Any, returns: Any = None) -> Computation: ...
    @overload
    def __call__(
        self, first: Class, /, *types: Any, returns: Any = None
    ) -> Callable[[Callable[..., Any]], Computation[None]]: ...
    @overload
    def __call__(self, function: F, /, *types: Any, returns: Any = None) -> Computation[None]: ...
    @overload
    def __call__(
        self, first: Spec = ..., /, *types: Any, returns: Any = None
    ) -> Callable[[Callable[..., Any]], Computation[None]]: ...


class Gradient(Protocol):
    """What `grad(function)` is. The gradient is like the first argument, which cannot be at the clients."""

    @overload
    def __call__(self, first: AtServer[T], /, *args: Any, **kwargs: Any) -> AtServer[T]: ...
    @overload
    def __call__(self, first: Record, /, *args: Any, **kwargs: Any) -> Record: ...
    @overload
    def __call__(self, first: NotPlaced, /, *args: Any, **kwargs: Any) -> Any: ...


class ValueAndGradient(Protocol[Value_co]):
    """What `value_and_grad(function)` is."""

    @overload
    def __call__(self, first: AtServer[T], /, *args: Any, **kwargs: Any) -> tuple[Value_co, AtServer[T]]: ...
    @overload
    def __call__(self, first: Record, /, *args: Any, **kwargs: Any) -> tuple[Value_co, Record]: ...
    @overload
    def __call__(self, first: NotPlaced, /, *args: Any, **kwargs: Any) -> tuple[Value_co, Any]: ...


def defines_federated(decorator: Callable[..., Any]) -> FederatedDecorator:
    return decorator


def defines_local(decorator: Callable[..., Any]) -> LocalDecorator:
    return decorator
