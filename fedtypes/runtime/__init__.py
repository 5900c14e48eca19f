"""Runs a checked graph fast: planner, compiler, kernels and devices."""

from fedtypes.runtime.executor import LocalExecutor

__all__ = ["LocalExecutor"]
