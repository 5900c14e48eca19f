"""Traced arrays: their primitives, the NumPy that they answer, and gradients."""

from fedtypes.core.tensor import numpy_api

__all__ = ["numpy_api"]
