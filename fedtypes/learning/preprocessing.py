"""Puts layers that have no weights, such as those of augmentation, in front of any model."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import fedtypes as ft
from fedtypes.core.checks import check_function
from fedtypes.core.containers import build, describe, fields_of
from fedtypes.core.errors import FedtypesTypeError, FedtypesWarning
from fedtypes.core.tensor.array import Array
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.forward_pass import ExtraLoss, ForwardPass
from fedtypes.learning.layers import Layer, Sequential
from fedtypes.learning.layers.nesting import by_path
from fedtypes.learning.model import BatchOutput, ForwardOutput, Model, key_or_default
from fedtypes.learning.weights import ModelWeights


def with_preprocessing(layers: Sequence[Layer], input_type: Any, make_model: Callable[[Any], Model]) -> Model:
    """A model whose inputs pass through `layers` first, inside its compiled step.

    Args:
        layers: Layers without weights, such as `Rescaling` and `RandomCrop`.
        input_type: The type of a batch as the data has it.
        make_model: Makes the model proper from the type of a preprocessed batch. The result has that
            model's weights, under their names, and holds it as its attribute `model`.
    """
    check_function("make_model", make_model, "a batch's type")
    return _Preprocessed(Sequential(layers), BatchLayout.of(input_type), make_model)


class _Preprocessed(Model):
    def __init__(self, stack: Sequential, layout: BatchLayout, make_model: Callable[[Any], Model]) -> None:
        self._stack, self._layout = stack, layout
        self._no_weights = stack.initialize(key_or_default(None), layout.x_type)
        if names := list(by_path(self._no_weights)):
            raise FedtypesTypeError(
                f"preprocessing can have no weights, found {names[0]}", hint="put that layer into the model"
            )
        prepare = ft.numpy_computation(lambda batch: self._prepared(batch, False, None)[0], layout.type)
        self.model = model = make_model(prepare.type_signature.result)
        if not isinstance(model, Model):
            raise FedtypesTypeError(f"`make_model` must give a Model, found {describe(model)}")
        with warnings.catch_warnings(action="ignore", category=FedtypesWarning):  # The model has given them.
            super().__init__(
                model.initial_weights,
                layout.type,
                self._on_batch,
                model.loss,
                model.metrics,
                weight_names=model.weight_names,
            )
        self.last_layer, self._scorer = model.last_layer, model._scorer

    def _prepared(self, batch: Any, training: bool, key: Array) -> tuple[Any, Array]:
        """The batch that the model gets, and a key for it that the layers have not used."""
        own, model_key = ft.ops.random.split(key_or_default(key))
        layout, fields = self._layout, [value for _, value in fields_of(batch) or []]
        fields[layout.x] = self._stack(self._no_weights, fields[layout.x], training=training, key=own)
        return build(layout.type._container, layout.type._names, fields), model_key

    def _on_batch(self, weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        batch, key = self._prepared(batch, training, key)
        return self.model._run(weights, batch, training, key)

    def _watched(
        self, weights: ModelWeights, batch: Any, training: bool, key: Array
    ) -> tuple[ForwardOutput, ForwardPass]:
        batch, key = self._prepared(batch, training, key)
        return self.model._watched(weights, batch, training, key)

    def loss_and_gradients(
        self, weights: ModelWeights, batch: Any, *, key: Array = None, extra_loss: ExtraLoss | None = None
    ) -> tuple[BatchOutput, Any]:
        raw = self._layout.conform(batch)
        batch, key = self._prepared(raw, True, key)
        if extra_loss is None:
            return self.model.loss_and_gradients(weights, batch, key=key)
        # An extra loss may give its batch to this model again, so it must get the raw one.
        return self.model.loss_and_gradients(
            weights, batch, key=key, extra_loss=lambda current, _, forward: extra_loss(current, raw, forward)
        )

    def summary(self) -> None:
        self.model.summary()
