"""A result that stays on an accelerator until someone uses its values."""

import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class DeviceArray(NDArrayOperatorsMixin):
    """Behaves as a NumPy array does, and goes back into a computation without an upload.

    The first use of its values moves them to the host for good, since whoever gets them may write to them.
    """

    __slots__ = ("_values", "dtype", "shape")

    def __init__(self, buffer: Any) -> None:
        self._values, self.dtype, self.shape = buffer, buffer.dtype, buffer.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _on_host(self) -> np.ndarray:
        if not isinstance(self._values, np.ndarray):
            self._values = np.array(self._values)
        return self._values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values if copy else self._on_host(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(self._on_host(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._on_host()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._on_host()[index] = value

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Any:
        return iter(self._on_host())

    def __bool__(self) -> bool:
        return bool(self._on_host())

    def __repr__(self) -> str:
        return repr(np.asarray(self._values))

    def __str__(self) -> str:
        return str(np.asarray(self._values))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is an ordinary array."""
        return np.array, (np.asarray(self._values),)


def _plain(value: Any) -> Any:
    return value._on_host() if isinstance(value, DeviceArray) else value
