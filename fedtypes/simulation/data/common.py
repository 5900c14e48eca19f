"""The error and the seeded generators that this package shares."""

import numpy as np

from fedtypes.core.checks import check_integer
from fedtypes.core.errors import Code, FedtypesValueError


def data_error(message: str, hint: str | None = None) -> FedtypesValueError:
    """The error for data that cannot be read or divided as asked."""
    return FedtypesValueError(message, Code.DATA, hint=hint)


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A generator for one purpose, so that one seed can serve a whole experiment without correlations."""
    key = (*purpose.encode(), *counters)
    return np.random.default_rng(np.random.SeedSequence(check_integer("seed", seed, 0), spawn_key=key))
