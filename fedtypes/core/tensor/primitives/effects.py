"""Primitives that raise, warn, print, or run code that the language cannot see."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.core.graph.nodes import Op, Shaped, VarType, var_type
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dtype_error
from fedtypes.core.types import Type
from fedtypes.core.types.leaves import leaf_types

# The position in the cohort of the client whose work is running.
current_client: contextvars.ContextVar[int | None] = contextvars.ContextVar("current_client", default=None)


def _check_type(holds: Shaped, *, message: str, code: str) -> list[Shaped]:
    if holds != Shaped(np.dtype(bool), ()):
        raise dtype_error("a check takes one boolean", holds)
    return []


def _check(holds: np.ndarray, *, message: str, code: str) -> list[Any]:
    if not holds:
        raise FedtypesValueError(message, Code(code))
    return []


CHECK: Op = Op(
    "check",
    _check_type,
    _check,
    multiple=True,
    effect=True,
    batch=lambda mapped, holds, **params: apply(CHECK, np.all(holds), **params),
)


def check(condition: Array, message: str, code: Code = Code.VALUE) -> None:
    """Raises `message` when the data arrives, unless `condition` holds everywhere."""
    apply(CHECK, np.all(condition), message=message, code=code.value)


def _warn(holds: np.ndarray, *, message: str, code: str) -> list[Any]:
    if not holds:
        warn(message, Code(code))
    return []


WARN: Op = Op(
    "warn",
    _check_type,
    _warn,
    multiple=True,
    effect=True,
    batch=lambda mapped, holds, **params: apply(WARN, np.all(holds), **params),
)


def warn_unless(condition: Array, message: str, code: Code) -> None:
    """Like `check`, but only warns. It runs in Python, so it belongs outside loops."""
    apply(WARN, np.all(condition), message=message, code=code.value)


def _warn_and_pass_on(g: Array, out: Array, x: Array, *, message: str, code: str) -> list[Array]:
    warn(message, Code(code))
    return [g]


WARN_ON_GRADIENT: Op = Op(
    "warn_on_gradient",
    lambda x, *, message, code: x,
    lambda x, *, message, code: x,
    _warn_and_pass_on,
    expand=lambda x, *, message, code: x,
    batch=lambda mapped, x, **params: apply(WARN_ON_GRADIENT, x, **params),
)


def warn_on_gradient(x: Array, message: str, code: Code) -> Array:
    """`x` itself, at no cost. Tracing a gradient that passes through it gives a warning."""
    return apply(WARN_ON_GRADIENT, x, message=message, code=code.value)


def _debug_print(*values: np.ndarray, template: str) -> list[Any]:
    client = current_client.get()
    # One write, so that the lines of two devices do not mix.
    print(
        f"{'' if client is None else f'[client {client}] '}{template.format(*values)}\n", end="", flush=True
    )
    return []


DEBUG_PRINT = Op("debug_print", lambda *values, template: [], _debug_print, multiple=True, effect=True)


@attrs.frozen(eq=False)
class Opaque:
    """Code that the language cannot see into.

    Attributes:
        kind: What runs it, such as "python", "numba" or "jax".
        run: From the leaves of its argument to those of its result, which it has checked.
        function: The user's own function, for a backend that can do better than to call `run`.
        unpack: Whether `function` takes the fields of its parameter as separate arguments.
        reason: Why it is not compiled, for `ft.explain`.
    """

    name: str
    kind: str
    parameter: Type | None
    result: Type
    run: Callable[..., Sequence[Any]]
    function: Callable[..., Any] | None = None
    unpack: bool = False
    reason: str = ""


def _opaque_type(*inputs: VarType, code: Opaque) -> list[VarType]:
    return [var_type(leaf) for leaf in leaf_types(code.result)]


OPAQUE = Op("opaque", _opaque_type, lambda *inputs, code: code.run(*inputs), multiple=True, effect=True)
