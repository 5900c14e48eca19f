"""The parameters of a user's function."""

import inspect
import sys
from typing import Any

from typing_extensions import Format


def signature_of(function: Any) -> inspect.Signature:
    """`inspect.signature`, which here tolerates undefined names in Python 3.14's lazy annotations."""
    options: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
    return inspect.signature(function, **options)
