"""Which inputs each value is computed from. A set of inputs is an int, with one bit for each."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

from fedtypes.core.federated.primitives import MAP
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.nodes import Graph, Node, Shaped, Var, symbols_of_param
from fedtypes.core.tensor.primitives.effects import OPAQUE


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def members(bits: int) -> Iterator[int]:
    """The positions of the bits that are set."""
    return (position for position in range(bits.bit_length()) if bits >> position & 1)


def opaque_nodes(node: Node) -> Iterator[Node]:
    """The calls of opaque code that `node` is or holds."""
    inner = (each for graph in node.subgraphs for each in graph.walk())
    return (each for each in (node, *inner) if each.op is OPAQUE)


def sources_of_outputs(node: Node, inputs: Sequence[int], opaque: int = 0) -> list[int]:
    """What each result of `node` comes from, given that of its inputs. Opaque code also reads `opaque`.

    The results of a map are followed one by one. Those of any other node come from all of its inputs.
    """
    if node.op is MAP and (opaque or any(inputs)):
        return sources_in(node.params["body"], inputs, opaque)
    return [_joined(node, inputs, opaque)] * len(node.outputs)


def _joined(node: Node, inputs: Iterable[int], opaque: int) -> int:
    return union(inputs) | (opaque if opaque and any(opaque_nodes(node)) else 0)


def sources_in(graph: Graph, params: Sequence[int], opaque: int = 0) -> list[int]:
    """What each output of a graph without placements comes from, given that of its params."""
    sources: dict[Var, int] = {}
    sizes: dict[Symbol, int] = {}  # An unknown size tells of its array, and nodes name it in their params.

    def define(var: Var, bits: int) -> None:
        sources[var] = bits
        for symbol in symbols_of_param(var.type.shape) if isinstance(var.type, Shaped) else ():
            sizes.setdefault(symbol, bits)

    for var, bits in zip(graph.params, params, strict=True):
        define(var, bits)
    for node in graph.nodes:
        read = [sizes.get(symbol, 0) for symbol in symbols_of_param(tuple(node.params.values()))]
        bits = _joined(node, [*read, *(sources[var] for var in node.inputs)], opaque)
        for var in node.outputs:
            define(var, bits)
    return [sources[var] for var in graph.outputs]
