"""Maps a Python function's several parameters to the single parameter that a computation has."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import Name, Struct, fields_of
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.language.placed import unzip
from fedtypes.core.signatures import signature_of
from fedtypes.core.types import StructType, Type

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)

# From a function, its parameter, whether that is unpacked, and the declared result, to a computation.
Tracer = Callable[[Callable[..., Any], Type | None, bool, Type | None], Any]


def name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", "computation"))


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
        if isinstance(function, np.ufunc):  # Older NumPy gives these no signature.
            names = ("x",) if function.nin == 1 else tuple(f"x{n + 1}" for n in range(function.nin))
            return Parameters(names, function.nin, False)
        try:
            found = signature_of(function).parameters.values()
        except (TypeError, ValueError):
            return Parameters((), 0, True)
        if needed := [p.name for p in found if p.kind is p.KEYWORD_ONLY and p.default is p.empty]:
            message = f"`{name_of(function)}` has the keyword-only parameters {needed}"
            raise signature_error(message, "remove the `*`, or give them defaults")
        positional = [p for p in found if p.kind in _POSITIONAL]
        required = sum(p.default is p.empty for p in positional)
        return Parameters(
            tuple(p.name for p in positional), required, any(p.kind is p.VAR_POSITIONAL for p in found)
        )

    def accepts(self, count: int) -> bool:
        return self.required <= count and (self.variadic or count <= len(self.names))

    def up_to(self, positional: int, keywords: Collection[str]) -> tuple[str, ...]:
        """The names up to the last that a call with these arguments gives or must give."""
        named = [position + 1 for position, name in enumerate(self.names) if name in keywords]
        return self.names[: max(positional, self.required, *named)]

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
        for (name, _), parameter in zip(fields, self.names):
            if name != parameter and name in self.names:
                message = f"the field `{name}` would go to the parameter `{parameter}`"
                raise signature_error(message, "name the parameters as the fields, or put them in that order")
        return [item for _, item in fields]


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether a function or a computation can be called with `count` arguments, which is not 1."""
    if not hasattr(function, "type_signature"):
        return Parameters.of(function).accepts(count)
    parameter = function.type_signature.parameter
    if parameter is None or count == 0:
        return parameter is None and count == 0
    return isinstance(parameter, StructType) and len(parameter) == count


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
        count = len(args) or 1
        raise signature_error(
            f"`{name_of(function)}` takes {parameters.required} arguments, and gets {count}"
        )
    return function(*args)


def pack(name: str, names: Sequence[Name], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Struct:
    """Packs a call's positional and keyword arguments into a struct with these fields."""
    rest = names[len(args) :]
    if len(args) <= len(names) and set(rest) == kwargs.keys():
        return Struct(zip(names, [*args, *(kwargs[str(field)] for field in rest)]))
    shown = [field or f"#{i}" for i, field in enumerate(names)]
    if len(args) > len(names):
        problem = f"gets {len(args)}"
    elif unknown := [key for key in kwargs if key not in rest]:
        problem = f"gets `{unknown[0]}` twice" if unknown[0] in names else f"has none named `{unknown[0]}`"
    else:
        problem = f"lacks {[field for field in shown[len(args) :] if field not in kwargs]}"
    wanted = f"the arguments {shown}" if names else "no arguments"
    raise signature_error(f"`{name}` takes {wanted}, and {problem}")


def pack_argument(
    name: str, parameter: Type | None, keywords: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """A call's arguments as one. `keywords` names the Python parameter that takes it whole, if any."""
    if parameter is None:
        pack(name, (), args, kwargs)
        return None
    if not isinstance(parameter, StructType):
        return pack(name, keywords or [None], args, kwargs)[0]
    if len(args) == 1 and not kwargs and (keywords or _may_be_whole(args[0], parameter._names)):
        return args[0]
    if not args and keywords and tuple(kwargs) == tuple(keywords):
        return kwargs[keywords[0]]
    return pack(name, parameter._names, args, kwargs)


def _may_be_whole(value: Any, names: Sequence[Name]) -> bool:
    """Whether a lone argument is meant as the struct of all arguments, and not as the first of them."""
    fields = fields_of(unzip(value))
    return fields is not None and (len(fields) == len(names) or any(n and n in names for n, _ in fields))
