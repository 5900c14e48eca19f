"""What the ready-made models share."""

from collections.abc import Sequence
from typing import Any

from fedtypes.learning.layers import Layer
from fedtypes.learning.losses import Loss, SparseCategoricalCrossentropy
from fedtypes.learning.metrics import Metric, SparseCategoricalAccuracy
from fedtypes.learning.model import Model
from fedtypes.learning.scoring import LossFunction
from fedtypes.learning.sequential import from_layers

OptionalLoss = Loss | LossFunction | None
OptionalMetrics = Sequence[Metric] | None


def classifier(
    layers: Sequence[Layer], input_type: Any, loss: OptionalLoss, metrics: OptionalMetrics, seed: int
) -> Model:
    """A model whose layers give logits. The default metric goes with the default loss."""
    if loss is None:
        loss = SparseCategoricalCrossentropy(from_logits=True)
        metrics = [SparseCategoricalAccuracy()] if metrics is None else metrics
    return from_layers(layers, input_type, loss, metrics or (), seed=seed)
