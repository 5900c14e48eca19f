"""Checks of arguments, and the seeded generators, that this package shares."""

import math
import numbers
import warnings
from collections.abc import Iterable

import numpy as np

from fedtypes.core import containers
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.spans import user_span


def data_error(message: str, hint: str | None = None) -> FedtypesValueError:
    """The error for data that cannot be read or divided as asked."""
    return FedtypesValueError(message, Code.DATA, hint=hint)


def warn(message: str) -> None:
    """Tells of data that was left out or replaced, at the user's line."""
    span = user_span()
    warnings.warn_explicit(message, UserWarning, *((span.file, span.line) if span else (__file__, 0)))


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint for a name that is not among the `known`."""
    names = list(known)
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return containers.suggestion(name, names) or f"choose from {listed}"


def check_count(name: str, value: object, least: int = 1) -> int:
    """`value`, which must be an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise FedtypesTypeError(f"`{name}` must be an integer, found {value!r}")
    if value < least:
        raise FedtypesValueError(f"`{name}` must be at least {least}, found {value}")
    return int(value)


def check_positive(name: str, value: object, below: float = math.inf, *, inclusive: bool = False) -> float:
    """`value`, which must be a number above 0 and under `below`, or equal to it if `inclusive`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FedtypesTypeError(f"`{name}` must be a number, found {value!r}")
    number = float(value)
    if not (0 < number < below or (inclusive and number == below)):
        limit = "finite" if below == math.inf else f"{'at most' if inclusive else 'below'} {below}"
        raise FedtypesValueError(f"`{name}` must be above 0 and {limit}, found {value}")
    return number


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A generator for one purpose, so that one seed can serve a whole experiment without correlations."""
    key = (*purpose.encode(), *counters)
    return np.random.default_rng(np.random.SeedSequence(check_count("seed", seed, 0), spawn_key=key))
