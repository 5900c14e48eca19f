"""Shapes that computations must have to fit together."""

from typing import Any

from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.language.computation import Computation
from fedtypes.core.types import StructType, Type
from fedtypes.core.types.relations import check_assignable


def _state_in(whole: Type | None, fits: Any) -> Any:
    """The state is all of a parameter or result, or else its first field."""
    return whole[0] if isinstance(whole, StructType) and len(whole) and not fits(whole) else whole


class IterativeProcess:
    """A first state, and a step from each state to the next.

    `next` takes the state, alone or as its first argument, and returns it, alone or as its first field.
    """

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        for name, function in (("initialize_fn", initialize_fn), ("next_fn", next_fn)):
            if not isinstance(function, Computation):
                raise FedtypesTypeError(
                    f"{name} must be a computation with types, found {function!r}", Code.TEMPLATE
                )
        first, step = initialize_fn.type_signature, next_fn.type_signature
        if first.parameter is not None or step.parameter is None:
            raise FedtypesTypeError(
                "`initialize` must take nothing, and `next` must take the state", Code.TEMPLATE
            )
        state = _state_in(step.parameter, lambda whole: whole.is_assignable_from(first.result))
        check_assignable(state, first.result, "`next` does not take the state that `initialize` returns")
        returned = _state_in(step.result, state.is_assignable_from)
        check_assignable(state, returned, "`next` does not return the state that it takes")
        self.initialize, self.next, self.state_type = initialize_fn, next_fn, state
