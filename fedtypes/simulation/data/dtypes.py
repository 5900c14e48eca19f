"""The dtypes of numbers for which nobody has declared one."""

import numpy as np


def narrowed(array: np.ndarray) -> np.ndarray:
    """Floats as float32 and, if it holds them, integers as int32: the defaults of the language."""
    if array.dtype.kind in "iu" and np.array_equal(small := array.astype(np.int32, copy=False), array):
        return small
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
