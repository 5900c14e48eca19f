"""What runs computations: the base of all executors, and the one that evaluates a graph plainly."""

import abc
from typing import Any, Self

from fedtypes.core.graph import dims
from fedtypes.core.graph.evaluator import COHORT_SIZE, evaluate, size_of
from fedtypes.core.language.arguments import bind_argument, fetch_all, from_leaves, owned
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.context import installed
from fedtypes.core.shared import share


class Executor(abc.ABC):
    """Runs the computations that are called inside its `with` block."""

    @abc.abstractmethod
    def invoke(self, computation: Computation, argument: Any = None) -> Any:
        """The result of `computation` for its one argument, which is a struct if it has several."""

    def __enter__(self) -> Self:
        installed.set((*installed.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        installed.set(installed.get()[:-1])


class GraphExecutor(Executor):
    """Converts arguments and results, and leaves running the graph to `_run`, by default the evaluator."""

    num_clients: int | None = None
    _takes_device_arrays = False

    def invoke(self, computation: Computation, argument: Any = None) -> Any:
        leaves, found = bind_argument(
            argument, computation.type_signature.parameter, self._takes_device_arrays
        )
        for position, like in computation._shared_arguments.items():
            leaves[position] = share(leaves[position], like)
        count = self.num_clients if found is None else found
        sizes = {} if count is None else {COHORT_SIZE: count}
        results = self._run(computation, leaves, sizes)
        return from_leaves(
            computation.type_signature.result, results, lambda: size_of(dims.of(COHORT_SIZE), sizes)
        )

    def _run(self, computation: Computation, leaves: list[Any], sizes: dict[dims.Symbol, int]) -> list[Any]:
        """The leaves of the result, each in memory of its own."""
        return list(map(owned, evaluate(computation._graph, fetch_all(leaves), sizes)))
