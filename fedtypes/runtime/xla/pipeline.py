"""From a unit to what XLA gets of it: the passes, the part that stays on the host, and the constants."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from jax import lax

from fedtypes.core.data.primitives import columns_of, is_sequence
from fedtypes.core.graph.builder import build_graph, emit, needed_nodes
from fedtypes.core.graph.dims import Poly, Symbol
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.graph.nodes import OPS, Graph, Node, Shaped, Var, public_type
from fedtypes.core.graph.replay import inline
from fedtypes.runtime.passes.expansion import expand
from fedtypes.runtime.passes.low_rank import reduce_from_factors
from fedtypes.runtime.passes.manager import graph_pass
from fedtypes.runtime.passes.map_fusion import fuse_maps
from fedtypes.runtime.passes.rewriting import Producers, rewrite
from fedtypes.runtime.passes.scan_hoisting import hoist_from_scans
from fedtypes.runtime.profiling import KernelInfo
from fedtypes.runtime.xla.rules import RULES
from fedtypes.runtime.xla.rules.products import CONVOLUTIONS, is_native_convolution

_MOST_PACKED = 1024  # Constants of up to this many elements share one argument for each dtype.


def _expand(graph: Graph) -> Graph:
    def expanded(node: Node, producers: Producers) -> Sequence[Var]:
        alone = build_graph([var.type for var in node.inputs], lambda *xs: emit(node.op, xs, **node.params))
        return inline(expand(alone.graph), node.inputs)

    graph = expand(graph, {OPS[name]: None for name in RULES})
    return rewrite(
        graph, expanded, lambda node: node.op.name in CONVOLUTIONS and not is_native_convolution(node)
    )


# XLA finds common subexpressions itself. Merging equal constants here would tie a program to their values.
PASSES = (
    graph_pass("expansion", _expand),
    graph_pass("map_fusion", fuse_maps),
    graph_pass("scan_hoisting", hoist_from_scans),
    graph_pass("low_rank", reduce_from_factors),
)


def is_ragged(var: Var) -> bool:
    """Whether it is a tensor with an unknown size."""
    return isinstance(var.type, Shaped) and any(isinstance(size, Poly) for size in var.type.shape)


@attrs.frozen(eq=False)
class Split:
    """A graph in two parts. Pipelines run on the host, since they only work out which rows to read.

    Attributes:
        host: From the arguments after the accumulator, to the sequences that it makes.
        host_reads: The positions of those arguments whose values it needs.
        device: From the accumulator and the `inputs` to the outputs.
        inputs: Positions among the arguments after the accumulator, followed by the results of `host`.
    """

    host: Graph
    host_reads: frozenset[int]
    device: Graph
    inputs: tuple[int, ...]

    def device_arguments(self, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        """The arguments that the host reads must be on the host."""
        found = [*args, *evaluate(self.host, args, sizes)] if self.host.nodes else args
        return [found[i] for i in self.inputs]


def split(graph: Graph, accumulators: int = 0) -> Split:
    steps = [node for node in graph.nodes if any(map(is_sequence, node.outputs))]
    nodes = needed_nodes([node for node in graph.nodes if node not in steps], graph.outputs)
    read = {*graph.outputs, *(var for node in nodes for var in node.inputs)}
    made = tuple(var for node in steps for var in node.outputs if var in read)
    wanted, on_host = set(made), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            on_host.append(node)
    state, params = graph.params[:accumulators], graph.params[accumulators:]
    given = {i: var for i, var in enumerate((*params, *made)) if var in read or is_ragged(var)}
    return Split(
        Graph(params, tuple(reversed(on_host)), made, graph.binds),
        frozenset(i for i, var in enumerate(params) if var in wanted),
        Graph((*state, *given.values()), nodes, graph.outputs, graph.binds),
        tuple(given),
    )


@attrs.frozen(eq=False)
class Passed:
    """A graph's outputs that are its own arguments or constants. They never go through a program.

    Attributes:
        arguments, constants: For each such output by its position, the argument's position or the value.
        rest: The graph without them.
    """

    arguments: dict[int, int]
    constants: dict[int, np.ndarray]
    rest: Graph

    @staticmethod
    def of(graph: Graph, accumulators: int = 0) -> "Passed":
        """Positions count from after the accumulators, which stay as they are."""
        params = {var: i for i, var in enumerate(graph.params[accumulators:])}
        values = {node.outputs[0]: node.params["value"] for node in graph.nodes if node.op.name == "constant"}
        state, outputs = graph.outputs[:accumulators], graph.outputs[accumulators:]
        rest = (*state, *(var for var in outputs if var not in params and var not in values))
        return Passed(
            {i: params[var] for i, var in enumerate(outputs) if var in params},
            {i: values[var] for i, var in enumerate(outputs) if var in values},
            attrs.evolve(graph, outputs=rest),
        )

    @staticmethod
    def among(results: Sequence[Any], passed: Mapping[int, Any]) -> list[Any]:
        """All outputs, from those of `rest` and the values of the others."""
        remaining = iter(results)
        return [passed[i] if i in passed else next(remaining) for i in range(len(results) + len(passed))]


def obstacle(parts: Split) -> KernelInfo | None:
    """Why XLA cannot take the graph, if it cannot."""
    device, host = parts.device, parts.host
    for node in device.walk():
        if problem := _problem_of(node):
            return KernelInfo(node.op.name, node.span, reason=problem)
    if problem := _problem_of_types(device.params):
        return KernelInfo("an argument", None, reason=problem)
    if any(map(is_sequence, device.outputs)):
        return KernelInfo("a result", None, reason="it is a sequence")
    known = {*host.params, *(var for node in host.nodes for var in node.outputs)}
    for node in host.nodes:
        if not known.issuperset(node.inputs) or (node.subgraphs and not all(map(is_sequence, node.outputs))):
            return KernelInfo(node.op.name, node.span, reason="a dataset depends on it")
    return None


def _problem_of(node: Node) -> str | None:
    if any(map(is_sequence, node.outputs)):
        return "it makes a dataset inside a loop or a branch"
    if node.op.name == "opaque":
        return str(node.params["code"].reason or "its code is opaque")
    return _problem_of_types([*node.inputs, *node.outputs]) or (
        None if node.op.name in RULES else "XLA lacks it"
    )


def _problem_of_types(variables: Iterable[Var]) -> str | None:
    for var in variables:
        for leaf in columns_of(var.type) if is_sequence(var) else [public_type(var.type)]:
            if leaf.dtype.kind not in "biuf" or leaf.shape is None:
                return "it has strings" if leaf.dtype.kind not in "biuf" else "its rank is unknown"
    return None


class Constants:
    """The constants that a program takes as arguments, so that new rates, bounds and seeds compile nothing.

    The others are part of the program, where XLA can simplify with them: counts, flags, zeros, infinities,
    exponents, and all that passes have made.
    """

    def __init__(self, sources: Iterable[Graph], graphs: Iterable[Graph]) -> None:
        written = {id(value) for source in sources for value in _settings(source)}
        values = (node.params["value"] for x in graphs for node in x.walk() if node.op.name == "constant")
        groups: dict[Any, list[np.ndarray]] = {}
        for key, value in {id(value): value for value in values if id(value) in written}.items():
            groups.setdefault(value.dtype if value.size <= _MOST_PACKED else ("alone", key), []).append(value)
        self.arrays: list[np.ndarray] = []
        self._places: dict[int, tuple[int, int | None]] = {}
        for group in groups.values():
            if group[0].size > _MOST_PACKED:
                self._places[id(group[0])] = len(self.arrays), None
                self.arrays.append(group[0])
                continue
            starts = np.cumsum([0, *(value.size for value in group)]).tolist()
            self._places |= {id(value): (len(self.arrays), start) for value, start in zip(group, starts)}
            self.arrays.append(np.concatenate([value.ravel() for value in group]))

    def traced(self, arrays: Sequence[Any], value: np.ndarray) -> Any:
        """The constant `value` in a program that was given `arrays`."""
        if id(value) not in self._places:
            return lax.convert_element_type(value, value.dtype)
        index, start = self._places[id(value)]
        if start is None:
            return arrays[index]
        return lax.reshape(lax.slice(arrays[index], [start], [start + value.size]), value.shape)


def _settings(graph: Graph) -> Iterable[np.ndarray]:
    nodes = list(graph.walk())
    exponents = {node.inputs[1] for node in nodes if node.op.name == "power"}
    for node in nodes:
        if node.op.name == "constant" and node.outputs[0] not in exponents:
            value = node.params["value"]
            if (
                value.ndim
                or value.dtype == np.uint64
                or (value.dtype.kind == "f" and 0 < abs(value) < np.inf)
            ):
                yield value
