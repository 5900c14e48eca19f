"""The errors that fedtypes raises on purpose."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

from fedtypes.core.spans import Span, user_span


class Code(enum.Enum):
    """The kinds of error. A code never changes its meaning."""

    INVALID_TYPE = "FT001"
    MISMATCH = "FT002"
    PLACEMENT = "FT003"
    SHAPE = "FT004"
    DTYPE = "FT005"
    FIELD = "FT006"
    SIGNATURE = "FT007"
    UNTRACEABLE = "FT008"
    LEAKED_TRACER = "FT009"
    GRADIENT = "FT010"
    TEMPLATE = "FT011"
    LIMIT = "FT012"
    VALUE = "FT101"
    INDEX = "FT102"
    OVERFLOW = "FT103"
    COHORT = "FT104"
    ENDLESS = "FT105"
    CLIENT = "FT106"
    PRIVACY = "FT107"
    EXECUTOR = "FT108"
    FORMAT = "FT201"  # A saved computation, checkpoint or lock file is damaged, or of another version.
    CONFIG = "FT202"
    DATA = "FT203"
    STORAGE = "FT204"  # A file or folder cannot be read, written or locked.
    MISSING_EXTRA = "FT205"


class FedtypesError(Exception):
    """An error with a stable code, the user's line and, where there is one, a hint."""

    default_code = Code.VALUE

    def __init__(
        self,
        message: str,
        code: Code | None = None,
        *,
        hint: str | None = None,
        details: Sequence[str] = (),
        span: Span | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.hint = hint
        self.details = tuple(details)
        self.span = span or user_span()
        self.client: int | None = None

    def __str__(self) -> str:
        client = "" if self.client is None else f"client {self.client}: "
        lines = [f"error[{self.code.value}]: {client}{self.message}"]
        if self.span is not None:
            lines.append(str(self.span))
            if source := self.span.source:
                lines.append(source)
                if columns := self.span.columns:
                    lines.append(" " * columns[0] + "^" * (columns[1] - columns[0]))
        lines.extend(self.details)
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class FedtypesTypeError(FedtypesError, TypeError):
    """Something has the wrong type, or cannot be traced."""

    default_code = Code.MISMATCH


class FedtypesValueError(FedtypesError, ValueError):
    """Something has the right type and a wrong value."""


class FieldError(FedtypesTypeError, AttributeError, KeyError, IndexError):
    """A struct lacks a field. It is each error that Python's own lookups expect."""

    default_code = Code.FIELD


class MissingExtraError(FedtypesValueError, ImportError):
    """An optional dependency is not installed."""

    default_code = Code.MISSING_EXTRA


def from_client(error: Exception, position: int) -> FedtypesError:
    """The error to raise for one that the client at `position` met."""
    if not isinstance(error, FedtypesError):
        cause, error = error, FedtypesValueError(f"{type(error).__name__}: {error}", Code.CLIENT)
        error.__cause__ = cause
    error.client = position
    return error


@contextlib.contextmanager
def raised_at(span: Span | None) -> Iterator[None]:
    """Points errors at the line that defined the running node, and not at the one that called."""
    try:
        yield
    except FedtypesError as error:
        relocate(error, span)
        raise


def relocate(error: FedtypesError, span: Span | None) -> None:
    """Moves `error` to `span`, unless an inner node has claimed it."""
    if span is not None and not error.__dict__.get("_claimed"):
        error.span = span
        error.__dict__["_claimed"] = True
