"""Attacks that teach the model to give one class whenever an input shows a trigger."""

import math
from collections.abc import Callable
from typing import Any, Self

import attrs
import numpy as np
from attrs.validators import optional

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.attacks.attack import Attack, CohortAttack
from fedtypes.algorithms.attacks.classes import Classes
from fedtypes.core.checks import check_function, integer_in, number_in
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.learning import Model, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer

_CHANNELS = (1, 3, 4)


@attrs.frozen
class Backdoor(Attack):
    """Stamps a trigger on a part of each batch, and trains on that part with the label `target`.

    Attributes:
        poison_fraction: The part of each batch, rounded up.
        boost: A factor on the update.
        patch_size: The side of the trigger, a square in the lower right corner. Images have their channels
            last, first or not at all, or are square and flattened.
        patch_value: Its pixels. By default white: 255 for uint8, and 1 for floats.
        trigger_fn: In place of that patch, a function that stamps a batch of inputs.
    """

    target: int = attrs.field(validator=integer_in(0))
    poison_fraction: float = attrs.field(default=0.5, validator=number_in("(0, 1]"))
    boost: float = attrs.field(default=1.0, validator=number_in("(0, inf)"), kw_only=True)
    patch_size: int = attrs.field(default=3, validator=integer_in(1), kw_only=True)
    patch_value: float | None = attrs.field(
        default=None, validator=optional(number_in("(-inf, inf)")), kw_only=True
    )
    trigger_fn: Callable[[Any], Any] | None = attrs.field(
        default=None, validator=optional(lambda _, field, x: check_function(field.name, x, "x")), kw_only=True
    )

    def stamp(self, x: Any) -> Any:
        """A batch of inputs, each with the trigger."""
        if self.trigger_fn is not None:
            return self.trigger_fn(x)
        found = ft.type_from_tensors(x)
        patch = _patch(found, int(self.patch_size))
        if x.dtype != np.uint8:
            return np.where(patch, x.dtype.type(1 if self.patch_value is None else self.patch_value), x)
        if self.patch_value not in (None, *range(256)):
            raise FedtypesValueError(f"`patch_value` must fit a uint8 pixel, found {self.patch_value}")
        return np.where(patch, np.uint8(255 if self.patch_value is None else self.patch_value), x)

    def poison(self, model: Model, batch: Any) -> Any:
        classes, layout = self._classes(model), model._layout

        def in_part(new: Any, old: Any) -> Any:
            rows = ft.ops.arange(old.shape[0])
            # In floating point 0.07 * 100 is just above 7.
            is_poisoned = rows < np.float64(self.poison_fraction) * old.shape[0] - 1e-9
            return np.where(np.expand_dims(is_poisoned, tuple(range(1, old.ndim))), new, old)

        x = layout.inputs(batch)
        stamped = layout.replaced(batch, layout.x, ft.tree_map(in_part, self.stamp(x), x))
        return classes.relabelled(stamped, lambda y: in_part(self.target, y))

    def forge(self, update: Any, key: Any) -> Any:
        return trees.scale(update, self.boost)

    def build_success_rate(self, model: Model) -> ft.Computation:
        """`(<model_weights=W,dataset=B*> -> float32)`: the share of the examples of other classes that the
        model gives the target once they are stamped. It is NaN if there are none.
        """
        classes = self._classes(model)

        def success_rate(model_weights: Any, dataset: Any) -> Any:
            def count(counts: Any, batch: Any) -> Any:
                scores = model.predict(model_weights, self.stamp(model._layout.inputs(batch)))
                labels, is_real = classes.labels(batch)
                is_other = np.ravel(is_real & (labels != self.target))
                is_fooled = is_other & np.ravel(classes.predicted(scores) == self.target)
                return counts[0] + np.sum(is_fooled), counts[1] + np.sum(is_other)

            fooled, others = dataset.reduce((np.int64(0), np.int64(0)), count)
            return np.where(others > 0, fooled / np.maximum(others, 1), np.nan).astype(np.float32)

        types = weights_type_from_model(model), ft.SequenceType(model.input_type)
        computation: ft.Computation = ft.numpy_computation(success_rate, *types)
        return computation

    def _classes(self, model: Model) -> Classes:
        classes = Classes.of(model)
        classes.check("target", self.target)
        return classes


@attrs.frozen
class ModelReplacement(Backdoor, CohortAttack):
    """A `Backdoor` whose update is scaled so that it survives the mean (Bagdasaryan et al. 2020).

    An attacker with the share `p` of the cohort's weight divides its update by `p`, by the server's rate
    and by the round's number of attackers. That rate is read off the server's optimizer, unless you give it.
    A rule with a server step of its own, such as FedDyn, goes on to scale the result as it does any mean.
    """

    server_learning_rate: float | None = attrs.field(
        default=None, validator=optional(number_in("(0, inf)")), kw_only=True
    )

    def _against(self, server_optimizer: Optimizer) -> Self:
        rate = self.server_learning_rate or getattr(server_optimizer, "learning_rate", None)
        return attrs.evolve(self, server_learning_rate=rate)

    def _forge_together(self, update: Any, weight: Any, is_hostile: Any) -> tuple[Any, dict[str, Any]]:
        if (rate := self.server_learning_rate) is None:
            message = "model replacement cannot tell the server's rate under this algorithm"
            raise FedtypesValueError(message, hint="give it as `server_learning_rate`")

        def count(weight: Any, is_hostile: Any) -> Any:
            return weight, ((weight > 0) & is_hostile).astype(np.int32)

        def send(update: Any, weight: Any, is_hostile: Any, cohort: Any) -> Any:
            total_weight, attackers = cohort
            factor = ft.ops.divide_no_nan(total_weight, weight * attackers.astype(weight.dtype) * float(rate))
            return trees.scale(update, np.where(is_hostile, factor, 1))

        cohort = ft.federated_sum(ft.federated_map(count, (weight, is_hostile)))
        return ft.federated_map(send, (update, weight, is_hostile, ft.federated_broadcast(cohort))), {}


def _patch(images: ft.Type, size: int) -> np.ndarray:
    """Which entries of one image the patch covers."""
    is_pixels = isinstance(images, ft.TensorType) and (images.dtype.kind == "f" or images.dtype == np.uint8)
    shape: Any = images.shape[1:] if is_pixels else ()
    match shape if None not in shape else ():
        case (int(pixels),) if math.isqrt(pixels) ** 2 == pixels:
            return _corner(math.isqrt(pixels), math.isqrt(pixels), size).ravel()
        case (height, width):
            return _corner(height, width, size)
        case (height, width, channels) if channels in _CHANNELS:
            return _corner(height, width, size)[:, :, None]
        case (channels, height, width) if channels in _CHANNELS:
            return _corner(height, width, size)
    raise FedtypesTypeError(
        f"a patch needs images of floats or uint8, found the inputs {images}",
        hint="give a `trigger_fn` that stamps a batch of these inputs",
    )


def _corner(height: int, width: int, size: int) -> np.ndarray:
    if size >= min(height, width):
        raise FedtypesValueError(
            f"`patch_size` must be smaller than the {height}×{width} images, found {size}"
        )
    corner = np.zeros((height, width), bool)
    corner[-size:, -size:] = True
    return corner
