"""One party's machine learning: models, layers, losses, metrics and optimizers."""

import sys

from fedtypes.learning import keras_hints, layers, losses, metrics, models, optimizers
from fedtypes.learning.features import record_features
from fedtypes.learning.forward_pass import ForwardPass
from fedtypes.learning.frameworks import from_keras_model, from_torch_module
from fedtypes.learning.frameworks.model import FrameworkModel
from fedtypes.learning.model import BatchOutput, ForwardOutput, Model, weights_type_from_model
from fedtypes.learning.preprocessing import with_preprocessing
from fedtypes.learning.sequential import from_layers
from fedtypes.learning.weights import ModelWeights

__all__ = [
    "BatchOutput",
    "ForwardOutput",
    "ForwardPass",
    "FrameworkModel",
    "Model",
    "ModelWeights",
    "from_keras_model",
    "from_layers",
    "from_torch_module",
    "layers",
    "losses",
    "metrics",
    "models",
    "optimizers",
    "record_features",
    "weights_type_from_model",
    "with_preprocessing",
]

keras_hints.add_hints(sys.modules[__name__])
