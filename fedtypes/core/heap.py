"""Hands freed memory back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """Releases the free pages of the C heap, for use after work that made many temporary objects.

    glibc keeps such pages for small allocations to come, and large arrays cannot reuse them. With any other
    C library this does nothing.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
