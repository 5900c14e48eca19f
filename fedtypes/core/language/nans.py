"""Finds the op that made a NaN.

A NaN is followed from the op that makes it, and is reported only once it has an effect. So one that
`np.where` drops, or that a program writes as a constant, is no error.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesValueError, relocate
from fedtypes.core.graph import evaluator
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.nodes import Graph, Node
from fedtypes.core.language.arguments import fetch_all, owned
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.context import current_executor
from fedtypes.core.language.executor import Executor, GraphExecutor

# These turn a NaN into a result that looks sound. `isfinite` is how algorithms drop a client.
_HIDING = ("argsort", "cast", "isfinite")


def debug_nans() -> Executor:
    """An executor that raises at the first NaN, with the op, the line, the layer and the client that made it.

    Use it as `with ft.debug_nans():`. It evaluates each op plainly in NumPy, which is slow.
    """
    executor = _NanFinder()
    executor.num_clients = getattr(current_executor(), "num_clients", None)
    return executor


class _NanFinder(GraphExecutor):
    def _run(self, computation: Computation, leaves: list[Any], sizes: dict[Symbol, int]) -> list[Any]:
        return list(map(owned, _NanTracker().evaluate(computation._graph, fetch_all(leaves), sizes)))


@attrs.frozen
class _Origin:
    """The first node that gave a NaN, and whether its inputs held a NaN or an infinity."""

    node: Node
    had_nan: bool
    had_infinity: bool

    def error(self) -> FedtypesValueError:
        name = self.node.params["code"].name if self.node.op.name == "opaque" else self.node.op.name
        message, hint = f"`{name}` made a NaN", None
        if self.had_nan:
            message, hint = f"`{name}` read a NaN", "no op made it: it is in the data or in another argument"
        elif self.had_infinity:
            message, hint = (
                f"{message} of an infinite value",
                "if training overflows, lower the learning rate",
            )
        error = FedtypesValueError(message, Code.NAN, hint=hint)
        relocate(error, self.node.span)
        return error


class _NanTracker:
    """One call's arrays that hold a NaN, each with its origin. That of a constant is None."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[Any, _Origin | None]] = {}  # Holding an array stops reuse of its id.

    def evaluate(self, graph: Graph, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        outputs = evaluator.evaluate(graph, args, sizes, self._run_node)
        if origin := self._origin_of(outputs):
            raise origin.error()
        return outputs

    def _origin_of(self, values: Sequence[Any]) -> _Origin | None:
        return next(filter(None, (self._origins.get(id(x), (x, None))[1] for x in values)), None)

    def _run_node(self, node: Node, inputs: Sequence[Any], sizes: evaluator.Sizes) -> list[Any]:
        results = evaluator.run_node(node, inputs, sizes, self.evaluate)
        origin = self._origin_of(inputs)
        with_nan = [x for x in results if _holds(np.isnan, x) and not any(x is y for y in inputs)]
        if not with_nan:
            if origin and not origin.had_nan and node.op.name in _HIDING:
                raise origin.error()
            return results
        sources = [x for x in inputs if _holds(np.isnan, x)]
        is_deliberate = node.op.name == "constant" or (
            sources and all(id(x) in self._origins for x in sources)
        )
        if origin is None and not is_deliberate and not node.op.name.startswith("federated_"):
            origin = _Origin(node, bool(sources), any(_holds(np.isinf, x) for x in inputs))
        for x in with_nan:
            self._origins.setdefault(id(x), (x, origin))
        return results


def _holds(test: np.ufunc, value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(test(value).any())
