"""The errors for code that needs the values of traced arrays."""

import ast
import contextlib
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError, warn
from fedtypes.core.spans import Span, is_library

_latest = threading.local()
# What to write instead, by the name of the function that wanted the value.
_HINTS_BY_CALL = {
    "range": "loop with `ft.ops.while_loop`, or over the rows of an array with `ft.ops.scan`",
    r"(np|numpy)\.(full|zeros|ones|arange)": "write `ft.ops.\\2`, which takes traced values and sizes",
    r"(?!.*\bops\.)(.*\.)?(random|\w*rng|gen|generator)(\(.*\))?\.\w+": (
        "draw from a key with `ft.ops.random`, as in `scale * ft.ops.random.normal(key, x.shape)`"
    ),
}


def untraceable(message: str, hint: str) -> FedtypesTypeError:
    """The error for code that needs more than dtypes and shapes. `hint` says what to write instead."""
    return FedtypesTypeError(message, Code.UNTRACEABLE, hint=hint)


def refusal(message: str, hint: str) -> Callable[..., NoReturn]:
    """A function that raises `untraceable`, whatever it is given."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        _latest.error = error = untraceable(message, hint)
        called = _called_at(error.span)
        matches = ((re.fullmatch(pattern, called), own) for pattern, own in _HINTS_BY_CALL.items())
        error.hint = next((match.expand(own) for match, own in matches if match), hint)
        raise error

    return refuse


def format_traced(value: object, spec: str) -> str:
    """The `__format__` of traced values, which have only a type to show."""
    if spec:
        raise untraceable("a traced value cannot be formatted", "show it with `ft.ops.debug_print`")
    if not is_library(sys._getframe(1).f_code.co_filename):
        message = f"a traced value has no text while tracing, so this string gets `{value!r}`"
        warn(message, Code.FORMATTED, hint='show it with `ft.ops.debug_print("{}", x)` in a local function')
    return repr(value)


def _called_at(span: Span | None) -> str:
    """The text of the function that the expression at `span` calls, or nothing if it is no call."""
    if span is not None and (columns := span.columns):
        with contextlib.suppress(SyntaxError):
            if isinstance(node := ast.parse(span.source[slice(*columns)], mode="eval").body, ast.Call):
                return ast.unparse(node.func)
    return ""


@contextlib.contextmanager
def unmasked_refusals() -> Iterator[None]:
    """Restores a `refusal` error that NumPy has caught and replaced by its own, as `np.zeros(n)` does."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        refused = getattr(_latest, "error", None)
        lines = [
            Span(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        if isinstance(error, FedtypesError) or refused is None or refused.span not in lines:
            raise
        raise refused from None
    finally:
        _latest.error = None
