"""A computation has one parameter or none. This is how Python's several map to it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.containers import Struct, fields_of
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.types import StructType, Type

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def signature_error(message: str, hint: str | None = None) -> FedtypesTypeError:
    return FedtypesTypeError(message, Code.SIGNATURE, hint=hint)


@attrs.frozen
class Parameters:
    """The positional parameters of a Python function."""

    names: tuple[str, ...]
    required: int
    variadic: bool

    @staticmethod
    def of(function: Callable[..., Any]) -> "Parameters":
        if isinstance(own := getattr(function, "_parameters", None), Parameters):
            return own
        try:
            found = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            return Parameters((), 0, True)
        positional = [p for p in found if p.kind in _POSITIONAL]
        required = sum(p.default is p.empty for p in positional)
        return Parameters(
            tuple(p.name for p in positional), required, any(p.kind is p.VAR_POSITIONAL for p in found)
        )

    def accepts(self, count: int) -> bool:
        return self.required <= count and (self.variadic or count <= len(self.names))

    def parameter_type(self, name: str, types: Sequence[Type]) -> tuple[Type, bool]:
        """The one type for these, and whether its fields are passed as separate arguments."""
        if len(types) == 1 and self.accepts(1):
            return types[0], False
        whole = types[0] if len(types) == 1 and isinstance(types[0], StructType) else StructType(types)
        if not self.accepts(len(whole)):
            message = f"`{name}` takes {self.required} parameters, and has types for {len(whole)}"
            raise signature_error(message, "give one type for each parameter")
        if any(whole._names):
            return whole, True
        names = [*self.names, *[None] * len(whole)]
        return StructType(zip(names, whole)), True

    def spread(self, value: Any) -> list[Any]:
        """The fields of a struct as arguments: by name if it has the parameters' names, else in order."""
        fields = fields_of(value) or []
        named = dict(fields)
        if len(named) == len(fields) and set(named) == set(self.names[: len(fields)]):
            return [named[name] for name in self.names[: len(fields)]]
        return [item for _, item in fields]


def call_with(function: Callable[..., Any], value: Any) -> Any:
    """Calls `function` on `value`, which is unpacked if the function needs several arguments."""
    if not callable(function):
        raise signature_error(f"expected a function, found {function!r}")
    if hasattr(function, "type_signature"):
        return function(value)
    parameters = Parameters.of(function)
    if parameters.accepts(1):
        return function(value)
    args = parameters.spread(value)
    if not args or not parameters.accepts(len(args)):
        name = getattr(function, "__name__", "the function")
        raise signature_error(f"`{name}` takes {parameters.required} arguments, and gets {len(args) or 1}")
    return function(*args)


def pack(name: str, names: Sequence[str | None], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Struct:
    """The struct with these fields that a call's arguments spell."""
    missing = [field or f"#{i}" for i, field in enumerate(names) if i >= len(args) and field not in kwargs]
    unknown = [key for key in kwargs if key not in names[len(args) :]]
    if missing or unknown or len(args) > len(names):
        problem = (
            f"cannot take {unknown} by keyword" if unknown else f"lacks {missing}" if missing else "got more"
        )
        raise signature_error(f"`{name}` takes the arguments {list(names)}, and {problem}")
    return Struct(zip(names, [*args, *(kwargs[str(field)] for field in names[len(args) :])]))
