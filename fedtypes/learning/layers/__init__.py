"""Layers, with the names, arguments and weight layouts that Keras gives them."""

from fedtypes.learning.layers.base import Layer, LayerOutput
from fedtypes.learning.layers.basic import Activation, Dense, Dropout, Embedding, Flatten, Reshape
from fedtypes.learning.layers.convolution import AveragePooling2D, Conv2D, GlobalAveragePooling2D, MaxPool2D
from fedtypes.learning.layers.normalization import BatchNormalization, GroupNormalization, LayerNormalization
from fedtypes.learning.layers.recurrent import GRU, LSTM

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "AveragePooling2D",
    "BatchNormalization",
    "Conv2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAveragePooling2D",
    "GroupNormalization",
    "Layer",
    "LayerNormalization",
    "LayerOutput",
    "MaxPool2D",
    "Reshape",
]
