"""How much a stale upload counts (Xie et al. 2019). Any NumPy function of the staleness will also do."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import number_in
from fedtypes.core.errors import FedtypesTypeError

Discount = Callable[[Any], Any]


@attrs.frozen
class ConstantDiscount:
    """1, however stale."""

    def __call__(self, staleness: Any) -> Any:
        return np.ones_like(staleness, np.float32)


@attrs.frozen
class PolynomialDiscount:
    """`(staleness + 1) ** -exponent`."""

    exponent: float = attrs.field(default=0.5, validator=number_in("[0, inf)"))

    def __call__(self, staleness: Any) -> Any:
        return (staleness + 1) ** -float(self.exponent)


@attrs.frozen
class HingeDiscount:
    """1 up to `threshold`, and then `1 / (slope * (staleness - threshold) + 1)`."""

    slope: float = attrs.field(default=10.0, validator=number_in("[0, inf)"))
    threshold: float = attrs.field(default=4, validator=number_in("[0, inf)"))

    def __call__(self, staleness: Any) -> Any:
        return 1 / (self.slope * np.maximum(staleness - self.threshold, 0) + 1)


def discount_computation(discount: Discount | None) -> Any:
    """The discount as `(int32 -> float32)`. By default it is polynomial."""
    function = PolynomialDiscount() if discount is None else discount
    if isinstance(function, type) or not callable(function):
        hint = "pass one such as `PolynomialDiscount(0.5)`"
        raise FedtypesTypeError(f"`discount` must be a function of staleness, found {discount!r}", hint=hint)

    def factor(staleness: Any) -> Any:
        result = function(staleness)
        if not isinstance(found := ft.type_from_tensors(result), ft.TensorType) or found.shape != ():
            raise FedtypesTypeError(f"`discount` must return one number, found {found}")
        return ft.ops.asarray(result, np.float32)

    return ft.numpy_computation(factor, np.int32)
