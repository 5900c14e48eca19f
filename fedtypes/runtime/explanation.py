"""Says in words how a computation will run."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from fedtypes.core.analysis.messages import graph_of
from fedtypes.core.errors import user_frames
from fedtypes.core.graph.builder import NOTE
from fedtypes.core.graph.nodes import Graph, Var, public_type
from fedtypes.core.language.computation import Computation
from fedtypes.core.spans import Span
from fedtypes.runtime.backend import Backend, Unit
from fedtypes.runtime.executors import current_backend
from fedtypes.runtime.planner.schedule import Plan, plan_of
from fedtypes.runtime.planner.stages import CollectiveStage, ServerStage, Stage, is_per_client
from fedtypes.runtime.profiling import KernelInfo

_RUN_IN_ROUNDS = ("next", "work", "receive", "step")  # An asynchronous process has the last three.


class Text(str):
    """A text that a notebook shows as `print` would."""

    __repr__ = str.__str__


class Explanation(Text):
    """What `explain` says. Its method `ir` shows the compiler's work."""

    _computations: Sequence[Computation]
    _backend: Backend

    def ir(self, after: str | None = None) -> str:
        """Each stage as the compiler holds it after the pass of this name, by default the last.

        That is a graph from "input" until "lowering", and from there on the loop IR.
        """
        with user_frames:
            return Text("\n\n".join(format_ir(each, self._backend, after) for each in self._computations))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the text alone."""
        return Text, (str(self),)


def explain(computation: Any) -> Explanation:
    """The stages and kernels of a computation, or of a process's round, and what may make them slow.

    That is: kernels in float64, client values that are kept for all clients at once, and steps that run in
    Python. It compiles the kernels for the executor in use, and runs nothing.
    """
    with user_frames:
        parts = [getattr(computation, name) for name in _RUN_IN_ROUNDS if hasattr(computation, name)]
        parts, backend = parts or [computation], current_backend()
        result = Explanation("\n\n".join("\n".join(_lines(part, backend)) for part in parts))
    result._computations, result._backend = parts, backend
    return result


def format_ir(computation: Computation, backend: Backend, after: str | None) -> str:
    graph = graph_of(computation)
    sections = [
        f"Stage {number}, {_title(stage, graph)}:\n{textwrap.indent(backend.ir(unit, after), '  ')}"
        for number, stage in enumerate(plan_of(graph).stages, 1)
        for unit in _units(stage)
    ]
    return "\n\n".join(sections)


def _lines(computation: Computation, backend: Backend) -> Iterator[str]:
    graph = graph_of(computation)
    plan, kernels = plan_of(graph), []
    yield f"{computation.__name__}: {computation.type_signature}"
    for number, stage in enumerate(plan.stages, 1):
        own = [kernel for unit in _units(stage) for kernel in backend.kernels(unit)]
        if isinstance(stage, CollectiveStage):
            own.insert(0, KernelInfo(stage.node.op.name, stage.node.span, reason="it has no kernel"))
        kernels += own
        title = f"Stage {number}, {_title(stage, graph)}"
        yield from _section(title, [_at(_name(kernel), kernel.span) for kernel in own] or ["no kernels"])
    yield from _section("Kernels in float64", [_at(k.name, k.span) for k in kernels if k.is_float64])
    yield from _section("Client values that cannot stream", list(_kept(plan, graph)))
    yield from _section("Outside Numba", [_at(f"{k.name}: {k.reason}", k.span) for k in kernels if k.reason])
    yield from _section("Notes", [node.params["text"] for node in graph.walk() if node.op is NOTE])


def _section(title: str, rows: Sequence[str]) -> list[str]:
    return ["", f"{title}:", *(f"  {row}" for row in dict.fromkeys(rows))] if rows else []


def _at(text: str, span: Span | None) -> str:
    return text if span is None else f"{text}  ({span})"


def _name(kernel: KernelInfo) -> str:
    return kernel.name if kernel.reason is None else f"{kernel.name}, in Python"


def _title(stage: Stage, graph: Graph) -> str:
    if isinstance(stage, ServerStage):
        return "at the server" if graph.placed_var else "unplaced"
    if isinstance(stage, CollectiveStage):
        return "on all clients' values at once"
    return "at each client" + (", with the aggregation streamed" if stage.totals else "")


def _units(stage: Stage) -> Sequence[Unit]:
    if isinstance(stage, CollectiveStage):
        return stage.node.subgraphs
    return [stage.graph if isinstance(stage, ServerStage) else stage]


def _kept(plan: Plan, graph: Graph) -> Iterator[str]:
    spans = {var: node.span for node in graph.nodes for var in node.outputs}

    def row(var: Var, reason: str) -> str:
        return _at(f"{public_type(var.type)}: {reason}", spans.get(var))

    for number, stage in enumerate(plan.stages, 1):
        for var in filter(is_per_client, stage.inputs):
            if isinstance(stage, CollectiveStage):
                yield row(var, f"`{stage.node.op.name}` needs it from all clients at once")
            elif var not in plan.params:
                yield row(var, f"it is kept until stage {number}, which needs the results of an earlier one")
    yield from (row(var, "it is returned") for var in filter(is_per_client, plan.outputs))
