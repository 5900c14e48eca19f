"""Places in the user's source."""

import contextvars
import dis
import functools
import itertools
import linecache
import os
import sys
from types import CodeType, FrameType, TracebackType

import attrs
import numpy as np

_PACKAGES = (os.path.dirname(__file__), np.__file__, attrs.__file__, attrs.fields.__code__.co_filename)
_LIBRARIES = (*(os.path.dirname(path) + os.sep for path in _PACKAGES), "<attrs ", "<frozen ")
# By name, since they are an extra. Their frames lie beneath each task on a worker.
_DASK = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("dask", "distributed"))
_STANDARD_LIBRARY = os.path.dirname(linecache.__file__) + os.sep

current_layer: contextvars.ContextVar[str] = contextvars.ContextVar("current_layer", default="")
"""The path of the model's layer that is being applied, if any."""


@attrs.frozen
class Span:
    """A line of source, and if known the instruction on it and the layer that it led to."""

    file: str
    line: int
    # Columns are slow to find and rarely wanted, so keep what it takes to find them.
    _code: CodeType | None = attrs.field(default=None, eq=False, repr=False)
    _offset: int = attrs.field(default=0, eq=False, repr=False)
    layer: str = attrs.field(default="", eq=False, repr=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else f"layer {self.layer!r}"

    def __reduce__(self) -> tuple[type["Span"], tuple[object, ...]]:
        return Span, (self.file, self.line, None, 0, self.layer)

    @property
    def source(self) -> str:
        """The line's text, which is empty for a function without a source file."""
        return linecache.getline(self.file, self.line).rstrip()

    @property
    def columns(self) -> tuple[int, int] | None:
        """Where the expression starts and ends, if it stands on this line alone."""
        if self._code is None:
            return None
        first, last, start, end = next(itertools.islice(self._code.co_positions(), self._offset // 2, None))
        if first != last or start is None or end is None:
            return None
        encoded = self.source.encode()  # Python counts bytes.
        return len(encoded[:start].decode(errors="ignore")), len(encoded[:end].decode(errors="ignore"))


def is_installed(file: str) -> bool:
    """Whether `file` is in `site-packages` or `dist-packages`."""
    return "-packages" in file


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether `file` belongs to fedtypes, to what it is built on, or to Python itself."""
    is_pythons = file.startswith(_STANDARD_LIBRARY) and not is_installed(file)
    return is_pythons or file.startswith(_LIBRARIES) or any(part in file for part in _DASK)


def user_span() -> Span | None:
    """The innermost line on the stack that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    layer = current_layer.get()
    while frame is not None:
        code = frame.f_code
        if not is_library(code.co_filename):
            return Span(code.co_filename, frame.f_lineno, code, frame.f_lasti, layer)
        frame = frame.f_back
    return Span("", 0, layer=layer) if layer else None  # A config's model has layers, and no line.


def traceback_entries(error: BaseException) -> list[TracebackType]:
    """The calls that `error` has passed through, outermost first."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def raising_span(error: BaseException) -> Span | None:
    """The innermost of the user's lines in the traceback of `error`."""
    for entry in reversed(traceback_entries(error)):
        code = entry.tb_frame.f_code
        if not is_library(code.co_filename):
            return Span(code.co_filename, entry.tb_lineno, code, entry.tb_lasti)
    return None


def user_code(function: object) -> CodeType | None:
    """The code of `function`, if the user wrote it."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code if isinstance(code, CodeType) and not is_library(code.co_filename) else None


def definition_span(function: object) -> Span | None:
    """The line that defines `function`, or if it is the library's the user's line that led to it."""
    code = user_code(function)
    return user_span() if code is None else Span(code.co_filename, code.co_firstlineno)


def return_span(function: object) -> Span | None:
    """The line of the one `return` in `function`, or else where it is defined."""
    if (code := user_code(function)) is not None:
        steps = (step for step in dis.get_instructions(code) if step.opname.startswith("RETURN_"))
        lines = {step.positions.lineno for step in steps if step.positions}
        if len(lines) == 1 and (line := lines.pop()):
            return Span(code.co_filename, line)
    return definition_span(function)
