"""Models of other frameworks: converted to native operations, or else run as opaque nodes."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.graph.builder import note
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.language.opaque import opaque_computation
from fedtypes.core.tensor.array import Array
from fedtypes.learning import labels
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.frameworks import counterparts
from fedtypes.learning.frameworks.source import NativeForward, Source, Unconvertible
from fedtypes.learning.frameworks.trials import check_conversion, try_out
from fedtypes.learning.model import BatchOutput, ForwardOutput, Model, key_or_default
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
    converted = False

    def __init__(self, source: Source, output_type: Any, reason: str, *args: Any) -> None:
        self._output_type, self.description = output_type, f"{source.title} was not converted: {reason}"
        super().__init__(source, *args)

    def _as_node(self, function: Callable[..., Any], returns: Any, *args: Any) -> Any:
        """Calls `function` from an opaque node."""
        parameter = ft.type_from_tensors(args)
        kind, reason = self._source.kind, self.description
        return opaque_computation(function, parameter, True, ft.to_type(returns), kind=kind, reason=reason)(
            *args
        )

    def _on_batch(self, weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        source = self._source

        def forward(weights: ModelWeights, x: Any, key: int) -> ForwardOutput:
            return source.run(weights, x, training, key)[0]

        output: ForwardOutput = self._as_node(
            forward, self._output_type, weights, self._layout.inputs(batch), key
        )
        return output

    @functools.cached_property
    def _cotangent(self) -> ft.Computation:
        """The gradient of the loss for the predictions. The framework's backward pass starts from it."""

        def cotangent(predictions: Array, mask: Array, y: Any) -> Array:
            return ft.grad(lambda p: labels.ratio(*self._loss_sums(y, p, mask)))(predictions)

        output, y_type = self._output_type, self._layout.y_type
        computation: ft.Computation = ft.numpy_computation(cotangent, output.predictions, output.mask, y_type)
        return computation

    def loss_and_gradients(
        self, weights: ModelWeights, batch: Any, *, key: Array = None
    ) -> tuple[BatchOutput, Any]:
        source, graph = self._source, self._cotangent._graph

        def loss_and_gradients(weights: ModelWeights, x: Any, y: Any, key: int) -> Any:
            def cotangent(predictions: np.ndarray, mask: np.ndarray | None) -> Any:
                return evaluate(graph, ft.tree_leaves((predictions, mask, y)))[0]

            return source.run(weights, x, True, key, cotangent)

        weights, batch = conform(weights, self.initial_weights), self._layout.conform(batch)
        returns = (self._output_type, ft.type_from_tensors(self.initial_weights.trainable))
        x, y = self._layout.inputs(batch), self._layout.labels(batch)
        output, gradients = self._as_node(loss_and_gradients, returns, weights, x, y, key_or_default(key))
        return self._score(output, batch), gradients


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
        return _OpaqueModel(source, output_type, reason.message, input_type, loss, metrics)
    return _ConvertedModel(source, native, input_type, loss, metrics)
