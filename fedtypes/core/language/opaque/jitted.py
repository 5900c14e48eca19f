"""Copies a user's function and the jitted functions that it calls, to compile them with other options."""

import types
from collections.abc import Callable
from typing import Any


def is_function(value: Any) -> bool:
    """Whether it is a plain function, or one that Numba has jitted."""
    return isinstance(value, types.FunctionType) or _is_jitted(value)


def rebuilt(function: Any, wrap: Callable[[Any], Any] = lambda copy: copy) -> Any:
    """The function with `wrap` in place of each `jit`. By default nothing is compiled."""
    return _rebuilt(function, wrap, {})


def _is_jitted(value: Any) -> bool:
    """Checks without importing Numba, which is slow."""
    return type(value).__module__.startswith("numba.") and hasattr(value, "py_func")


def _rebuilt(function: Any, wrap: Callable[[Any], Any], done: dict[Any, Any]) -> Any:
    if function in done:
        return done[function]
    source = function.py_func if _is_jitted(function) else function
    names, namespace = _names(source.__code__), dict(source.__globals__)
    closure = tuple(types.CellType() for _ in source.__closure__ or ())
    copy = types.FunctionType(source.__code__, namespace, source.__name__, source.__defaults__, closure)
    copy.__kwdefaults__ = source.__kwdefaults__
    done[function] = wrap(copy)  # Before those that it calls, since they may call it in turn.

    def replaced(value: Any, inside: tuple[types.ModuleType, ...] = ()) -> Any:
        """A jitted function's copy, or a copy of a module through which the function may call one."""
        if _is_jitted(value):
            return _rebuilt(value, wrap, done)
        if not isinstance(value, types.ModuleType) or value in inside:
            return value
        members = vars(value)
        new = {name: replaced(members[name], (*inside, value)) for name in names & members.keys()}
        if all(member is members[name] for name, member in new.items()):
            return value
        module = types.ModuleType(value.__name__)
        vars(module).update(members | new)
        return module

    for cell, original in zip(closure, source.__closure__ or ()):
        cell.cell_contents = replaced(original.cell_contents)
    namespace.update({name: replaced(namespace[name]) for name in names & namespace.keys()})
    return done[function]


def _names(code: types.CodeType) -> set[str]:
    """The globals and the attributes that the code reads."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
