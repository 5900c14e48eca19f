"""The parameters of a user's function."""

import inspect
import sys
from typing import Any

from typing_extensions import Format


def signature_of(function: Any) -> inspect.Signature:
    """From Python 3.14 on, an annotation may hold a name that is not defined when it is read."""
    options: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
    return inspect.signature(function, **options)
