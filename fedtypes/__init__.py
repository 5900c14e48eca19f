"""Typed federated computations in NumPy, and a fast, reproducible simulator for them."""

import importlib
from typing import TYPE_CHECKING, Any

from fedtypes import ops, trees
from fedtypes.core.analysis import analyze_flow, analyze_traffic
from fedtypes.core.containers import pack_sequence_as, tree_leaves, tree_map, update_struct
from fedtypes.core.errors import FedtypesError, FedtypesWarning
from fedtypes.core.federated.aggregation import (
    federated_aggregate,
    federated_max,
    federated_mean,
    federated_min,
    federated_sum,
)
from fedtypes.core.federated.gossip import federated_gossip
from fedtypes.core.federated.intrinsics import (
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_split_key,
    federated_value,
    federated_zip,
)
from fedtypes.core.federated.secure import (
    federated_secure_modular_sum,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
)
from fedtypes.core.federated.selection import federated_secure_select, federated_select
from fedtypes.core.federated.sequences import federated_collect, sequence_map, sequence_reduce, sequence_sum
from fedtypes.core.gradients.transforms import grad, value_and_grad
from fedtypes.core.language.array import Array
from fedtypes.core.language.computation import Computation, federated_computation, numpy_computation
from fedtypes.core.language.context import set_default_executor
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.language.executor import Executor
from fedtypes.core.language.nans import debug_nans
from fedtypes.core.language.opaque.computations import numba_computation, python_computation
from fedtypes.core.language.opaque.jax_functions import jax_computation
from fedtypes.core.language.placed import AtClients, AtServer
from fedtypes.core.language.values import type_of as type_from_tensors
from fedtypes.core.language.vectorization import vmap
from fedtypes.core.saving import load, save
from fedtypes.core.templates import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
    chain_measured_processes,
    concatenate_measured_processes,
)
from fedtypes.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    parse_type,
    to_type,
    type_at_clients,
    type_at_server,
)

if TYPE_CHECKING:
    from fedtypes import algorithms, learning, program, simulation, testing
    from fedtypes.runtime import DaskExecutor, LocalExecutor, Mesh, Profile, explain, profile

__version__ = "0.2.0"

__all__ = [
    "CLIENTS",
    "SERVER",
    "AggregationProcess",
    "Array",
    "AtClients",
    "AtServer",
    "Computation",
    "DaskExecutor",
    "Dataset",
    "EstimationProcess",
    "Executor",
    "FederatedType",
    "FedtypesError",
    "FedtypesWarning",
    "FunctionType",
    "IterativeProcess",
    "LocalExecutor",
    "MeasuredProcess",
    "MeasuredProcessOutput",
    "Mesh",
    "Placement",
    "Profile",
    "SequenceType",
    "StructType",
    "TensorType",
    "Type",
    "algorithms",
    "analyze_flow",
    "analyze_traffic",
    "chain_measured_processes",
    "concatenate_measured_processes",
    "debug_nans",
    "explain",
    "federated_aggregate",
    "federated_broadcast",
    "federated_collect",
    "federated_computation",
    "federated_eval",
    "federated_gossip",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_modular_sum",
    "federated_secure_select",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_split_key",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "grad",
    "jax_computation",
    "learning",
    "load",
    "numba_computation",
    "numpy_computation",
    "ops",
    "pack_sequence_as",
    "parse_type",
    "profile",
    "program",
    "python_computation",
    "save",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "simulation",
    "testing",
    "to_type",
    "tree_leaves",
    "tree_map",
    "trees",
    "type_at_clients",
    "type_at_server",
    "type_from_tensors",
    "update_struct",
    "value_and_grad",
    "vmap",
]

# These load on first use, so that defining and checking computations never imports the compiler.
_SUBPACKAGES = ("algorithms", "learning", "program", "simulation", "testing")
_RUNTIME_NAMES = ("DaskExecutor", "LocalExecutor", "Mesh", "Profile", "explain", "profile")


def _load(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"fedtypes.{name}")
    if name in _RUNTIME_NAMES:
        return getattr(importlib.import_module("fedtypes.runtime"), name)
    raise AttributeError(f"module 'fedtypes' has no attribute {name!r}")


if not TYPE_CHECKING:  # A checker that saw it would allow any name, also a misspelt one.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__


set_default_executor(lambda: importlib.import_module("fedtypes.runtime.executors").default_executor())
Computation._repr_svg_ = lambda self: importlib.import_module("fedtypes.core.analysis.svg").to_svg(self)
