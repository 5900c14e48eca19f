"""Optimizers, for clients and for the server. They are pure, and work on traced and on ordinary arrays.

Each takes a `clip_norm`, to which it first scales down a larger L2 norm of all gradients together.
"""

import abc
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_instance, check_number, number_in
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import dims_of
from fedtypes.core.types.leaves import map_type
from fedtypes.learning import validation
from fedtypes.learning.labels import with_shape
from fedtypes.learning.schedules import cosine_schedule, step_schedule, warmup_schedule

__all__ = [
    "Optimizer",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
    "cosine_schedule",
    "schedule_learning_rate",
    "step_schedule",
    "warmup_schedule",
]


class Optimizer(abc.ABC):
    """Two pure functions over an explicit state."""

    @abc.abstractmethod
    def initialize(self, weights_type: Any) -> Any:
        """The first state, for weights of that type."""

    @abc.abstractmethod
    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        """The state and the weights after one step."""

    def with_learning_rate(self, learning_rate: Array) -> "Optimizer":
        """The same optimizer at another rate, which may be traced. Only schedules need it."""
        raise FedtypesTypeError(
            f"the rate of {type(self).__name__} cannot be changed", hint="define `with_learning_rate` on it"
        )


def check_optimizer(name: str, value: Any) -> None:
    """Raises unless `value` has an optimizer's two methods."""
    if isinstance(value, type) or not all(hasattr(value, method) for method in ("initialize", "next")):
        hint = "pass the optimizer itself, as in `optimizers.build_sgdm(0.1)`"
        raise FedtypesTypeError(f"`{name}` must be an optimizer, found {value!r}", hint=hint)


def _filled(weights_type: Any, value: float) -> Any:
    def fill(leaf: Any) -> Array:
        if not isinstance(leaf, ft.TensorType) or leaf.shape is None or None in leaf.shape:
            raise FedtypesTypeError(f"an optimizer's weights must be tensors of known shape, found {leaf}")
        return ft.ops.full(leaf.shape, value, leaf.dtype)

    return map_type(fill, ft.to_type(weights_type))


def _like(weight: Array, gradient: Array) -> Array:
    if weight.dtype.kind != "f":
        raise FedtypesTypeError(f"an optimizer's weights must be floats, found {weight.dtype}")
    gradient = ft.ops.asarray(gradient, weight.dtype)
    return with_shape(gradient, dims_of(weight), "a gradient must have the shape of its weight")


def _check_rate(_: Any, field: Any, rate: Any) -> None:
    if not (isinstance(rate, TracedArray) and rate.ndim == 0):
        check_number(field.name, rate, "[0, inf)")


