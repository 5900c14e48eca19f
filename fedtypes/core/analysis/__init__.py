"""Static analyses of a computation's graph: its traffic, its data flows, and diagrams of it."""

from fedtypes.core.analysis.flow import analyze_flow
from fedtypes.core.analysis.rules import Rules
from fedtypes.core.analysis.traffic import analyze_traffic

__all__ = ["Rules", "analyze_flow", "analyze_traffic"]
