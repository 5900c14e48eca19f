"""Hints for code that was written for another library, and uses an argument or a name that this one lacks."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from fedtypes.core.checks import choices
from fedtypes.core.containers import suggestion
from fedtypes.core.errors import Code, FedtypesTypeError

# What to write instead. A key holds one or more names, separated by spaces.
Hints = Mapping[str, str]


class AbsentError(FedtypesTypeError, AttributeError):
    """An object or a module lacks a name. To `hasattr` it is the usual error."""

    _default_code = Code.SIGNATURE


def _by_name(hints: Hints) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


class AbsentAttribute:
    """A descriptor that raises with a hint. Unlike `__getattr__`, it slows no other lookup."""

    def __init__(self, name: str, hint: str) -> None:
        self._name, self._hint = name, hint

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AbsentError(f"`{owner.__name__}` has no attribute `{self._name}`", hint=self._hint)


def explain_attributes(cls: type, hints: Hints) -> None:
    """Gives these names a hint on `cls` and its subclasses, which remain free to define them."""
    for name, hint in _by_name(hints).items():
        if not hasattr(cls, name):
            setattr(cls, name, AbsentAttribute(name, hint))
    setattr(cls, "__dir__", _present_names)  # noqa: B010


def _present_names(instance: object) -> list[str]:
    names = object.__dir__(instance)
    return [x for x in names if not isinstance(inspect.getattr_static(instance, x, None), AbsentAttribute)]


def explain_arguments(cls: type, methods: Iterable[str], hints: Hints) -> None:
    """Makes a call that does not fit one of the `methods` of `cls` raise an error with a hint."""
    for name in methods:
        method, label = vars(cls).get(name), None if name.startswith("__") else f"{cls.__name__}.{name}"
        if isinstance(method, staticmethod):
            setattr(cls, name, staticmethod(_explaining(method.__func__, label, hints)))
        elif isinstance(method, FunctionType):
            setattr(cls, name, _explaining(method, label, hints))


def explain_module(module: ModuleType, names: Hints, arguments: Hints) -> None:
    """Gives hints for the `names` that `module` lacks, and for calls of its public classes and functions."""
    public, absent = module.__all__, _by_name(names)

    def look_up(name: str) -> NoReturn:
        hint = None if name.startswith("_") else absent.get(name) or choices(name, public)
        raise AbsentError(f"`{module.__name__}` has no attribute `{name}`", hint=hint)

    for thing in dict.fromkeys(getattr(module, name) for name in public):
        if isinstance(thing, type):
            explain_arguments(thing, ["__init__", "__call__"], arguments)
        elif isinstance(thing, FunctionType):
            explaining = _explaining(thing, thing.__name__, arguments)
            for home in (module, sys.modules[thing.__module__]):  # Pickle looks for it in the second.
                setattr(home, thing.__name__, explaining)
    vars(module)["__getattr__"] = look_up


def _explaining(function: Callable[..., Any], label: str | None, hints: Hints) -> Callable[..., Any]:
    """Without a `label`, messages name the class of the first argument."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if error := _signature_error(function, label or type(args[0]).__name__, args, kwargs, hints):
                raise error from None
            raise

    return call


def _signature_error(
    function: Callable[..., Any], label: str, args: tuple[Any, ...], kwargs: dict[str, Any], hints: Hints
) -> FedtypesTypeError | None:
    """The error for these arguments, unless they fit the function's parameters."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        known = [
            name for name, p in signature.parameters.items() if name != "self" and p.kind != p.VAR_POSITIONAL
        ]
        takes = f"it takes {', '.join(f'`{name}`' for name in known) or 'no arguments'}"
        if (name := next((name for name in kwargs if name not in known), None)) is None:
            return FedtypesTypeError(f"`{label}`: {error}", Code.SIGNATURE, hint=takes)
        hint = _by_name(hints).get(name) or suggestion(name, known) or takes
        return FedtypesTypeError(f"`{label}` has no argument `{name}`", Code.SIGNATURE, hint=hint)
    return None
