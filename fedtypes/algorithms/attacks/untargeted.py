"""Attacks that only want the model to be worse."""

import math
from typing import Any, ClassVar

import attrs
import numpy as np
from attrs.validators import optional

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.attacks.attack import Attack, ColludingAttack
from fedtypes.algorithms.attacks.classes import Classes
from fedtypes.core.checks import integer_in, number_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model

_NEWTON_STEPS = 30  # Enough for any share of a cohort below 2**31 clients.


@attrs.frozen
class LabelFlip(Attack):
    """Trains on the label `num_classes - 1 - y`, or on the class `source` relabelled as `target`.

    By default `num_classes` is the number that the model predicts.
    """

    source: int | None = attrs.field(default=None, validator=optional(integer_in(0)))
    target: int | None = attrs.field(default=None, validator=optional(integer_in(0)))
    num_classes: int | None = attrs.field(default=None, validator=optional(integer_in(2)), kw_only=True)

    def __attrs_post_init__(self) -> None:
        pair = self.source, self.target
        if pair != (None, None) and (None in pair or self.source == self.target):
            raise FedtypesValueError(f"`source` and `target` must be two different classes, found {pair}")

    def poison(self, model: Model, batch: Any) -> Any:
        classes, source, target = Classes.of(model), self.source, self.target
        if source is None or target is None:
            last = int(self.num_classes or classes.count) - 1
            classes.check("num_classes - 1", last)
            return classes.relabelled(batch, lambda y: last - y)
        classes.check("source", source)
        classes.check("target", target)
        return classes.relabelled(batch, lambda y: np.where(y == source, target, y))


@attrs.frozen
class SignFlip(Attack):
    """Sends its own update, times `-scale`."""

    scale: float = attrs.field(default=1.0, validator=number_in("(0, inf)"))

    def forge(self, update: Any, key: Any) -> Any:
        return trees.scale(update, -self.scale)


@attrs.frozen
class GaussianNoise(Attack):
    """Sends noise of mean 0 in each entry."""

    stddev: float = attrs.field(default=1.0, validator=number_in("[0, inf)"))

    def forge(self, update: Any, key: Any) -> Any:
        def noise(x: Any, key: Any) -> Any:
            return (float(self.stddev) * ft.ops.random.normal(key, x.shape)).astype(x.dtype)

        return ft.tree_map(noise, update, trees.split_key(key, update))


@attrs.frozen
class InnerProductManipulation(ColludingAttack):
    """Sends the honest updates' mean, times `-epsilon` (Xie et al. 2019).

    That reverses a plain mean if `epsilon` is above the number of honest clients for each attacker.
    """

    epsilon: float = attrs.field(default=0.5, validator=number_in("(0, inf)"))

    def collude(self, total: Any, num_honest: Any, num_attackers: Any) -> Any:
        return trees.scale(total, -self.epsilon / num_honest)


@attrs.frozen
class ALittleIsEnough(ColludingAttack):
    """Sends the delta `m - z·s`, from the honest deltas' mean and standard deviation (Baruch et al. 2019).

    By default `z` is the paper's for each round's `n` clients and `f` attackers: `Φ⁻¹((n - f - k)/(n - f))`
    with `k = ⌊n/2 + 1⌋ - f`. For a single attacker that is about 0, and so hardly an attack.
    """

    z: float | None = attrs.field(default=None, validator=optional(number_in("(-inf, inf)")))
    _requirement: ClassVar[str] = "two honest clients, and without a `z` of your own no fewer than attackers"

    def observe(self, update: Any) -> Any:
        wide = ft.tree_map(lambda x: x.astype(np.float64), update)  # The variance is a difference of sums.
        return wide, ft.tree_map(np.square, wide)

    def _is_defined(self, num_honest: Any, num_attackers: Any) -> Any:
        return num_honest >= (np.maximum(num_attackers, 2) if self.z is None else 2)

    def collude(self, total: Any, num_honest: Any, num_attackers: Any) -> Any:
        z, count = self.z, num_honest + num_attackers
        if z is None:
            supporters = count // 2 + 1 - num_attackers
            z = _normal_quantile(np.clip((num_honest - supporters) / num_honest, 1e-9, 1 - 1e-9))

        def shifted(total: Any, squares: Any) -> Any:
            mean = total / num_honest
            variance = np.maximum(squares - total * mean, 0) / np.maximum(num_honest - 1, 1)
            return mean + z * np.sqrt(variance)  # An update is the negated delta.

        return ft.tree_map(shifted, *total)


def _normal_quantile(probability: Any) -> Any:
    """`Φ⁻¹` by Newton's method, which from 0 never overshoots."""

    def improve(z: Any, _: Any) -> Any:
        excess = (1 + ft.ops.erf(z / math.sqrt(2))) / 2 - probability
        return z - excess * math.sqrt(2 * math.pi) * np.exp(z * z / 2), ()

    return ft.ops.scan(improve, np.float64(0), length=_NEWTON_STEPS)[0]
