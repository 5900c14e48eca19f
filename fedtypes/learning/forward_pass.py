"""What an extra loss sees of the pass that it adds to."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.checks import look_up
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.learning.weights import ModelWeights


class ForwardPass:
    """What an `extra_loss` gets: one batch on its way through the model. Gradients flow through all of it."""

    def __init__(self, predictions: Any, mask: Array | None, inputs: Mapping[str, Any], last: str) -> None:
        self._predictions, self._mask, self._inputs, self._last = predictions, mask, inputs, last

    @property
    def predictions(self) -> Any:
        """What the model's loss compares with the labels."""
        return self._predictions

    @property
    def mask(self) -> Array | None:
        """The mask of the predictions, if they have one."""
        return self._mask

    def features(self, layer: str | None = None) -> Any:
        """The input of the layer of that name, by default of the model's `last_layer`."""
        if not self._inputs:
            hint = "call `ft.learning.record_features(layer, x)` in its forward pass"
            raise FedtypesValueError("the model does not tell its features", hint=hint)
        if layer is None:
            layer = self._last if self._last in self._inputs else list(self._inputs)[-1]
        return look_up(self._inputs, layer, "layer")


@attrs.frozen
class HiddenPass(ForwardPass):
    """The pass of a model that runs in its own framework, where no gradient of ours can follow it."""

    _reason: str

    def _refusal(self, what: str) -> FedtypesValueError:
        return FedtypesValueError(f"only a converted model gives its {what}, and {self._reason}")

    @property
    def predictions(self) -> Any:
        raise self._refusal("predictions to an extra loss")

    @property
    def mask(self) -> Array | None:
        raise self._refusal("mask to an extra loss")

    def features(self, layer: str | None = None) -> Any:
        raise self._refusal("features")


ExtraLoss = Callable[[ModelWeights, Any, ForwardPass], Any]


def extra_term(extra_loss: ExtraLoss, weights: ModelWeights, batch: Any, forward: ForwardPass) -> Array:
    """The value of `extra_loss`, which must be one float."""
    term = extra_loss(weights, batch, forward)
    found = None if term is None else ft.type_from_tensors(term)
    if not isinstance(found, ft.TensorType) or found.shape != () or found.dtype.kind != "f":
        raise FedtypesTypeError(
            f"`extra_loss` must return one float, found {found}", hint="take the mean over the batch"
        )
    return term