@attrs.frozen(eq=False)
class _Descent(Optimizer):
    """Subtracts the learning rate times a direction."""

    learning_rate: Array = attrs.field(converter=validation.to_python, validator=_check_rate)
    clip_norm: float | None = attrs.field(
        default=None,
        kw_only=True,
        converter=validation.to_python,
        validator=attrs.validators.optional(number_in("(0, inf)")),
    )

    @abc.abstractmethod
    def _direction(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        """The next state, and the direction."""

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        weights = ft.tree_map(ft.ops.asarray, weights)
        gradients = ft.tree_map(_like, weights, gradients)
        if self.clip_norm is not None:
            gradients, _ = ft.ops.clip_by_global_norm(gradients, self.clip_norm)
        state, direction = self._direction(state, weights, gradients)
        return state, ft.tree_map(
            lambda w, d: w - ft.ops.asarray(self.learning_rate, w.dtype) * d, weights, direction
        )

    def with_learning_rate(self, learning_rate: Array) -> Optimizer:
        return attrs.evolve(self, learning_rate=learning_rate)


def _decayed(direction: Any, weights: Any, weight_decay: float | None) -> Any:
    if weight_decay is None:
        return direction
    return ft.tree_map(lambda d, w: d + weight_decay * w, direction, weights)


def _root(squares: Array) -> Array:
    """`np.sqrt`, but flat at 0. Otherwise one dead unit would make a gradient through the training NaN."""
    return np.sqrt(np.maximum(squares, 0))


def _moving_average(decay: float, average: Array, value: Array) -> Array:
    return decay * average + (1 - decay) * value


@attrs.frozen(eq=False)
class _Sgdm(_Descent):
    momentum: float | None = validation.unit(None)
    weight_decay: float | None = validation.non_negative(None)
    nesterov: bool = False

    def initialize(self, weights_type: Any) -> Any:
        return () if self.momentum is None else {"accumulator": _filled(weights_type, 0)}

    def _direction(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        gradients = _decayed(gradients, weights, self.weight_decay)
        if self.momentum is None:
            return state, gradients
        m = ft.tree_map(lambda m, g: self.momentum * m + g, state["accumulator"], gradients)
        ahead = ft.tree_map(lambda m, g: self.momentum * m + g, m, gradients) if self.nesterov else m
        return {"accumulator": m}, ahead


@attrs.frozen(eq=False)
class _Adagrad(_Descent):
    initial_preconditioner_value: float = validation.non_negative()
    epsilon: float = validation.non_negative()

    def initialize(self, weights_type: Any) -> Any:
        return {"preconditioner": _filled(weights_type, self.initial_preconditioner_value)}

    def _direction(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        v = ft.tree_map(lambda v, g: v + g * g, state["preconditioner"], gradients)
        direction = ft.tree_map(lambda g, v: ft.ops.divide_no_nan(g, np.sqrt(v + self.epsilon)), gradients, v)
        return {"preconditioner": v}, direction


@attrs.frozen(eq=False)
class _RmsProp(_Descent):
    decay: float = validation.unit()
    epsilon: float = validation.non_negative()

    def initialize(self, weights_type: Any) -> Any:
        return {"preconditioner": _filled(weights_type, 0)}

    def _direction(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        v = ft.tree_map(
            lambda v, g: _moving_average(self.decay, v, g * g), state["preconditioner"], gradients
        )
        direction = ft.tree_map(lambda g, v: ft.ops.divide_no_nan(g, _root(v) + self.epsilon), gradients, v)
        return {"preconditioner": v}, direction


def _one_minus_power(base: float, exponent: Array) -> Array:
    """`1 - base**exponent`, which written so would lose most of its digits in float32."""
    return -np.expm1(exponent * (math.log(base) if base else -math.inf))


@attrs.frozen(eq=False)
class _Adam(_Descent):
    beta_1: float = validation.fraction()
    beta_2: float = validation.fraction()
    epsilon: float = validation.non_negative()
    weight_decay: float | None = validation.non_negative(None)
    initial_preconditioner_value: float = validation.non_negative(0.0)

    def initialize(self, weights_type: Any) -> Any:
        return {
            "step": np.int32(0),
            "accumulator": _filled(weights_type, 0),
            "preconditioner": _filled(weights_type, self.initial_preconditioner_value),
        }

    def _second_moment(self, v: Array, g: Array) -> Array:
        return _moving_average(self.beta_2, v, g * g)

    def _direction(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        step = state["step"] + 1
        m = ft.tree_map(lambda m, g: _moving_average(self.beta_1, m, g), state["accumulator"], gradients)
        v = ft.tree_map(self._second_moment, state["preconditioner"], gradients)
        t = ft.ops.asarray(step, np.result_type(np.float32, *(w.dtype for w in ft.tree_leaves(weights))))
        correction = np.sqrt(_one_minus_power(self.beta_2, t)) / _one_minus_power(self.beta_1, t)
        direction = ft.tree_map(
            lambda m, v: ft.ops.divide_no_nan(correction.astype(m.dtype) * m, _root(v) + self.epsilon), m, v
        )
        state = {"step": step, "accumulator": m, "preconditioner": v}
        return state, _decayed(direction, weights, self.weight_decay)


@attrs.frozen(eq=False)
class _Yogi(_Adam):
    def _second_moment(self, v: Array, g: Array) -> Array:
        square = g * g
        return v + (1 - self.beta_2) * np.sign(square - v) * square


@attrs.frozen(eq=False)
class _Scheduled(Optimizer):
    optimizer: Optimizer
    schedule_fn: Callable[[Array], Array]

    def initialize(self, weights_type: Any) -> Any:
        return {"round_num": np.int32(0), "optimizer": self.optimizer.initialize(weights_type)}

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        optimizer = self.optimizer.with_learning_rate(self.schedule_fn(state["round_num"]))
        inner, weights = optimizer.next(state["optimizer"], weights, gradients)
        return {"round_num": state["round_num"] + 1, "optimizer": inner}, weights


def build_sgdm(
    learning_rate: Array = 0.01,
    momentum: float | None = None,
    weight_decay: float | None = None,
    *,
    nesterov: bool = False,
    clip_norm: float | None = None,
) -> Optimizer:
    """Gradient descent. `weight_decay` times the weights joins the gradient, ahead of any momentum.

    With `nesterov` it steps along the gradient plus `momentum` times the new velocity, as PyTorch does.
    """
    check_instance("nesterov", nesterov, bool)
    if nesterov and momentum is None:
        raise FedtypesValueError("`nesterov` needs a `momentum`")
    return _Sgdm(learning_rate, momentum, weight_decay, nesterov, clip_norm=clip_norm)


def build_adagrad(
    learning_rate: Array,
    initial_preconditioner_value: float = 0.1,
    epsilon: float = 1e-7,
    *,
    clip_norm: float | None = None,
) -> Optimizer:
    """Adagrad (Duchi et al. 2011): divides by the root of the sum of all squared gradients."""
    return _Adagrad(learning_rate, initial_preconditioner_value, epsilon, clip_norm=clip_norm)


def build_rmsprop(
    learning_rate: Array, decay: float = 0.9, epsilon: float = 1e-7, *, clip_norm: float | None = None
) -> Optimizer:
    """RMSProp: divides by the root of a moving average of the squared gradients."""
    return _RmsProp(learning_rate, decay, epsilon, clip_norm=clip_norm)


def build_adam(
    learning_rate: Array,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    *,
    clip_norm: float | None = None,
) -> Optimizer:
    """Adam (Kingma and Ba 2015), with the bias correction applied to the rate."""
    return _Adam(learning_rate, beta_1, beta_2, epsilon, clip_norm=clip_norm)


def build_adamw(
    learning_rate: Array,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    weight_decay: float = 0.004,
    *,
    clip_norm: float | None = None,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""
    return _Adam(learning_rate, beta_1, beta_2, epsilon, weight_decay, clip_norm=clip_norm)


def build_yogi(
    learning_rate: Array,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
    initial_preconditioner_value: float = 1e-6,
    *,
    clip_norm: float | None = None,
) -> Optimizer:
    """Yogi (Zaheer et al. 2018): Adam whose second moment moves by additive steps."""
    return _Yogi(
        learning_rate, beta_1, beta_2, epsilon, None, initial_preconditioner_value, clip_norm=clip_norm
    )


def schedule_learning_rate(optimizer: Optimizer, schedule_fn: Callable[[Array], Array]) -> Optimizer:
    """`optimizer` at the rate `schedule_fn(step)`, where `step` is an int32 that counts its steps from 0.

    At the server a step is a round. On a client it is a batch, and the count starts again in each round.
    """
    if not hasattr(optimizer, "with_learning_rate") or not callable(schedule_fn):
        raise FedtypesTypeError(
            f"expected an optimizer and a function, found {optimizer!r} and {schedule_fn!r}"
        )
    return _Scheduled(optimizer, schedule_fn)
