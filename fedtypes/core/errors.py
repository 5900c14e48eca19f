"""The errors that fedtypes raises on purpose, and its warnings."""

import contextlib
import enum
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any

from fedtypes.core.spans import Span, current_layer, is_library, raising_span, traceback_entries, user_span


class Code(enum.Enum):
    """The kinds of error and warning. A code never changes its meaning, and `docs/errors.md` explains it."""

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
    NAN = "FT109"
    FORMAT = "FT201"
    CONFIG = "FT202"
    DATA = "FT203"
    STORAGE = "FT204"
    MISSING_EXTRA = "FT205"
    IMPORT = "FT301"
    LOCK = "FT302"
    TRAFFIC = "FT303"
    FLOW = "FT304"
    UNCHECKED = "FT305"
    # Warnings.
    DOUBTFUL_DATA = "FT401"
    UNPROTECTED = "FT402"
    INCOMPLETE = "FT403"
    MISFIT = "FT404"
    DIVERGED = "FT405"
    UNUSED = "FT406"
    IMPURE = "FT420"
    FORMATTED = "FT421"
    BROADCAST = "FT422"


class FedtypesError(Exception):
    """An error with a stable code, the user's line and, where there is one, a hint."""

    _default_code = Code.VALUE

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
        self.code = code or self._default_code
        self.hint = hint
        self.details = tuple(details)
        self.span = span or user_span()
        self.client: int | None = None
        self.client_id: str | int | None = None
        self._is_located = False

    def __str__(self) -> str:
        name = self.client if self.client_id is None else self.client_id
        client = "" if name is None else f"client {name}: "
        lines = [f"error[{self.code.value}]: {client}{self.message}"]
        if self.span is not None and self.span.file:
            lines.append(str(self.span))
            if source := self.span.source:
                lines.append(source)
                if columns := self.span.columns:
                    indent = re.sub(r"[^\t]", " ", source[: columns[0]])
                    lines.append(indent + "^" * (columns[1] - columns[0]))
        lines.extend(self.details)
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class FedtypesTypeError(FedtypesError, TypeError):
    """Something has the wrong type, or cannot be traced."""

    _default_code = Code.MISMATCH


class FedtypesValueError(FedtypesError, ValueError):
    """Something has the right type and a wrong value."""


class FieldError(FedtypesTypeError, AttributeError, KeyError, IndexError):
    """A struct lacks a field. It is each error that Python's own lookups expect."""

    _default_code = Code.FIELD


class BoundsError(FedtypesValueError, IndexError):
    """The user's own loop has indexed outside an array."""

    _default_code = Code.INDEX


class MissingExtraError(FedtypesValueError, ImportError):
    """An optional dependency is not installed."""

    _default_code = Code.MISSING_EXTRA


class FedtypesWarning(UserWarning):
    """Something is allowed, and is probably not what was meant. Like an error, it has a stable code."""

    def __init__(self, message: str, code: Code, hint: str | None = None) -> None:
        super().__init__(message, code, hint)
        self.message, self.code, self.hint = message, code, hint

    def __str__(self) -> str:
        return f"warning[{self.code.value}]: {self.message}" + (f"\nhint: {self.hint}" if self.hint else "")


# For each file, the registry of the warnings that Python has already shown.
_shown: dict[str, dict[Any, Any]] = {}


def warn(message: str, code: Code, *, hint: str | None = None, span: Span | None = None) -> None:
    """Gives a `FedtypesWarning` at the user's line. By default, Python shows it once for that line."""
    span = span or user_span() or Span(__file__, 0)
    warning, registry = FedtypesWarning(message, code, hint), _shown.setdefault(span.file, {})
    warnings.warn_explicit(warning, FedtypesWarning, span.file, span.line, registry=registry)


def from_client(error: Exception, position: int) -> FedtypesError:
    """The error to raise for one that the client at `position` met."""
    if not isinstance(error, FedtypesError):
        cause = error
        error = FedtypesValueError(f"{type(cause).__name__}: {cause}", Code.CLIENT)
        relocate(error, raising_span(cause))
        error.__cause__ = cause
    error.client = position
    return error


def name_client(error: FedtypesError, client_ids: Sequence[Any]) -> None:
    """Gives `error` the id of its client, from those of the cohort."""
    if error.client is not None and error.client_id is None and error.client < len(client_ids):
        found = client_ids[error.client]
        error.client_id = found.item() if hasattr(found, "item") else found


def relocate(error: FedtypesError, span: Span | None) -> None:
    """Points `error` at the line that defined a running node, unless an inner node has done so already."""
    if span is not None and not error._is_located:
        error.span, error._is_located = span, True
        if span.layer:
            error.message = f"layer {span.layer!r}: {error.message}"


@contextlib.contextmanager
def error_prefix(prefix: str, kind: type[FedtypesError] = FedtypesError) -> Iterator[None]:
    """Starts the message of any such error from inside with `prefix`, which says what it is about."""
    try:
        yield
    except kind as error:
        error.message = f"{prefix}: {error.message}"
        raise


@contextlib.contextmanager
def in_layer(name: str) -> Iterator[None]:
    """Makes the ops inside name this layer in the errors that they raise when the data arrives."""
    outer = current_layer.get()
    token = current_layer.set("/".join(filter(None, (outer, name))))
    try:
        yield
    except FedtypesValueError as error:  # On ordinary arrays, the data is there already.
        relocate(error, error.span)
        raise
    finally:
        current_layer.reset(token)


class _UserFrames:
    """Drops the library's frames from the traceback of an error that leaves the `with` block.

    They stay if the fault may be the library's, or if `FEDTYPES_FULL_TRACEBACK` is set.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, FedtypesError) and error.span is None:
            error.span = user_span()  # It arose on a device or a worker, far from the user's call.
        if not isinstance(error, Exception) or os.environ.get("FEDTYPES_FULL_TRACEBACK"):
            return
        entries = traceback_entries(error)
        kept = [entry for entry in entries if not is_library(entry.tb_frame.f_code.co_filename)]
        if isinstance(error, FedtypesError) or kept[-1:] == entries[-1:]:
            head = None
            for entry in reversed(kept):
                head = TracebackType(head, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
            error.__traceback__ = head


user_frames = _UserFrames()
