"""What one client does in a round. A rule is plain NumPy: `build_client_work` places it."""

import abc
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.core.graph.nodes import Var
from fedtypes.core.tensor.array import TracedArray
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer

Step = Callable[[Any, Any, Any], tuple[Any, Any]]

# How many times `train` has been traced with each key. Copies of a task share the count with their key.
_passes: weakref.WeakKeyDictionary[Var, int] = weakref.WeakKeyDictionary()


class LocalResult(NamedTuple):
    """What a rule makes of one client's data.

    Attributes:
        weights: The client's `ModelWeights` after training.
        metrics: The model's unfinalized metrics. Any that the rule adds are reported as their sums.
        update: What the server's optimizer takes as its gradient. By default, how far the weights fell.
        report: Anything else for the server, which gets its sum in `ClientRule.conclude`.
        client_state: The client's next state.
        num_examples: What the client weighs by. By default, the examples in `metrics`.
    """

    weights: ModelWeights
    metrics: dict[str, Any]
    update: Any = None
    report: Any = ()
    client_state: Any = ()
    num_examples: Any = None


@attrs.frozen
class ClientTask:
    """What one client has in a round.

    Attributes:
        weights: The `ModelWeights` to start from.
        key: A random key of this client and round.
        message: What `ClientRule.message` sent.
        client_state: What the client kept from its last round.
    """

    model: Model
    weights: ModelWeights
    dataset: ft.Dataset
    key: Any
    message: Any = ()
    client_state: Any = ()

    def train(self, step: Step, state: Any) -> tuple[LocalResult, Any]:
        """One pass over the data, and the last state of `step`.

        `step(state, trainable, gradients) -> (state, trainable)` runs for each batch, like `Optimizer.next`.
        Each call draws new dropout masks. A traced loop's body is one call: give each turn its own `key`.
        """
        task = attrs.evolve(self, key=_key_of_next_pass(self.key))
        return task._fold(lambda state, trainable, gradients, _: step(state, trainable, gradients), state)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        """A fresh state of `optimizer` for the trainable weights."""
        return optimizer.initialize(ft.type_from_tensors(self.weights.trainable))

    def full_gradient(self) -> LocalResult:
        """One pass without steps. The update is the gradient of the mean loss over all examples."""

        def add(total: Any, trainable: Any, gradients: Any, rows: Any) -> tuple[Any, Any]:
            return trees.add(total, trees.zero_unless(rows > 0, trees.scale(gradients, rows))), trainable

        result, total = self._fold(add, ft.tree_map(np.zeros_like, self.weights.trainable))
        return result._replace(update=trees.divide_no_nan(total, result.metrics["num_examples"]))

    def evaluate(self) -> dict[str, Any]:
        """The unfinalized metrics of the data, in inference mode."""
        return evaluate_dataset(self.model, self.weights, self.dataset)

    def _fold(self, step: Callable[..., tuple[Any, Any]], state: Any) -> tuple[LocalResult, Any]:
        def on_batch(carried: Any, batch: Any) -> Any:
            weights, metrics, state, index = carried
            key = ft.ops.random.fold_in(self.key, index)
            output, gradients = self.model.loss_and_gradients(weights, batch, key=key)
            state, trainable = step(state, weights.trainable, gradients, output.num_examples)
            return (
                ModelWeights(trainable, output.non_trainable),
                trees.add(metrics, output.metrics),
                state,
                index + 1,
            )

        first = self.weights, self.model.zero_metrics(), state, np.int32(0)
        weights, metrics, state, _ = self.dataset.reduce(first, on_batch)
        return LocalResult(weights, metrics), state


def _key_of_next_pass(key: Any) -> Any:
    if not isinstance(key, TracedArray):
        return key
    earlier = _passes.get(key.variable, 0)
    _passes[key.variable] = earlier + 1
    # Batches fold in numbers below 2**31.
    return ft.ops.random.fold_in(key, 2**32 - earlier) if earlier else key


def evaluate_dataset(model: Model, weights: ModelWeights, dataset: ft.Dataset) -> dict[str, Any]:
    """The unfinalized metrics of a dataset, in inference mode."""
    metrics: dict[str, Any] = dataset.reduce(
        model.zero_metrics(), lambda total, batch: trees.add(total, model.evaluate(weights, batch).metrics)
    )
    return metrics


def training_metrics(model: Model, sums: Any) -> dict[str, Any]:
    """The finalized metrics of a round. If no client has counted they are NaN, since 0 would look perfect."""
    is_void = sums["loss"][1] == 0
    finalized: dict[str, Any] = ft.tree_map(
        lambda x: np.where(is_void, np.nan, x) if ft.type_from_tensors(x).dtype.kind == "f" else x,
        model.finalize_metrics(sums),
    )
    return finalized


class ClientRule(abc.ABC):
    """The part in which gradient algorithms differ. Only `run` must be defined."""

    supports_local_weights: ClassVar[bool] = True
    """Whether some weights may stay on the client: `run` must train them, and report nothing of them."""

    def initial_server_state(self, model: Model) -> Any:
        """What the rule keeps at the server."""
        return ()

    def initial_client_state(self, model: Model) -> Any:
        """What a new client keeps between its rounds, or None if clients keep nothing."""
        return None

    def message(self, server_state: Any, round_num: Any) -> Any:
        """What the server sends beside the weights."""
        return server_state

    @abc.abstractmethod
    def run(self, task: ClientTask) -> LocalResult:
        """One client's work."""

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, dict[str, Any]]:
        """The next server state and more metrics, from the summed reports and the round's first weights.

        Clients that are empty or not finite report zeros. If all are, the state stays as it was.
        """
        return server_state, {}
