"""Copies of a user's function, and of the jitted functions that it calls, compiled in another way."""

import types
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import is_jitted


def checked(function: Callable[..., Any]) -> Any:
    """Compiled with its bounds checked. It is called from native code alone."""
    return _rebuilt(function, native, {})


def plain(function: Callable[..., Any]) -> Any:
    """Not compiled at all, so that its errors have tracebacks."""
    return _rebuilt(function, lambda copy: copy, {})


def native(function: Callable[..., Any]) -> Any:
    return numba.njit(function, boundscheck=True, error_model="numpy", no_cpython_wrapper=True)


def _rebuilt(function: Any, wrap: Callable[[Any], Any], done: dict[Any, Any]) -> Any:
    if function in done:
        return done[function]
    source = function.py_func if is_jitted(function) else function
    namespace, cells = dict(source.__globals__), list(source.__closure__ or ())
    jitted = {i: cell.cell_contents for i, cell in enumerate(cells) if is_jitted(cell.cell_contents)}
    closure = tuple(types.CellType() if i in jitted else cell for i, cell in enumerate(cells))
    copy = types.FunctionType(source.__code__, namespace, source.__name__, source.__defaults__, closure)
    copy.__kwdefaults__ = source.__kwdefaults__
    done[function] = wrap(copy)  # Before those that it calls, since they may call it in turn.
    for i, inner in jitted.items():
        closure[i].cell_contents = _rebuilt(inner, wrap, done)
    for name in _names(source.__code__):
        if is_jitted(namespace.get(name)):
            namespace[name] = _rebuilt(namespace[name], wrap, done)
    return done[function]


def _names(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
