"""What the graph of a computation tells without data: its traffic, its flows, and pictures of it."""

from fedtypes.core.analysis.flow import analyze_flow
from fedtypes.core.analysis.rules import Rules
from fedtypes.core.analysis.traffic import analyze_traffic

__all__ = ["Rules", "analyze_flow", "analyze_traffic"]
