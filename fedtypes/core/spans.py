"""Places in the user's source."""

import itertools
import linecache
import os
import sys
from types import CodeType, FrameType

import attrs
import numpy as np

_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__, attrs.__file__)
)


@attrs.frozen
class Span:
    """A line of source, and if known the instruction on it."""

    file: str
    line: int
    # Columns are slow to find and rarely wanted, so keep what it takes to find them.
    _code: CodeType | None = attrs.field(default=None, eq=False, repr=False)
    _offset: int = attrs.field(default=0, eq=False, repr=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def __reduce__(self) -> tuple[type["Span"], tuple[str, int]]:
        return Span, (self.file, self.line)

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
        return None if first != last or start is None or end is None else (start, end)


def user_span() -> Span | None:
    """The innermost line on the stack that is not the library's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(_LIBRARY_FOLDERS):
            return Span(code.co_filename, frame.f_lineno, code, frame.f_lasti)
        frame = frame.f_back
    return None


def definition_span(function: object) -> Span | None:
    """The line that defines `function`, or if it is the library's the user's line that led to it."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename.startswith(_LIBRARY_FOLDERS):
        return user_span()
    return Span(code.co_filename, code.co_firstlineno)
