"""The program of a graph without placements, and the parts that a client stage's program shares with it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from fedtypes.core.data.primitives import is_sequence
from fedtypes.core.data.scan import POSITIONS
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import bind_shapes, run_node, size_of
from fedtypes.core.graph.nodes import Graph, Var
from fedtypes.core.tensor.primitives.effects import WARN
from fedtypes.runtime.passes.manager import run_passes
from fedtypes.runtime.planner.stages import POSITION
from fedtypes.runtime.xla.buckets import Capacities, bucket
from fedtypes.runtime.xla.compilation import Function
from fedtypes.runtime.xla.devices import Devices
from fedtypes.runtime.xla.feeds import Feed, Sequences, finite, stores_of
from fedtypes.runtime.xla.frame import Frame, Translation
from fedtypes.runtime.xla.padding import SMALLEST_BOUND, packed, padded, trimmed, unpacked
from fedtypes.runtime.xla.pipeline import PASSES, Constants, Passed, is_ragged, obstacle, split
from fedtypes.runtime.xla.rules import RULES
from fedtypes.runtime.xla.sizes import Size


def to_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, jax.Array) else value


@attrs.frozen
class Scope:
    """What the graphs of a program can read besides their arguments, while it is traced."""

    translation: Translation
    sizes: Mapping[Symbol, Size]

    def run(
        self, graph: Graph, args: Sequence[Any], is_live: Any = True, position: Any = 0
    ) -> tuple[Any, Any]:
        """The outputs, and whether a check has failed. A tensor of unknown size has its shape with it."""
        frame = Frame(self.translation, {**self.sizes, POSITION: Size(2**31, position)}, is_live)
        pairs = [unpacked(*pair) for pair in zip(graph.params, args, strict=True)]
        results = frame.run(graph, [value for value, _ in pairs], [extent for _, extent in pairs])
        outputs = [packed(var, result, frame.extent(var)) for var, result in zip(graph.outputs, results)]
        return outputs, jnp.asarray(frame.failed)


class Environment:
    """The constants and the outer sizes of a program's graphs.

    Attributes:
        counts_elements: Whether the length of a sequence is one of their sizes.
    """

    def __init__(
        self, sources: Iterable[Graph], graphs: Sequence[Graph], devices: Devices, precision: str
    ) -> None:
        self._constants, self._devices, self._precision = Constants(sources, graphs), devices, precision
        # Their order must not depend on their names, which differ from one trace of a function to the next.
        free = frozenset().union(*(graph.free_symbols for graph in graphs)) - {POSITION}
        self._symbols = sorted(free, key=lambda symbol: (len(symbol.name), symbol.name))
        self.counts_elements = any(node.op is POSITIONS for graph in graphs for node in graph.walk())

    @functools.cached_property
    def _arrays(self) -> list[Any]:
        return [self._devices.put(self._devices.argument(array)) for array in self._constants.arrays]

    def arguments(self, sizes: Mapping[Symbol, int]) -> tuple[tuple[int, ...], Any]:
        """The bounds of the sizes, which are static, and what a program takes to make its `scope`."""
        values = [size_of(dims.of(symbol), sizes) for symbol in self._symbols]
        return tuple(bucket(max(value, SMALLEST_BOUND)) for value in values), (
            self._arrays,
            [*map(np.int64, values)],
        )

    def scope(self, bounds: Sequence[int], arguments: Any) -> Scope:
        arrays, values = arguments
        translation = Translation(RULES, functools.partial(self._constants.traced, arrays), self._precision)
        return Scope(translation, dict(zip(self._symbols, map(Size, bounds, values))))


def as_argument(var: Var, value: Any, devices: Devices) -> Any:
    """A tensor as a program takes it."""
    return padded(var, value) if is_ragged(var) else devices.argument(value)


def with_feeds(params: Sequence[Var], args: Sequence[Any], stores: Iterable[Any]) -> list[Any]:
    """The arguments of a graph. A sequence's is its span in the next of `stores`."""
    remaining = iter(stores)
    return [Feed(next(remaining), arg) if is_sequence(var) else arg for var, arg in zip(params, args)]


class GraphProgram:
    """A graph without placements."""

    def __init__(self, source: Graph, devices: Devices, precision: str) -> None:
        graph: Graph = run_passes(PASSES, source, None)
        # The host gives the warnings. Their conditions are outputs, in front of the graph's own.
        self._warnings = [node for node in graph.nodes if node.op is WARN]
        nodes = tuple(node for node in graph.nodes if node.op is not WARN)
        outputs = (*(node.inputs[0] for node in self._warnings), *graph.outputs)
        self._params, self._passed = (
            graph.params,
            Passed.of(attrs.evolve(graph, nodes=nodes, outputs=outputs)),
        )
        self.parts = split(self._passed.rest)
        self.obstacle = obstacle(self.parts)
        self._devices, self._capacities = devices, Capacities()
        self._environment = Environment([source], [self.parts.device], devices, precision)
        self._function = Function(self._define, devices)

    def _define(self, bounds: Sequence[int]) -> Callable[..., Any]:
        def graph(environment: Any, args: Sequence[Any], stores: Sequence[Any]) -> Any:
            device = self.parts.device
            return self._environment.scope(bounds, environment).run(
                device, with_feeds(device.params, args, stores)
            )

        return graph

    def start(self, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> tuple[list[Any], Any]:
        """The outputs, and whether a check has failed. It does not wait for either."""
        results, failed = self._launch(args, dict(sizes)) if self.parts.device.nodes else ([], False)
        passed = {i: args[at] for i, at in self._passed.arguments.items()} | self._passed.constants
        return Passed.among(results, passed), failed

    def _launch(self, args: Sequence[Any], sizes: dict[Symbol, int]) -> Any:
        bind_shapes(self._params, args, sizes)
        args = [to_host(arg) if i in self.parts.host_reads else arg for i, arg in enumerate(args)]
        given, sequences = [], []
        for var, arg in zip(self.parts.device.params, self.parts.device_arguments(args, sizes)):
            if is_sequence(var):
                sequences.append(Sequences([finite(arg)], var.type, var))
            given.append(sequences[-1].spans[0] if is_sequence(var) else as_argument(var, arg, self._devices))
        bounds, environment = self._environment.arguments(sizes)
        with self._devices.lock:
            stores = stores_of(
                sequences, self._devices, self._capacities, bounded=self._environment.counts_elements
            )
            return self._function((bounds,), environment, given, stores)

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """The graph's outputs from what `start` gave. Those of unknown size go to the host."""
        for node, holds in zip(self._warnings, results):
            run_node(node, [np.asarray(holds)], {})
        outputs = results[len(self._warnings) :]
        return [trimmed(*map(np.asarray, x)) if isinstance(x, tuple) else x for x in outputs]
