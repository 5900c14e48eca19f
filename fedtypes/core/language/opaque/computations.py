"""`python_computation`, `numba_computation`, and the opaque node of which they are made."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import BoundsError, error_prefix, relocate, user_frames
from fedtypes.core.language.arguments import copied, from_leaves, owned, to_leaves
from fedtypes.core.language.binding import Parameters, name_of, signature_error
from fedtypes.core.language.computation import Computation, define, trace
from fedtypes.core.language.opaque import jitted
from fedtypes.core.language.static import defines_local
from fedtypes.core.language.values import call_opaque
from fedtypes.core.spans import raising_span
from fedtypes.core.tensor.primitives.effects import Opaque
from fedtypes.core.types import Type


@contextlib.contextmanager
def _bounds_errors() -> Iterator[None]:
    """Reports an index out of range in a `numba_computation`, whose bounds fedtypes promises to check."""
    try:
        yield
    except IndexError as cause:
        error = BoundsError(f"IndexError: {cause}")
        relocate(error, raising_span(cause))
        raise error from cause


def opaque_computation(
    function: Callable[..., Any],
    parameter: Type | None,
    unpack: bool,
    returns: Type | None,
    *,
    kind: str,
    reason: str = "",
    writes_arguments: bool = True,
) -> Computation:
    """A computation of one node, which calls `function` on ordinary arrays and checks its result.

    Unless the function `writes_arguments`, it gets shared arrays as they are.
    """
    name, parameters = name_of(function), Parameters.of(function)
    if returns is None:
        raise signature_error(f"`{name}` is not traced, so its result needs a type", "add `returns=`")

    checking = _bounds_errors if kind == "numba" else contextlib.nullcontext
    take = copied if writes_arguments else owned

    def run(*leaves: Any) -> Sequence[Any]:
        # Copies both ways, since the function may change its arguments or keep its results.
        args = [] if parameter is None else [from_leaves(parameter, map(take, leaves))]
        # What is jitted already checks no bounds, and its errors have no traceback.
        plain = jitted.rebuilt(function) if kind == "numba" and jitted.is_function(function) else function
        with np.errstate(all="warn", under="ignore"), checking():
            result = plain(*(parameters.spread(args[0]) if unpack else args))
        with error_prefix(f"`{name}` did not return the declared type"):
            return list(map(owned, to_leaves(result, returns)))

    code = Opaque(name, kind, parameter, returns, run, function, unpack, reason)

    def call(*argument: Any) -> Any:
        return call_opaque(code, *argument)

    call.__name__, call.__doc__ = name, getattr(function, "__doc__", None)
    computation = trace(call, parameter, False, returns, local=True)
    computation._keywords = () if unpack else parameters.names[:1]
    return computation


@defines_local
def python_computation(*args: Any, returns: Any = None) -> Any:
    """Runs any Python function on ordinary arrays. Its result is checked against `returns`."""
    with user_frames:
        return define(functools.partial(opaque_computation, kind="python"), args, returns)


@defines_local
def numba_computation(*args: Any, returns: Any = None) -> Any:
    """Compiles a function of arrays with Numba, bounds checked. Its result is checked against `returns`."""
    with user_frames:
        return define(functools.partial(opaque_computation, kind="numba"), args, returns)
