"""Models from Keras and PyTorch. A framework is imported only when one of its models is."""

from collections.abc import Sequence
from typing import Any

from fedtypes.core.extras import require
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.frameworks.model import FrameworkModel, adopt


def from_keras_model(
    model: Any,
    input_type: Any,
    loss: Any,
    metrics: Sequence[Any] = (),
    *,
    device: str | None = None,
    convert: bool = True,
) -> FrameworkModel:
    """A model that starts from the present weights of a Keras 3 model, and never changes them.

    Args:
        model: Converted to native kernels if fedtypes has all its layers. Otherwise Keras runs it.
        input_type: The type of a batch.
        loss: One of fedtypes, or one of Keras that has a counterpart there.
        metrics: Likewise.
        device: Where Keras runs a model that is not converted, such as "gpu:0".
        convert: If False, Keras runs the model in any case.
    """
    require("keras", "keras")
    from fedtypes.learning.frameworks.keras.source import KerasSource

    source = KerasSource(model, BatchLayout.of(input_type).x_type)
    return adopt(source, input_type, loss, metrics, device, convert)


def from_torch_module(
    module: Any,
    input_type: Any,
    loss: Any,
    metrics: Sequence[Any] = (),
    *,
    device: Any = None,
    convert: bool = True,
) -> FrameworkModel:
    """A model that starts from the present weights of a PyTorch module, and never changes them.

    Args:
        module: Converted to native kernels if `torch.export` can trace it, and fedtypes has all its
            operators. Otherwise PyTorch runs a copy of it. A result with `logits` stands for those.
        input_type: The type of a batch.
        loss: One of fedtypes or of PyTorch, or a function in PyTorch of the predictions and the labels.
        metrics: Metrics of fedtypes.
        device: Where PyTorch runs a module that is not converted, such as "cuda". By default the CPU.
        convert: If False, PyTorch runs the module in any case.
    """
    require("torch", "torch")
    from fedtypes.learning.frameworks.torch.losses import is_built_in, of_loss
    from fedtypes.learning.frameworks.torch.source import TorchSource

    source = TorchSource(module, allow_structs=not is_built_in(loss))
    return adopt(source, input_type, of_loss(loss, source, input_type), metrics, device, convert)
