"""Classifiers of images."""

import functools
import math
from collections.abc import Callable
from typing import Any

from fedtypes.core.checks import check_integer, look_up
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.learning import layers
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.layers.base import Layer, tensor_type
from fedtypes.learning.model import Model
from fedtypes.learning.models.classifier import OptionalLoss, OptionalMetrics, classifier

# By depth, the filters of each stage, and the blocks in a stage.
_RESNETS = {18: ((64, 128, 256, 512), 2), 20: ((16, 32, 64), 3)}


def _as_images(input_type: Any) -> list[Layer]:
    """The layers that give a grey image its axes."""
    type_ = tensor_type(BatchLayout.of(input_type).x_type)
    match (type_.shape or ())[1:]:
        case (_, _, _):
            return []
        case (int(rows), int(columns)):
            return [layers.Reshape((rows, columns, 1))]
        case (int(pixels),) if math.isqrt(pixels) ** 2 == pixels:
            return [layers.Reshape((math.isqrt(pixels), -1, 1))]
    raise FedtypesTypeError(
        f"expected [rows, columns, channels], [rows, columns] or a square number of pixels: found {type_}",
        Code.SHAPE,
    )


def cnn(
    input_type: Any,
    num_classes: int,
    *,
    loss: OptionalLoss = None,
    metrics: OptionalMetrics = None,
    seed: int = 0,
) -> Model:
    """The CNN of McMahan et al. (2017): 5×5 convolutions of 32 and 64 filters, each pooled, and 512 units.

    Images are `[rows, columns, channels]`. Grey ones may lack the channels, and square ones be flat.
    """
    stack = _as_images(input_type)
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 5, padding="same", activation="relu"), layers.MaxPool2D()]
    stack += [
        layers.Flatten(),
        layers.Dense(512, "relu"),
        layers.Dense(check_integer("num_classes", num_classes, 1)),
    ]
    return classifier(stack, input_type, loss, metrics, seed)


def resnet(
    input_type: Any,
    num_classes: int,
    *,
    depth: int = 18,
    norm: str = "batch",
    groups: int = 2,
    stem: str = "cifar",
    loss: OptionalLoss = None,
    metrics: OptionalMetrics = None,
    seed: int = 0,
) -> Model:
    """A residual network (He et al. 2016), with a 1×1 convolution on each shortcut that changes the shape.

    Args:
        input_type: The type of a batch, whose images are as `cnn` takes them.
        num_classes: The number of logits.
        depth: 18, for stages of 64 to 512 filters, or 20, for stages of 16 to 64.
        norm: `"batch"`, or `"group"`, which has no statistics that differ between clients.
        groups: The number of groups of a group norm.
        stem: `"cifar"` starts with a 3×3 convolution. `"imagenet"` starts with a 7×7 one and a pooling, each
            of which halves the image.
        loss: By default the cross-entropy with integer labels.
        metrics: With that loss, by default the accuracy.
        seed: Decides the initial weights.
    """
    if check_integer("depth", depth) not in _RESNETS:
        raise FedtypesValueError(f"`depth` must be {' or '.join(map(str, _RESNETS))}, found {depth}")
    norms: dict[str, Callable[[], Layer]] = {
        "batch": functools.partial(layers.BatchNormalization, momentum=0.9, epsilon=1e-5),
        "group": functools.partial(layers.GroupNormalization, groups, epsilon=1e-5),
    }
    make_norm, (widths, blocks) = look_up(norms, norm, "norm"), _RESNETS[depth]
    relu = layers.Activation("relu")

    def unit(filters: int, size: int, strides: int = 1) -> list[Layer]:
        conv = layers.Conv2D(filters, size, strides, "same", use_bias=False, kernel_initializer="he_normal")
        return [conv, make_norm()]

    def block(filters: int, strides: int) -> Layer:
        shortcut = unit(filters, 1, strides) if strides > 1 else []
        return layers.Residual([*unit(filters, 3, strides), relu, *unit(filters, 3)], shortcut, "relu")

    stems = {
        "cifar": [*unit(widths[0], 3), relu],
        "imagenet": [*unit(widths[0], 7, 2), relu, layers.MaxPool2D(3, 2, "same")],
    }
    stack = [*_as_images(input_type), *look_up(stems, stem, "stem")]
    for stage, filters in enumerate(widths):
        stack += [block(filters, 2 if stage and not index else 1) for index in range(blocks)]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(check_integer("num_classes", num_classes, 1))]
    return classifier(stack, input_type, loss, metrics, seed)
