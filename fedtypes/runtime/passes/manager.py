"""Runs a back end's list of passes."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedtypes.core.analysis.listing import format_graph
from fedtypes.core.containers import suggestion
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph.nodes import Graph
from fedtypes.runtime.backend import Unit

INPUT = "input"  # Stands for a pass, to ask for what the first one is given.


@attrs.frozen
class Pass:
    """`run` takes the result of the pass before it and the back end's options."""

    name: str
    run: Callable[[Any, Any], Any]


def graph_pass(name: str, rewrite: Callable[[Graph], Graph]) -> Pass:
    """Rewrites each graph of a unit. The results must take and give the same types."""

    def run(unit: Unit, options: Any) -> Unit:
        if isinstance(unit, Graph):
            return rewrite(unit)
        graphs: dict[str, Any] = {role: rewrite(graph) for role, graph in unit.graphs.items()}
        return attrs.evolve(unit, **graphs)

    return Pass(name, run)


def run_passes(passes: Sequence[Pass], unit: Unit, options: Any, last: str | None = None) -> Any:
    """The unit after the pass named `last`, or after all."""
    names = [INPUT, *(each.name for each in passes)]
    if last is not None and last not in names:
        raise FedtypesValueError(
            f"there is no pass {last!r}",
            details=[f"the passes are {', '.join(names)}"],
            hint=suggestion(str(last), names),
        )
    result: Any = unit
    for each in passes if last is None else passes[: names.index(last)]:
        result = each.run(result, options)
    return result


def format_graphs(unit: Unit) -> str:
    if isinstance(unit, Graph):
        return format_graph(unit)
    return "\n".join(f"{role}:\n{textwrap.indent(format_graph(x), '  ')}" for role, x in unit.graphs.items())
