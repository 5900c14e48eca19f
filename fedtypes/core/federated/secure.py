"""The secure sums. They are simulated in the clear, as plain sums that check their inputs' bounds."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import fields_of, tree_leaves, tree_like, tree_map
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.federated import totals
from fedtypes.core.federated.aggregation import finish, fold
from fedtypes.core.federated.intrinsics import zipped
from fedtypes.core.language.placed import AtServer
from fedtypes.core.language.static import ClientsValue, NotPlaced, T
from fedtypes.core.language.values import type_of
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.creation import zeros
from fedtypes.core.tensor.operands import lift
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.types import CLIENTS, FederatedType, TensorType, Type
from fedtypes.core.types.leaves import as_struct, leaf_paths, map_type

_QUANTIZE_HINT = "quantize it first, as `ft.algorithms.aggregators.SecureSumFactory` does"


@attrs.frozen
class _SecureSum:
    """A secure sum intrinsic. Values, bounds and totals are all `uint64` here, since none may be negative.

    Attributes:
        bound: The name of the intrinsic's second parameter.
        least: The least bound that makes sense.
        interval: The values that a bound admits, in words.
        admits: Whether a value is within a bound.
        add: From a total, a term and the bound to the new total.
    """

    name: str
    bound: str
    least: int
    interval: str
    admits: Callable[[Array, Array], Array]
    add: Callable[[Array, Array, Array], Array]

    def __call__(self, value: Any, bound: Any) -> AtServer:
        value = zipped(value, self.name, CLIENTS)
        member = value.type_signature.member
        totals.require_numbers(self.name, member, "iu", _QUANTIZE_HINT)
        bounds = self.bounds_for(member, bound)
        zero = map_type(_zero_total, member)
        paths = tree_like(zero, leaf_paths(member))

        def merge(state: Any, other: Any) -> Any:
            return tree_map(self.add, state, other, bounds)

        def accumulate(state: Any, client: Any) -> Any:
            return merge(state, tree_map(self.admitted, client, bounds, paths))

        return finish(fold(self.name, value, zero, accumulate, merge), lambda x: totals.narrow(x, member))

    def admitted(self, x: Array, bound: Array, path: str) -> Array:
        wide = x.astype(np.uint64)
        message = f"`{self.name}` got a value outside {self.interval}{f' at {path}' if path else ''}"
        check((x >= 0) & self.admits(wide, bound), message)
        return wide

    def bounds_for(self, member: Type, bound: Any) -> Any:
        """A bound for each leaf of `member`, from one number for all or a struct of them."""
        outline = as_struct(member)
        if fields_of(bound) is None:
            bound = self.checked(bound)
            return tree_map(lambda _: bound, outline)
        if fields_of(outline) is None or len(tree_leaves(outline)) != len(tree_leaves(bound)):
            raise FedtypesTypeError(
                f"the `{self.bound}` of `{self.name}` must be one integer, or one for each tensor of {member}"
            )
        return tree_map(lambda _, own: self.checked(own), outline, bound)

    def checked(self, bound: Any) -> Array:
        what, found = f"the `{self.bound}` of `{self.name}`", type_of(bound)
        if isinstance(found, FederatedType):
            hint = "pass a Python int, or an unplaced argument of the computation"
            raise FedtypesTypeError(f"{what} must be unplaced, found {found}", Code.PLACEMENT, hint=hint)
        if not isinstance(found, TensorType) or found.shape != () or found.dtype.kind not in "iu":
            raise FedtypesTypeError(f"{what} must be one integer, found {found}", Code.DTYPE)
        if isinstance(bound, TracedArray):
            check(bound >= self.least, f"{what} must be at least {self.least}")
            return bound.astype(np.uint64)
        if not self.least <= int(bound) < 2**64:
            raise FedtypesValueError(f"{what} must be at least {self.least} and below 2**64, found {bound}")
        return lift(np.uint64(bound))


def _zero_total(leaf: Any) -> Array:
    return zeros(leaf.shape, np.uint64)


def _add(total: Array, x: Array, bound: Array) -> Array:
    return totals.add(total, x)


def _add_modulo(total: Array, x: Array, modulus: Array) -> Array:
    room = modulus - x  # Unlike `total + x`, this cannot overflow.
    return np.where(total >= room, total - room, total + x)


def _has_bits(x: Array, bitwidth: Array) -> Array:
    return (x >> (np.minimum(bitwidth, 64) - 1)) <= 1


_BY_MAXIMUM = _SecureSum("federated_secure_sum", "max_input", 0, "[0, max_input]", np.less_equal, _add)
_BY_BITWIDTH = _SecureSum("federated_secure_sum_bitwidth", "bitwidth", 1, "[0, 2**bitwidth)", _has_bits, _add)
_MODULAR = _SecureSum("federated_secure_modular_sum", "modulus", 1, "[0, modulus)", np.less, _add_modulo)


def federated_secure_sum(value: ClientsValue[T], max_input: NotPlaced) -> AtServer[T]:
    """`{T}@CLIENTS -> T@SERVER`: the sum of integers in `[0, max_input]`. Any other value raises.

    The bound is unplaced: one integer, or a struct with one for each tensor. It does not limit the total.
    """
    return _BY_MAXIMUM(value, max_input)


def federated_secure_sum_bitwidth(value: ClientsValue[T], bitwidth: NotPlaced) -> AtServer[T]:
    """As `federated_secure_sum`, for integers in `[0, 2**bitwidth)`."""
    return _BY_BITWIDTH(value, bitwidth)


def federated_secure_modular_sum(value: ClientsValue[T], modulus: NotPlaced) -> AtServer[T]:
    """As `federated_secure_sum`, for integers in `[0, modulus)`, whose total is taken modulo `modulus`."""
    return _MODULAR(value, modulus)
