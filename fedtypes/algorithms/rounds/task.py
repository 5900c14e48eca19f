"""What one client has in a round, and the passes that it can make over its data."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.rounds.settings import AMOUNTS_OF_WORK, Settings
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.graph.nodes import Var
from fedtypes.core.tensor.array import TracedArray
from fedtypes.learning import BatchOutput, Model, ModelWeights
from fedtypes.learning.forward_pass import ExtraLoss
from fedtypes.learning.optimizers import Optimizer, check_optimizer

Step = Callable[[Any, Any, Any], tuple[Any, Any]]
OnBatch = Callable[[Any, ModelWeights, Any, Any], tuple[Any, Any, BatchOutput]]
Names = Iterable[str] | None

# How many passes have been traced with each key. Copies of a task share the count with their key.
_passes: weakref.WeakKeyDictionary[Var, int] = weakref.WeakKeyDictionary()


class LocalResult(NamedTuple):
    """What a rule makes of one client's data.

    Attributes:
        weights: The client's `ModelWeights` after training.
        metrics: The model's unfinalized metrics. Any that the rule adds are reported as their sums.
        update: What the aggregator gets: by default how far the weights fell, which the server's optimizer
            takes as its gradient. A weight whose update is `()` is not uploaded.
        report: Anything else for the server, which gets its sum in `conclude` and `server_step`.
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
        settings: Its own value of each of the builder's `client_settings`.
        client_weighting: The builder's, which `weight_of` applies.
    """

    model: Model
    weights: ModelWeights
    dataset: ft.Dataset
    key: Any
    message: Any = ()
    client_state: Any = ()
    settings: Mapping[str, Any] = attrs.field(factory=Settings, kw_only=True)
    client_weighting: Weighting = attrs.field(default=ClientWeighting.NUM_EXAMPLES, kw_only=True)

    def train(
        self,
        step: Step | Optimizer,
        state: Any = None,
        *,
        weights: ModelWeights | None = None,
        trainable: Names = None,
        frozen: Names = None,
        passes: Any = 1,
        steps: Any = None,
        extra_loss: ExtraLoss | None = None,
    ) -> tuple[LocalResult, Any]:
        """Trains on the data, and gives the result and the last state of `step`.

        Each call draws new dropout masks. A traced loop's body is one call: give each turn its own `key`.

        Args:
            step: An optimizer, by default from a fresh state. Or a function like `Optimizer.next`,
                `(state, trainable, gradients) -> (state, trainable)`. It runs for each batch.
            weights: Where to start, by default at the task's.
            trainable: Names of weights or layers, or globs. `step` gets `()` in place of each other weight.
            frozen: Likewise, those to leave out.
            passes: How often to go over the data, or to do the client's own `epochs` or `steps` if it has
                that setting. The client's weight stays that of its data.
            steps: In place of `passes`, just so many batches. The data starts again if it runs out.
            extra_loss: `(weights, batch, forward) -> scalar`, added to each batch's loss for the gradient,
                and not for the metrics. `forward` is a `ForwardPass`, with the predictions and features.
        """
        chosen = self._chosen(trainable, frozen)
        if not callable(step):
            check_optimizer("step", step)
            state = self.optimizer_state(step, trainable=trainable, frozen=frozen) if state is None else state
        advance = step if callable(step) else step.next

        def on_batch(state: Any, weights: ModelWeights, batch: Any, key: Any) -> Any:
            output, gradients = self.gradients(
                weights, batch, key, trainable=trainable, frozen=frozen, extra_loss=extra_loss
            )
            state, moved = advance(state, structs.only(weights.trainable, chosen), gradients)
            return state, structs.overlay(weights.trainable, moved), output

        return self.fold(on_batch, state, weights=weights, passes=passes, steps=steps)

    def fold(
        self,
        on_batch: OnBatch,
        state: Any,
        *,
        weights: ModelWeights | None = None,
        passes: Any = 1,
        steps: Any = None,
    ) -> tuple[LocalResult, Any]:
        """The loop of `train`, for a rule that takes its `gradients` itself, such as several for a batch.

        `on_batch(state, weights, batch, key)` gives the next state, the next trainable weights, and the
        `BatchOutput` whose metrics and non-trainable weights count.
        """
        batches = self._batches(passes, steps)
        start = self.weights if weights is None else weights
        task = attrs.evolve(self, weights=start, dataset=batches, key=key_of_next_pass(self.key))
        result, state = task._fold(on_batch, state)
        return result if batches is self.dataset else result._replace(num_examples=self.num_examples()), state

    def gradients(
        self,
        weights: ModelWeights,
        batch: Any,
        key: Any,
        *,
        trainable: Names = None,
        frozen: Names = None,
        extra_loss: ExtraLoss | None = None,
    ) -> tuple[BatchOutput, Any]:
        """One batch in training mode, and its gradients. All training gets them here."""
        extra = {} if extra_loss is None else {"extra_loss": extra_loss}  # A subclass may know of none.
        output, gradients = self.model.loss_and_gradients(weights, batch, key=key, **extra)
        return output, structs.only(gradients, self._chosen(trainable, frozen))

    def optimizer_state(self, optimizer: Optimizer, *, trainable: Names = None, frozen: Names = None) -> Any:
        """A fresh state of `optimizer` for the trainable weights, or for some of them as in `train`."""
        chosen = structs.only(self.weights.trainable, self._chosen(trainable, frozen))
        return optimizer.initialize(ft.type_from_tensors(chosen))

    def full_gradient(self) -> LocalResult:
        """One pass without steps. The update is the gradient of the mean loss over all examples.

        A client with the setting `steps` stops after so many batches, and one with no `epochs` reads none.
        """

        def add(total: Any, weights: ModelWeights, batch: Any, key: Any) -> Any:
            output, gradients = self.gradients(weights, batch, key)
            rows = output.num_examples
            total = trees.add(total, trees.zero_unless(rows > 0, trees.scale(gradients, rows)))
            return total, weights.trainable, output

        zeros = ft.tree_map(np.zeros_like, self.weights.trainable)
        result, total = attrs.evolve(self, dataset=self._at_most_one_pass())._fold(add, zeros)
        return result._replace(update=trees.divide_no_nan(total, result.metrics["num_examples"]))

    def evaluate(self, weights: ModelWeights | None = None) -> dict[str, Any]:
        """The unfinalized metrics of the data in inference mode, by default under the task's weights."""
        return evaluate_dataset(self.model, self.weights if weights is None else weights, self.dataset)

    def num_examples(self) -> Any:
        """The examples in the data, or 0 if the client's settings give it no epochs or steps."""
        count = self.dataset.reduce(np.int64(0), lambda total, batch: total + self._count_rows(batch))
        for name in self.settings.keys() & AMOUNTS_OF_WORK:
            count = np.where(self.settings[name] > 0, count, 0)
        return count

    def weight_of(self, result: LocalResult) -> Any:
        """What the client weighs in the mean of the updates, if this is its result."""
        if callable(self.client_weighting):
            weight = self.client_weighting(self.model.finalize_metrics(result.metrics))
        elif self.client_weighting == ClientWeighting.UNIFORM:
            weight = 1
        elif result.num_examples is not None:
            weight = result.num_examples
        else:
            weight = self.num_examples() if self._has_own_amount() else result.metrics["num_examples"]
        if not isinstance(found := ft.type_from_tensors(weight), ft.TensorType) or found.shape != ():
            raise FedtypesTypeError(f"`client_weighting` must return one number, found {found}")
        return ft.ops.asarray(weight, np.float32)

    def _count_rows(self, batch: Any) -> Any:
        return self.model._count_rows(batch)

    def _at_most_one_pass(self) -> ft.Dataset:
        if "steps" in self.settings:
            return self.dataset.take(self.settings["steps"])
        if "epochs" in self.settings:
            return self.dataset.repeat(np.minimum(self.settings["epochs"], 1))
        return self.dataset

    def _has_own_amount(self) -> bool:
        return not self.settings.keys().isdisjoint(AMOUNTS_OF_WORK)

    def _batches(self, passes: Any, steps: Any) -> ft.Dataset:
        """The batches of one call of `train` or `fold`."""
        is_one = type(passes) is int and passes == 1
        if steps is not None and not is_one:
            raise FedtypesValueError("give `passes` or `steps`, and not both")
        if steps is None and "steps" in self.settings:
            steps = passes * self.settings["steps"]
        if steps is not None:
            return self.dataset.repeat().take(steps)
        if "epochs" in self.settings:
            return self.dataset.repeat(passes * self.settings["epochs"])
        return self.dataset if is_one else self.dataset.repeat(passes)

    def _chosen(self, trainable: Names, frozen: Names) -> Any:
        """The names of the trainable weights, with `()` for each that is left out."""
        names = self.model.weight_names.trainable
        if trainable is None and frozen is None:
            return names
        chosen = set(ft.tree_leaves(names) if trainable is None else self.model.match_weights(trainable))
        chosen -= set(() if frozen is None else self.model.match_weights(frozen))
        if chosen.isdisjoint(ft.tree_leaves(names)):
            hint = f"the model's trainable weights are {ft.tree_leaves(names)}"
            raise FedtypesValueError("no weight is left to train", hint=hint)
        return ft.tree_map(lambda name: name if name in chosen else (), names)

    def _fold(self, on_batch: OnBatch, state: Any) -> tuple[LocalResult, Any]:
        def advance(carried: Any, batch: Any) -> Any:
            weights, metrics, state, index = carried
            state, trainable, output = on_batch(state, weights, batch, ft.ops.random.fold_in(self.key, index))
            weights = ModelWeights(trainable, output.non_trainable)
            return weights, trees.add(metrics, output.metrics), state, index + 1

        first = self.weights, self.model.zero_metrics(), state, np.int32(0)
        weights, metrics, state, _ = self.dataset.reduce(first, advance)
        return LocalResult(weights, metrics), state


def key_of_next_pass(key: Any) -> Any:
    """`key` itself for the first pass that is traced with it, and a new one for each later pass."""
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
