"""Guesses at sizes that are unknown until the data arrives."""

import functools

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim

ASSUMED_SIZE = 16  # An unknown size is most often that of a batch.


@functools.lru_cache(4096)
def estimate_size(size: Dim) -> int:
    assumed = dims.substitute(size, dict.fromkeys(dims.symbols(size), ASSUMED_SIZE))
    assert isinstance(assumed, int)
    return max(1, assumed)
