"""`ft.Array`, by which users annotate arrays."""

import abc
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.types import Type

if TYPE_CHECKING:
    # With `Any` in the union, scalars and numbers may be given for it, and its uses are still checked.
    Array: TypeAlias = np.ndarray[Any, Any] | Any
else:

    class Array(abc.ABC):  # noqa: B024 (its subclasses are registered)
        """The annotation of an array, traced or ordinary.

        `Annotated[ft.Array, "float32[?,10]"]` also gives its type. To mypy and pyright it has the
        attributes of an `np.ndarray`, and a scalar or a Python number may be given for it.
        """

        @staticmethod
        def _annotated_type(unknown: Type) -> Type:
            return unknown

    for _class in (TracedArray, np.ndarray, np.generic):
        Array.register(_class)
