"""One party's machine learning: models, layers, losses, metrics and optimizers."""

from fedtypes.learning import layers, losses, metrics, optimizers
from fedtypes.learning.model import BatchOutput, ForwardOutput, Model, weights_type_from_model
from fedtypes.learning.sequential import from_layers
from fedtypes.learning.weights import ModelWeights

__all__ = [
    "BatchOutput",
    "ForwardOutput",
    "Model",
    "ModelWeights",
    "from_layers",
    "layers",
    "losses",
    "metrics",
    "optimizers",
    "weights_type_from_model",
]
