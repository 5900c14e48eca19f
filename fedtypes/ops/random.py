"""Random numbers from explicit keys. The same key gives the same numbers on every backend."""

from fedtypes.core.tensor.random import (
    bernoulli,
    categorical,
    fold_in,
    key,
    laplace,
    normal,
    permutation,
    randint,
    split,
    uniform,
)

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "key",
    "laplace",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]
