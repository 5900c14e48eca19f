"""Measured processes made of others, one after another or side by side."""

from collections.abc import Callable, Mapping
from typing import Any

from fedtypes.core.federated.intrinsics import federated_zip
from fedtypes.core.language.computation import federated_computation
from fedtypes.core.language.values import to_vars
from fedtypes.core.templates.processes import (
    MeasuredProcess,
    MeasuredProcessOutput,
    arguments_after_state,
    require_placed,
    template_error,
)
from fedtypes.core.types import SERVER, FederatedType, StructType, Type, to_type
from fedtypes.core.types.leaves import replace_leaves

Processes = Mapping[str, MeasuredProcess]


def chain_measured_processes(measured_processes: Processes) -> MeasuredProcess:
    """A process that gives its value to the first of these, and the result of each to the next.

    Its state and its measurements hold theirs, under their names.
    """
    value_types = _value_types(measured_processes)

    def step(state: Any, values: Any) -> MeasuredProcessOutput:
        outputs = {}
        for name, process in measured_processes.items():
            to_vars(values, value_types[name], f"the process {name!r} does not take the result before it")
            outputs[name] = process.next(state[name], values)
            values = outputs[name].result
        return _joined(outputs, values)

    return _composed(measured_processes, step, next(iter(value_types.values())))


def concatenate_measured_processes(measured_processes: Processes) -> MeasuredProcess:
    """A process that runs these side by side.

    Its value, result, state and measurements hold theirs, under their names.
    """
    value_types = _value_types(measured_processes)

    def step(state: Any, values: Any) -> MeasuredProcessOutput:
        outputs = {name: each.next(state[name], values[name]) for name, each in measured_processes.items()}
        return _joined(outputs, {name: output.result for name, output in outputs.items()})

    return _composed(measured_processes, step, to_type(value_types))


def _value_types(processes: Processes) -> dict[str, Type]:
    """The type of the value that each process takes, once it is clear that they can be composed."""
    if not isinstance(processes, Mapping) or not processes:
        raise template_error(f"expected a dict from names to measured processes, found {processes!r}")
    for name, process in processes.items():
        if not isinstance(process, MeasuredProcess):
            raise template_error(f"{name!r} must be a MeasuredProcess, found {process!r}")
        signature: Any = process.next.type_signature
        if len(arguments_after_state(process)) != 1:
            raise template_error(f"the process {name!r} must take its state and one value, found {signature}")
        require_placed(f"the state of {name!r}", process.state_type, SERVER)
        require_placed(f"the measurements of {name!r}", signature.result.measurements, SERVER)
    return {name: arguments_after_state(process)[0] for name, process in processes.items()}


def _joined(outputs: Mapping[str, MeasuredProcessOutput], result: Any) -> MeasuredProcessOutput:
    state = federated_zip({name: output.state for name, output in outputs.items()})
    measurements = federated_zip({name: output.measurements for name, output in outputs.items()})
    return MeasuredProcessOutput(state, result, measurements)


def _composed(processes: Processes, step: Callable[..., Any], value_type: Type) -> MeasuredProcess:
    def initialize() -> Any:
        return federated_zip({name: process.initialize() for name, process in processes.items()})

    def member(placed: Any) -> Any:
        return placed.member

    states = StructType([(name, process.state_type) for name, process in processes.items()], dict)
    state_type = FederatedType(replace_leaves(member, states), SERVER)
    return MeasuredProcess(
        federated_computation(initialize), federated_computation(step, state_type, value_type)
    )
