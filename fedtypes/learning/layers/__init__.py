"""Layers, with the names, arguments and weight layouts that Keras gives them."""

from fedtypes.learning.layers.attention import MultiHeadAttention
from fedtypes.learning.layers.augmentation import Permute, RandomCrop, RandomFlip, ZeroPadding2D
from fedtypes.learning.layers.base import Layer, LayerOutput
from fedtypes.learning.layers.basic import Activation, Dense, Dropout, Embedding, Flatten, Reshape, Softmax
from fedtypes.learning.layers.composite import Composite
from fedtypes.learning.layers.containers import Residual, Sequential
from fedtypes.learning.layers.convolution import Conv1D, Conv2D, DepthwiseConv2D
from fedtypes.learning.layers.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    RMSNormalization,
)
from fedtypes.learning.layers.pooling import (
    AveragePooling2D,
    AvgPool2D,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    MaxPool2D,
    MaxPooling2D,
)
from fedtypes.learning.layers.recurrent import GRU, LSTM
from fedtypes.learning.layers.scaling import Normalization, Rescaling

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "AveragePooling2D",
    "AvgPool2D",
    "BatchNormalization",
    "Composite",
    "Conv1D",
    "Conv2D",
    "Dense",
    "DepthwiseConv2D",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GroupNormalization",
    "Layer",
    "LayerNormalization",
    "LayerOutput",
    "MaxPool2D",
    "MaxPooling2D",
    "MultiHeadAttention",
    "Normalization",
    "Permute",
    "RMSNormalization",
    "RandomCrop",
    "RandomFlip",
    "Rescaling",
    "Reshape",
    "Residual",
    "Sequential",
    "Softmax",
    "ZeroPadding2D",
]
