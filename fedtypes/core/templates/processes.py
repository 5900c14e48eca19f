"""Processes: a first state and a step, whose signatures are checked against each other."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from fedtypes.core.containers import field_position
from fedtypes.core.errors import Code, FedtypesTypeError, user_frames
from fedtypes.core.federated.intrinsics import federated_map
from fedtypes.core.language.computation import Computation, federated_computation
from fedtypes.core.language.recovery import current_record
from fedtypes.core.types import CLIENTS, SERVER, FederatedType, Placement, StructType, Type
from fedtypes.core.types.classes import contains
from fedtypes.core.types.leaves import leaf_paths, leaf_types
from fedtypes.core.types.relations import check_assignable


def template_error(message: str, hint: str | None = None) -> FedtypesTypeError:
    return FedtypesTypeError(message, Code.TEMPLATE, hint=hint)


def require_computation(name: str, function: Any) -> None:
    """The argument `name` of a template must be a computation, whose types are known."""
    if not isinstance(function, Computation):
        hint = "decorate the function with `@ft.federated_computation(...)`, with a type for each parameter"
        raise template_error(f"`{name}` must be a computation with types, found {function!r}", hint)


def require_placed(what: str, type_: Type, placement: Placement) -> None:
    """`type_` must be at `placement`, or be a struct of values that can be zipped there."""
    if isinstance(type_, StructType) and len(type_):
        for field in type_:
            require_placed(what, field, placement)
    elif not isinstance(type_, FederatedType) or type_.placement is not placement:
        hint = (
            None if contains(type_, FederatedType) else f"place it with `federated_value(x, ft.{placement})`"
        )
        raise template_error(f"{what} must be at {placement}, found {type_}", hint)


def _state_within(whole: Type, state: Type, fits: Callable[[Type], bool]) -> Type:
    """The part of a parameter or result that is meant as the state: all of it, or its first field."""
    if fits(whole) or not isinstance(whole, StructType) or not len(whole):
        return whole

    def likeness(part: Type) -> tuple[bool, float]:
        own, wanted = set(leaf_paths(part)), set(leaf_paths(state))
        return fits(part), len(own & wanted) / max(len(own | wanted), 1)

    # If neither fits, the error should describe the one that is closer to the state.
    return max(whole[0], whole, key=likeness)


class IterativeProcess:
    """A first state, and a step from each state to the next.

    `next` takes the state, alone or as its first argument, and returns it, alone or as its first field.

    Attributes:
        initialize: The computation that gives the first state.
        next: The computation of one step.
        state_type: The type of the state, as `next` takes it.
    """

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        with user_frames:
            require_computation("initialize_fn", initialize_fn)
            require_computation("next_fn", next_fn)
            first, step = initialize_fn.type_signature, next_fn.type_signature
            if first.parameter is not None:
                raise template_error(f"`initialize` must take no argument, found {first}")
            if step.parameter is None:
                raise template_error(f"`next` must take the state, found {step}")
            state = _state_within(
                step.parameter, first.result, lambda part: part.is_assignable_from(first.result)
            )
            check_assignable(state, first.result, "`next` does not take the state that `initialize` returns")
            returned = _state_within(step.result, state, state.is_assignable_from)
            check_assignable(state, returned, "`next` does not return the state that it takes")
            self.initialize, self.next, self.state_type = initialize_fn, next_fn, state
        if record := current_record():
            record.processes.append(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.next.type_signature}>"

    def _repr_svg_(self) -> str:
        return self.next._repr_svg_()


class MeasuredProcessOutput(collections.namedtuple("MeasuredProcessOutput", "state result measurements")):
    """What a step of a `MeasuredProcess` returns. Read it by attribute, key, index or unpacking."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(field_position(self._fields, key) if isinstance(key, str) else key)


class MeasuredProcess(IterativeProcess):
    """A process whose `next` returns a `MeasuredProcessOutput`: the state, a result and measurements."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        with user_frames:
            require_computation("next_fn", next_fn)
            output = next_fn.type_signature.result
            if not isinstance(output, StructType) or output._container is not MeasuredProcessOutput:
                hint = "end it with `return ft.MeasuredProcessOutput(state, result, measurements)`"
                raise template_error(f"`next` must return a MeasuredProcessOutput, found {output}", hint)
            super().__init__(initialize_fn, next_fn)
            check_assignable(self.state_type, output[0], "`next` does not return the state that it takes")


def arguments_after_state(process: IterativeProcess) -> list[Type]:
    """The types of what `next` takes besides the state."""
    parameter = process.next.type_signature.parameter
    if not isinstance(parameter, StructType) or parameter == process.state_type:
        return []
    return list(parameter)[1:]


class AggregationProcess(MeasuredProcess):
    """A measured process that brings a value from the clients to the server.

    `next` takes the state, the value at CLIENTS, and other placed values, such as a weight. The state,
    the result and the measurements are at SERVER.
    """

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        with user_frames:
            super().__init__(initialize_fn, next_fn)
            require_placed("the state of an aggregation", self.state_type, SERVER)
            if isinstance(self.state_type, StructType):
                message = f"the state of an aggregation must be one value at SERVER, found {self.state_type}"
                raise template_error(message, "join its fields with `federated_zip`")
            if not (arguments := arguments_after_state(self)):
                raise template_error(
                    f"`next` must take the state and a value, found {next_fn.type_signature}"
                )
            require_placed("the value to aggregate", arguments[0], CLIENTS)
            for leaf in leaf_types(StructType(arguments[1:])):
                if not isinstance(leaf, FederatedType):
                    raise template_error(f"the arguments of an aggregation must be placed, found {leaf}")
            output: Any = next_fn.type_signature.result
            require_placed("the result of an aggregation", output.result, SERVER)
            require_placed("the measurements of an aggregation", output.measurements, SERVER)

    @property
    def is_weighted(self) -> bool:
        """Whether `next` takes a weight after the value."""
        return len(arguments_after_state(self)) == 2


class EstimationProcess(IterativeProcess):
    """A process that keeps an estimate, which the computation `report` reads from the state."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation, report_fn: Computation) -> None:
        with user_frames:
            super().__init__(initialize_fn, next_fn)
            require_computation("report_fn", report_fn)
            if (parameter := report_fn.type_signature.parameter) is None:
                raise template_error(f"`report` must take the state, found {report_fn.type_signature}")
            check_assignable(parameter, self.state_type, "`report` does not take the state")
            self.report = report_fn

    def map(self, map_fn: Computation) -> EstimationProcess:
        """The same process, reporting `map_fn` of the estimate. A local function runs where that is."""
        require_computation("map_fn", map_fn)
        takes, estimate = map_fn.type_signature.parameter, self.report.type_signature.result
        is_local = takes is not None and not contains(takes, FederatedType)
        is_mapped = is_local and contains(estimate, FederatedType)

        def report(state: Any) -> Any:
            return federated_map(map_fn, self.report(state)) if is_mapped else map_fn(self.report(state))

        return EstimationProcess(self.initialize, self.next, federated_computation(report, self.state_type))
