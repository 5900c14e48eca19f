"""The models that papers on federated learning train.

Each gives logits. The default loss is their cross-entropy with integer labels, and the metric accuracy.
"""

from fedtypes.learning.models.images import cnn, resnet
from fedtypes.learning.models.text import shakespeare_lstm, transformer

__all__ = ["cnn", "resnet", "shakespeare_lstm", "transformer"]
