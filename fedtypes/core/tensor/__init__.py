"""Traced arrays: their primitives, the NumPy functions that they support, and gradients."""

from fedtypes.core.tensor import numpy_api

__all__ = ["numpy_api"]
