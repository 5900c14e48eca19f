"""Models of other frameworks: converted to native operations, or else run as opaque nodes."""

import abc
import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph.builder import note
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.graph.nodes import Graph
from fedtypes.core.heap import trim_heap
from fedtypes.core.language.opaque.computations import opaque_computation
from fedtypes.core.shared import same_bits
from fedtypes.core.tensor.array import Array
from fedtypes.learning import labels
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.forward_pass import ExtraLoss, ForwardPass, HiddenPass, extra_term
from fedtypes.learning.frameworks import counterparts
from fedtypes.learning.frameworks.source import NativeForward, Source, Unconvertible
from fedtypes.learning.frameworks.trials import check_conversion, try_out
from fedtypes.learning.model import BatchOutput, ForwardOutput, Model, key_or_default
from fedtypes.learning.outputs import Kind, kind_of_values
from fedtypes.learning.weights import ModelWeights, conform


class FrameworkModel(Model, abc.ABC):
    """A model from Keras or PyTorch. Its weights keep the names and layouts that they have there.

    Attributes:
        converted: Whether it runs on native kernels, and not in its own framework.
        description: Which of the two happened, and why.
    """

    converted: bool
    description: str

    def __init__(self, source: Source, input_type: Any, loss: Any, metrics: Sequence[Any]) -> None:
        self._source = source
        loss, metrics = counterparts.of_loss(loss), counterparts.of_metrics(metrics)
        super().__init__(source.weights, input_type, self._on_batch, loss, metrics, weight_names=source.names)
        source.weights = self.initial_weights  # One copy serves both.
        self.description = "; ".join([self.description, *source.notes])

    @abc.abstractmethod
    def _on_batch(self, weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        """The forward pass."""

    def write_weights(self, weights: ModelWeights, target: Any = None) -> None:
        """Assigns `weights`, by name, to the model that this one came from, or to a `target` like it."""
        self._source.write(self.weights_by_name(weights), target)


class _ConvertedModel(FrameworkModel):
    converted = True

    def __init__(self, source: Source, native: NativeForward, *args: Any) -> None:
        self._native, self.description = native, f"{source.title} was converted to native kernels"
        super().__init__(source, *args)

    def _on_batch(self, weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        note(self.description)
        return self._native(weights, self._layout.inputs(batch), training, key)


class _OpaqueModel(FrameworkModel):
    """Its nodes take all weights, and give back only those that a pass can change."""

    converted = False

    def __init__(self, source: Source, output_type: Any, sample: Any, reason: str, *args: Any) -> None:
        self.description = f"{source.title} was not converted: {reason}"
        self._sample = sample
        self._unchanged = _unchanged_by_training(source, sample)
        changing = [() if same else type_ for same, type_ in zip(self._unchanged, output_type.non_trainable)]
        self._output_type: Any = ft.to_type(
            ForwardOutput(*output_type)._replace(non_trainable=tuple(changing))
        )
        super().__init__(source, *args)

    def _output_kind(self, forward: Graph) -> Kind | None:
        output, _ = self._source.run(self._source.weights, self._sample, False, 0)
        return kind_of_values(np.asarray(output.predictions))

    def _as_node(
        self, run: Callable[..., Any], gradients_type: Any, weights: ModelWeights, *args: Any
    ) -> tuple[ForwardOutput, Any]:
        """Calls `run(weights, *args)`, which gives what `Source.run` does, from an opaque node."""
        unchanged, names = self._unchanged, self._source.names.non_trainable

        @functools.wraps(run)
        def function(weights: ModelWeights, *args: Any) -> Any:
            output, gradients = run(weights, *args)
            changes = map(_change, unchanged, names, weights.non_trainable, output.non_trainable)
            return output._replace(non_trainable=tuple(changes)), gradients

        node = opaque_computation(
            function,
            ft.type_from_tensors((weights, *args)),
            True,
            ft.to_type((self._output_type, gradients_type)),
            kind=self._source.kind,
            reason=self.description,
            writes_arguments=False,
        )
        output, gradients = node(weights, *args)
        both = zip(unchanged, weights.non_trainable, output.non_trainable)
        return output._replace(
            non_trainable=tuple(old if same else new for same, old, new in both)
        ), gradients

    def _on_batch(self, weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        source = self._source

        def forward(weights: ModelWeights, x: Any, key: int) -> Any:
            return source.run(weights, x, training, key)

        return self._as_node(forward, (), weights, self._layout.inputs(batch), key)[0]

    @functools.cached_property
    def _cotangent(self) -> ft.Computation:
        """The gradient of the loss for the predictions. The framework's backward pass starts from it."""

        def cotangent(predictions: Any, mask: Array, y: Any) -> Any:
            return ft.grad(lambda p: labels.ratio(*self._scorer.sums(y, p, mask, "loss")["loss"]))(
                predictions
            )

        output, y_type = self._output_type, ft.to_type(tuple(self._layout.target_types))
        computation: ft.Computation = ft.numpy_computation(cotangent, output.predictions, output.mask, y_type)
        return computation

    def _watched(
        self, weights: ModelWeights, batch: Any, training: bool, key: Array
    ) -> tuple[ForwardOutput, ForwardPass]:
        return self._run(weights, batch, training, key), HiddenPass(self.description)

    def loss_and_gradients(
        self, weights: ModelWeights, batch: Any, *, key: Array = None, extra_loss: ExtraLoss | None = None
    ) -> tuple[BatchOutput, Any]:
        source, graph = self._source, self._cotangent._graph

        def loss_and_gradients(weights: ModelWeights, x: Any, y: Any, key: int) -> Any:
            def cotangent(predictions: Any, mask: np.ndarray | None) -> Any:
                return tree_like(predictions, evaluate(graph, ft.tree_leaves((predictions, mask, y))))

            return source.run(weights, x, True, key, cotangent)

        weights, batch = conform(weights, self.initial_weights), self._layout.conform(batch)
        gradients_type = ft.type_from_tensors(self.initial_weights.trainable)
        x, y = self._layout.inputs(batch), tuple(self._layout.targets(batch))
        output, gradients = self._as_node(
            loss_and_gradients, gradients_type, weights, x, y, key_or_default(key)
        )
        if extra_loss is not None:

            def term(trainable: Any) -> Array:
                current = ModelWeights(trainable, weights.non_trainable)
                return extra_term(extra_loss, current, batch, HiddenPass(self.description))

            gradients = trees.add(gradients, ft.grad(term)(weights.trainable))
        return self._score(output, batch), gradients


def _unchanged_by_training(source: Source, x: Any) -> list[bool]:
    """For each non-trainable weight, whether a training pass gives back the very array that it got."""
    before = source.weights.non_trainable
    if before:
        with contextlib.suppress(Exception):  # A model that only predicts can still be evaluated.
            after = source.run(source.weights, x, True, 0)[0].non_trainable
            return list(map(operator.is_, before, after))
    return [False] * len(before)


def _change(is_frozen: bool, name: str, old: np.ndarray, new: np.ndarray) -> Any:
    """The new value of a non-trainable weight, or `()` for a frozen one, which must have none."""
    if is_frozen and new is not old and not same_bits(np.asarray(old), np.asarray(new)):
        raise FedtypesValueError(
            f"the model changed its weight {name}, which a trial batch had left alone",
            hint="hold what a pass updates in a buffer, and not in a frozen parameter",
        )
    return () if is_frozen else new


def adopt(
    source: Source, input_type: Any, loss: Any, metrics: Sequence[Any], device: Any, convert: bool
) -> FrameworkModel:
    """The converted model, if there is one that agrees with its source, and otherwise the opaque one."""
    x_type = BatchLayout.of(input_type).x_type
    output_type, sample = try_out(source, x_type)
    try:
        if not convert:
            raise Unconvertible("`convert` is False")
        native = source.convert(x_type)
        check_conversion(source, native, x_type, sample)
    except Unconvertible as reason:
        if device is not None:
            source.place(device)
        return _OpaqueModel(source, output_type, sample, reason.message, input_type, loss, metrics)
    source.release()
    trim_heap()
    return _ConvertedModel(source, native, input_type, loss, metrics)
