"""How the commands show warnings."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from fedtypes.core.errors import FedtypesWarning


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Someone who runs a command has no use for the line of source that warned."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        if isinstance(message, FedtypesWarning):
            hint = f"\nhint: {message.hint}" if message.hint else ""
            message = f"{message.message} [{message.code.value}]{hint}"
        print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
