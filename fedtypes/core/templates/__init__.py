"""Process templates: groups of computations whose signatures are checked against each other."""

from fedtypes.core.templates.composition import chain_measured_processes, concatenate_measured_processes
from fedtypes.core.templates.processes import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
)

__all__ = [
    "AggregationProcess",
    "EstimationProcess",
    "IterativeProcess",
    "MeasuredProcess",
    "MeasuredProcessOutput",
    "chain_measured_processes",
    "concatenate_measured_processes",
]
