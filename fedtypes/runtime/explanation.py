"""Says in words how a computation will run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedtypes.core.analysis.messages import graph_of
from fedtypes.core.errors import user_frames
from fedtypes.core.graph.builder import NOTE
from fedtypes.core.graph.nodes import Graph, Var, public_type
from fedtypes.core.language.computation import Computation
from fedtypes.core.spans import Span
from fedtypes.runtime import memo as compiled
from fedtypes.runtime.cpu.vm.program import Options, Program, Site
from fedtypes.runtime.planner.schedule import Plan
from fedtypes.runtime.planner.stages import Exchange, ServerStage, Stage, is_per_client

_RUN_IN_ROUNDS = ("next", "work", "receive", "step")  # An asynchronous process has the last three.


class Explanation(str):
    """A text that a notebook shows as `print` would."""

    __repr__ = str.__str__


def explain(computation: Any) -> str:
    """The stages and kernels of a computation, or of a process's round, and what may make them slow.

    That is: kernels in float64, client values that are kept for all clients at once, and steps that run in
    Python. It compiles the kernels, and runs nothing.
    """
    with user_frames:
        parts = [getattr(computation, name) for name in _RUN_IN_ROUNDS if hasattr(computation, name)]
        return Explanation("\n\n".join("\n".join(_lines(part)) for part in parts or [computation]))


def _lines(computation: Computation) -> Iterator[str]:
    graph = graph_of(computation)
    plan, sites = compiled.plan_of(graph), []
    yield f"{computation.__name__}: {computation.type_signature}"
    for number, stage in enumerate(plan.stages, 1):
        own = _sites(stage)
        sites += own
        title = f"Stage {number}, {_title(stage, graph)}"
        yield from _section(title, [_at(_name(site), site.span) for site in own] or ["no kernels"])
    yield from _section("Kernels in float64", [_at(s.name, s.span) for s in sites if s.is_float64])
    yield from _section("Client values that cannot stream", list(_kept(plan, graph)))
    outside = [_at(f"{site.name}: {site.reason}", site.span) for site in sites if site.reason]
    yield from _section("Outside Numba", outside)
    yield from _section("Notes", [node.params["text"] for node in graph.walk() if node.op is NOTE])


def _section(title: str, rows: Sequence[str]) -> list[str]:
    return ["", f"{title}:", *(f"  {row}" for row in dict.fromkeys(rows))] if rows else []


def _at(text: str, span: Span | None) -> str:
    return text if span is None else f"{text}  ({span})"


def _name(site: Site) -> str:
    return site.name if site.reason is None else f"{site.name}, in Python"


def _title(stage: Stage, graph: Graph) -> str:
    if isinstance(stage, ServerStage):
        return "at the server" if graph.placed_var else "unplaced"
    if isinstance(stage, Exchange):
        return "on all clients' values at once"
    return "at each client" + (", with the aggregation streamed" if stage.totals else "")


def _sites(stage: Stage) -> list[Site]:
    if isinstance(stage, ServerStage):
        return _local_sites([stage.graph])
    if isinstance(stage, Exchange):
        node = stage.node
        return [Site(node.op.name, node.span, reason="it has no kernel"), *_local_sites(node.subgraphs)]
    if not stage.has_fixed_state:
        reason = "an aggregation's state has a string, a float16 or an unknown size"
        return [Site("the loop over clients", None, reason=reason), *_local_sites([stage.work, stage.merge])]
    return _with_inner(compiled.client_program(stage, Options.current()).program, stage.work)


def _local_sites(graphs: Iterable[Graph]) -> list[Site]:
    programs = [(compiled.local_program(graph, Options.current()).program, graph) for graph in graphs]
    return [site for program, graph in programs for site in _with_inner(program, graph)]


def _with_inner(program: Program, graph: Graph) -> list[Site]:
    """A step in Python calls the graphs inside it, which are programs of their own."""
    sites = [site for _, site in sorted(program.sites.items())]
    in_python = {(site.name, site.span) for site in sites if site.reason}
    nodes = [node for node in graph.walk() if (node.op.name, node.span) in in_python]
    return sites + _local_sites(inner for node in nodes for inner in node.subgraphs)


def _kept(plan: Plan, graph: Graph) -> Iterator[str]:
    spans = {var: node.span for node in graph.nodes for var in node.outputs}

    def row(var: Var, reason: str) -> str:
        return _at(f"{public_type(var.type)}: {reason}", spans.get(var))

    for number, stage in enumerate(plan.stages, 1):
        for var in filter(is_per_client, stage.inputs):
            if isinstance(stage, Exchange):
                yield row(var, f"`{stage.node.op.name}` needs it from all clients at once")
            elif var not in plan.params:
                yield row(var, f"it is kept until stage {number}, which needs the results of an earlier one")
    yield from (row(var, "it is returned") for var in filter(is_per_client, plan.outputs))
