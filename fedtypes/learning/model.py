"""A model: initial weights, and pure functions of weights and a batch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.core.containers import describe, tree_like
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.core.graph.nodes import Graph
from fedtypes.core.language.values import is_same
from fedtypes.core.tensor.array import Array
from fedtypes.core.types.leaves import map_type
from fedtypes.learning import labels, model_arguments
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.features import recording
from fedtypes.learning.forward_pass import ExtraLoss, ForwardPass, extra_term
from fedtypes.learning.losses import Loss
from fedtypes.learning.metrics import Metric
from fedtypes.learning.outputs import Kind, kind_of_graph
from fedtypes.learning.scoring import LossFunction, Scorer
from fedtypes.learning.summary import weights_table
from fedtypes.learning.weights import ModelWeights, by_name, conform, last_layer, matching


class ForwardOutput(NamedTuple):
    """What a forward pass gives.

    Attributes:
        predictions: What the loss and the metrics compare with the labels.
        mask: Booleans over the first axes of the predictions. False counts in neither loss nor metrics.
        non_trainable: The new non-trainable weights. None leaves them as they are.
        penalty: A scalar that is added to the batch's loss, such as a regularizer.
    """

    predictions: Any
    mask: Array | None = None
    non_trainable: Any = None
    penalty: Array | None = None


class BatchOutput(NamedTuple):
    """What a model makes of one batch.

    Attributes:
        loss: The batch's mean loss.
        num_examples: Its number of rows, as an int64.
        metrics: Unfinalized metrics by name: sums, to add up and give to `Model.finalize_metrics`.
        non_trainable: The non-trainable weights after the batch.
    """

    loss: Array
    num_examples: Array
    metrics: dict[str, Any]
    non_trainable: Any


class Model:
    """Initial weights, a forward pass, a loss and metrics. It is type-checked when it is made.

    Its methods are pure, and work on traced and on ordinary arrays.

    Args:
        initial_weights: A `ModelWeights`, or any other struct of arrays, which are then all trainable.
        input_type: The type of a batch: a struct of inputs `x`, labels `y`, `label` or `target`, and
            perhaps a `sample_weight`; or a pair.
        forward: `forward(weights, batch, *, training, key)` gives a `ForwardOutput`, or just the
            predictions. `weights` is a `ModelWeights`.
        loss: A `Loss`, or a function of labels and predictions that gives the loss of each example.
        metrics: What to report besides `loss` and `num_examples`.
        weight_names: A `ModelWeights` of names. By default a weight is named by its place in the struct.

    Attributes:
        last_layer: The name of the last layer that has trainable weights, which is the model's head. If
            the forward pass records no layers, as in a model that is not converted, the weights' order tells.
    """

    def __init__(
        self,
        initial_weights: Any,
        input_type: Any,
        forward: Callable[..., Any],
        loss: Loss | LossFunction,
        metrics: Sequence[Metric] = (),
        *,
        weight_names: ModelWeights | None = None,
    ) -> None:
        self.initial_weights = model_arguments.to_weights(initial_weights)
        self.weight_names = model_arguments.to_names(weight_names, self.initial_weights)
        self._layout = BatchLayout.of(input_type)
        self.input_type = self._layout.type
        self.loss, self.metrics = model_arguments.to_loss(loss), model_arguments.to_metrics(metrics)
        self._forward = model_arguments.to_forward(forward)
        with recording() as inputs:
            traced = self._traced_forward(training=False)
        self.last_layer = last_layer(list(inputs), ft.tree_leaves(self.weight_names.trainable))
        self._layout.warn_of_doubts()
        self._warn_of_unread_fields(traced._graph)
        predictions = traced.type_signature.result[0]
        kind = self._output_kind(traced._graph) if isinstance(predictions, ft.TensorType) else None
        self._scorer = Scorer.fit(self.loss, self.metrics, self._layout, predictions, kind)
        self._metrics_type = ft.numpy_computation(
            lambda weights, batch: self.evaluate(weights, batch).metrics,
            weights_type_from_model(self),
            self.input_type,
        ).type_signature.result

    def _traced_forward(self, *, training: bool) -> Any:
        def forward(weights: ModelWeights, batch: Any) -> Any:
            return tuple(map(_if_typed, self._run(weights, self._layout.conform(batch), training, None)))

        return ft.numpy_computation(forward, weights_type_from_model(self), self.input_type)

    def _output_kind(self, forward: Graph) -> Kind | None:
        trainable = forward.params[: len(ft.tree_leaves(self.initial_weights.trainable))]
        return kind_of_graph(forward, forward.outputs[0], trainable)

    def _warn_of_unread_fields(self, inference: Graph) -> None:
        if fields := self._layout.unread_by(inference):
            with contextlib.suppress(Exception):  # A model that only predicts can still be evaluated.
                in_training = self._layout.unread_by(self._traced_forward(training=True)._graph)
                fields = [name for name in fields if name in in_training]
        if fields:
            hint = "put inputs into `x`, call weights `sample_weight`, and leave out the rest"
            warn(f"the model never reads the batch's `{'`, `'.join(fields)}`", Code.UNUSED, hint=hint)

    @functools.cached_property
    def _frozen(self) -> ModelWeights:
        """For each weight, whether it is a non-trainable one that a training pass hands back as it is."""
        flags: ModelWeights = ft.tree_map(lambda _: False, self.initial_weights)

        def compare(weights: ModelWeights, batch: Any, key: Array) -> tuple[()]:
            nonlocal flags
            after = self.forward(weights, batch, training=True, key=key).non_trainable
            flags = ModelWeights(flags.trainable, ft.tree_map(is_same, weights.non_trainable, after))
            return ()

        if ft.tree_leaves(flags.non_trainable):
            with contextlib.suppress(Exception):  # A model that only predicts can still be evaluated.
                ft.numpy_computation(compare, weights_type_from_model(self), self.input_type, np.uint64)
        return flags

    @property
    def statistics(self) -> tuple[str, ...]:
        """The names of the non-trainable weights that training changes, such as running means."""
        return tuple(
            name
            for name, is_frozen in by_name(
                self.weight_names.non_trainable, self._frozen.non_trainable
            ).items()
            if not is_frozen
        )

    def forward(
        self, weights: ModelWeights, batch: Any, *, training: bool = False, key: Array = None
    ) -> ForwardOutput:
        """The predictions, their mask if any, and the new non-trainable weights."""
        return self._run(weights, self._layout.conform(batch), training, key)

    def _run(self, weights: ModelWeights, batch: Any, training: bool, key: Array) -> ForwardOutput:
        weights = conform(weights, self.initial_weights)
        output = self._forward(weights, batch, training=training, key=key_or_default(key))
        if output is None:
            raise FedtypesTypeError("the forward pass returned None", hint="return the predictions")
        if not isinstance(output, ForwardOutput):
            output = ForwardOutput(output)
        if output.non_trainable is None:
            return output._replace(non_trainable=weights.non_trainable)
        return output._replace(
            non_trainable=conform(output.non_trainable, self.initial_weights.non_trainable)
        )

    def labels(self, batch: Any) -> Any:
        """The field of a batch that holds its labels."""
        return self._layout.targets(self._layout.conform(batch))[0]

    def predict(self, weights: ModelWeights, x: Any) -> Any:
        """The predictions for a batch of inputs, in inference mode."""
        return self._run(weights, self._layout.unlabelled(x), False, None).predictions

    def features(self, weights: ModelWeights, batch: Any, layer: str | None = None) -> Any:
        """The input of the layer of that name, by default of the `last_layer`, in inference mode."""
        return self._watched(weights, self._layout.conform(batch), False, None)[1].features(layer)

    def _watched(
        self, weights: ModelWeights, batch: Any, training: bool, key: Array
    ) -> tuple[ForwardOutput, ForwardPass]:
        with recording() as inputs:
            output = self._run(weights, batch, training, key)
        return output, ForwardPass(output.predictions, output.mask, inputs, self.last_layer)

    def evaluate(
        self, weights: ModelWeights, batch: Any, *, training: bool = False, key: Array = None
    ) -> BatchOutput:
        """The loss and the metrics of one batch, by default in inference mode."""
        batch = self._layout.conform(batch)
        return self._score(self._run(weights, batch, training, key), batch)

    def loss_and_gradients(
        self, weights: ModelWeights, batch: Any, *, key: Array = None, extra_loss: ExtraLoss | None = None
    ) -> tuple[BatchOutput, Any]:
        """One batch in training mode, and the gradient of its loss for `weights.trainable`.

        `key` drives dropout and the like, so give each batch its own. `extra_loss(weights, batch, forward)`
        gives a scalar that counts in the gradient, and not in the output. `forward` is a `ForwardPass`.
        """
        weights = conform(weights, self.initial_weights)

        def objective(trainable: Any) -> tuple[Array, BatchOutput]:
            current = ModelWeights(trainable, weights.non_trainable)
            if extra_loss is None:
                output = self.evaluate(current, batch, training=True, key=key)
                return output.loss, output
            typed = self._layout.conform(batch)
            result, forward = self._watched(current, typed, True, key)
            output = self._score(result, typed)
            return output.loss + extra_term(extra_loss, current, typed, forward), output

        gradients, output = ft.grad(objective, has_aux=True)(weights.trainable)
        return output, gradients

    def _score(self, output: ForwardOutput, batch: Any) -> BatchOutput:
        """Compares the result of a forward pass with the labels of its batch."""
        sums = self._scorer.sums(self._layout.targets(batch), output.predictions, output.mask)
        total, size = sums["loss"]
        loss = labels.ratio(total, size)
        if output.penalty is not None:
            loss, total = loss + output.penalty, total + output.penalty * size.astype(total.dtype)
        rows = self._count_rows(batch)
        sums |= {"loss": labels.MeanSums(total, size), "num_examples": rows}
        return BatchOutput(loss, rows, sums, output.non_trainable)

    def _count_rows(self, batch: Any) -> Array:
        return labels.count_rows(self._layout.inputs(batch))

    def zero_metrics(self) -> dict[str, Any]:
        """The unfinalized metrics of no data, to which those of batches are added."""
        zeros: dict[str, Any] = map_type(_zeros, self._metrics_type)
        return zeros

    def finalize_metrics(self, sums: Any) -> dict[str, Any]:
        """`loss`, each metric and `num_examples`, from the total of unfinalized metrics."""
        finalized = {metric.name: metric.finalize(sums[metric.name]) for metric in self.metrics}
        return {"loss": labels.ratio(*sums["loss"]), **finalized, "num_examples": sums["num_examples"]}

    @functools.cached_property
    def federated_output_computation(self) -> ft.Computation:
        """From the clients' unfinalized metrics to the finalized metrics of their sum, at the server."""

        def federated_output(metrics: Any) -> Any:
            return ft.federated_map(self.finalize_metrics, ft.federated_sum(metrics))

        return ft.federated_computation(federated_output, ft.type_at_clients(self._metrics_type))

    def summary(self) -> None:
        """Prints a table of the model's weights, with their totals."""
        print(weights_table(self.weight_names, self.initial_weights))

    def match_weights(self, patterns: Iterable[str]) -> tuple[str, ...]:
        """The names of the weights that any pattern fits: a weight's name, a layer's name, or a glob."""
        return self._match_weights(patterns, "a choice of weights")

    def _match_weights(self, patterns: Iterable[str], what: str) -> tuple[str, ...]:
        return matching(ft.tree_leaves(self.weight_names), patterns, what)

    def weights_by_name(self, weights: ModelWeights) -> dict[str, Array]:
        """Each weight under its name, the trainable ones first."""
        return by_name(self.weight_names, conform(weights, self.initial_weights))

    def weights_from_names(self, named: Mapping[str, Array]) -> ModelWeights:
        """The inverse of `weights_by_name`."""
        names = ft.tree_leaves(self.weight_names)
        if set(named) != set(names):
            missing, unknown = sorted(set(names) - set(named)), sorted(set(named) - set(names))
            raise FedtypesValueError(
                f"the names do not match the model's: missing {missing}, unknown {unknown}"
            )
        ordered = conform(dict(named), self.weights_by_name(self.initial_weights))
        weights: ModelWeights = tree_like(self.initial_weights, ordered.values())
        return weights


def weights_type_from_model(model: Model) -> ft.StructType:
    """The type of the model's `ModelWeights`."""
    if not isinstance(model, Model):
        raise FedtypesTypeError(f"expected a Model, found {describe(model)}")
    weights_type: ft.StructType = ft.type_from_tensors(model.initial_weights)
    return weights_type


def key_or_default(key: Array) -> Array:
    """A caller that gives no key gets the same one every time."""
    return ft.ops.random.key(0 if key is None else key)


def _if_typed(value: Any) -> Any:
    """`value`, or `()` if it has no type: a loss of one's own may take any object for the predictions."""
    try:
        ft.type_from_tensors(value)
    except FedtypesTypeError:
        return ()
    return value


def _zeros(type_: Any) -> Array:
    return np.zeros(type_.shape, type_.dtype)[()]
