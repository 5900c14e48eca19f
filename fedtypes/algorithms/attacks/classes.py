"""How a classifier's batches and predictions hold their classes, for attacks that change labels."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.learning import Model, losses, weights_type_from_model


@attrs.frozen
class Classes:
    """The classes of a model, which has one output for each, or a single output for two."""

    model: Model
    outputs: int
    is_one_hot: bool

    @staticmethod
    def of(model: Model) -> "Classes":
        """Raises unless the model is a classifier with one label for each example or step."""
        layout, loss = model._layout, model.loss
        predict = ft.numpy_computation(model.predict, weights_type_from_model(model), layout.x_type)
        y, scores = layout.y_type, predict.type_signature.result
        if isinstance(y, ft.TensorType) and isinstance(scores, ft.TensorType) and y.shape and scores.shape:
            outputs = scores.shape[-1] if len(scores.shape) > 1 else 1
            steps = tuple(scores.shape[1:-1])
            if outputs and isinstance(loss, losses.CategoricalCrossentropy):
                return Classes(model, outputs, is_one_hot=True)
            is_regression = isinstance(loss, losses.MeanSquaredError | losses.MeanAbsoluteError)
            are_classes = y.dtype.kind in "iub" or isinstance(loss, losses.BinaryCrossentropy)
            if outputs and are_classes and not is_regression and tuple(y.shape[1:]) in (steps, (*steps, 1)):
                return Classes(model, outputs, is_one_hot=False)
        raise FedtypesTypeError(
            f"this attack needs a classifier with one class for each example, found the labels {y}, "
            f"the predictions {scores} and the loss {loss!r}",
            hint="for another task, subclass `Attack` and define `poison`",
        )

    @property
    def count(self) -> int:
        """The number of classes."""
        return max(self.outputs, 2)

    def check(self, name: str, label: int) -> None:
        """Raises unless the model has the class `label`."""
        if label >= self.count:
            raise FedtypesValueError(
                f"`{name}` must be one of the model's {self.count} classes, found {label}"
            )

    def labels(self, batch: Any) -> tuple[Any, Any]:
        """The classes in a batch, and which of them are real, and not marks of what the loss ignores."""
        y = self.model._layout.targets(batch)[0]
        classes = np.argmax(y, axis=-1) if self.is_one_hot else np.rint(y) if y.dtype.kind == "f" else y
        classes, loss = classes.astype(np.int64), self.model.loss
        ignored = getattr(loss, "ignore_class", getattr(loss, "ignore_index", None))
        return classes, (classes >= 0) & (classes != (-1 if ignored is None else ignored))

    def relabelled(self, batch: Any, new_classes: Callable[[Any], Any]) -> Any:
        """`batch` with `new_classes(classes)` for labels."""
        layout = self.model._layout
        y, (old, is_real) = layout.targets(batch)[0], self.labels(batch)
        new = np.where(is_real, new_classes(old), old)
        if self.is_one_hot:
            y = np.where((new == old)[..., None], y, ft.ops.one_hot(new, self.outputs, y.dtype))
        else:
            y = np.where(new == old, y, new.astype(y.dtype))
        return layout.replaced(batch, layout.y, y)

    def predicted(self, scores: Any) -> Any:
        """The class that each row of predictions stands for."""
        if self.outputs > 1:
            return np.argmax(scores, axis=-1)
        return (scores > (0 if getattr(self.model.loss, "from_logits", False) else 0.5)).astype(np.int64)
