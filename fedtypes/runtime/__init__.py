"""Runs a checked graph fast. The planner and the graph passes are shared, and a back end does the rest."""

from fedtypes.runtime.executors import DaskExecutor, LocalExecutor, Mesh
from fedtypes.runtime.explanation import explain
from fedtypes.runtime.profiling import Profile, profile

__all__ = ["DaskExecutor", "LocalExecutor", "Mesh", "Profile", "explain", "profile"]
