"""Random numbers from explicit keys. The same key gives the same numbers on every backend."""

from fedtypes.core.tensor.random import bernoulli, fold_in, key, normal, permutation, split, uniform

__all__ = ["bernoulli", "fold_in", "key", "normal", "permutation", "split", "uniform"]
