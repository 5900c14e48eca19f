"""Runs a checked graph fast: planner, compiler, kernels and devices."""

from fedtypes.runtime.executors import DaskExecutor, LocalExecutor, Mesh
from fedtypes.runtime.explanation import explain
from fedtypes.runtime.profiling import Profile, profile

__all__ = ["DaskExecutor", "LocalExecutor", "Mesh", "Profile", "explain", "profile"]
