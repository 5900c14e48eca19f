"""NumPy's functions on traced arrays, composed of primitives. Importing this registers them."""

from fedtypes.core.tensor.numpy_api import arithmetic, indexing, linalg, shapes, statistics

__all__ = ["arithmetic", "indexing", "linalg", "shapes", "statistics"]
