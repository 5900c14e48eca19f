"""The errors for code that needs the values of traced arrays."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError
from fedtypes.core.spans import Span

_latest = threading.local()


def untraceable(message: str, hint: str) -> FedtypesTypeError:
    """The error for code that needs more than dtypes and shapes. `hint` says what to write instead."""
    return FedtypesTypeError(message, Code.UNTRACEABLE, hint=hint)


def refusal(message: str, hint: str) -> Callable[..., NoReturn]:
    """A function that raises `untraceable`, whatever it is given."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        _latest.error = untraceable(message, hint)
        raise _latest.error

    return refuse


@contextlib.contextmanager
def unmasked_refusals() -> Iterator[None]:
    """Raises a refusal again that NumPy has replaced with an error of its own, as `np.zeros(n)` does."""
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
