"""NumPy's functions on traced arrays, composed of primitives. Importing this registers them.

Each implementation has the parameters of the function that it stands for, less those about memory, such as
`out`. What it does is what NumPy documents, so a docstring here tells only of a difference.
"""

from fedtypes.core.tensor.numpy_api import (
    arithmetic,
    indexing,
    joining,
    linalg,
    matrices,
    ordering,
    reductions,
    shapes,
    statistics,
    unsupported,
)

__all__ = [
    "arithmetic",
    "indexing",
    "joining",
    "linalg",
    "matrices",
    "ordering",
    "reductions",
    "shapes",
    "statistics",
    "unsupported",
]
