"""Runs a checked graph fast: planner, compiler, kernels and devices."""

from fedtypes.runtime.executor import LocalExecutor, Mesh
from fedtypes.runtime.profiling import profile

__all__ = ["LocalExecutor", "Mesh", "profile"]
