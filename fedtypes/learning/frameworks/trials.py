"""Runs a model of another framework on made-up inputs: to learn its types, and to check its conversion."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import Code, FedtypesError
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.language.arguments import from_leaves
from fedtypes.core.language.opaque.probing import probe_result
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.primitives.elementwise import THREEFRY
from fedtypes.learning.frameworks import samples
from fedtypes.learning.frameworks.source import NativeForward, Source, Unconvertible
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights

# For unknown dimensions. The large ones serve images of unknown size, which pooling must not use up.
SIZES = (3, 5, 32, 48)
_MORE_ROWS = 24
# Relative errors. Rounding can move a value across the kink of a ReLU, so gradients get more room, and so do
# large inputs, whose errors a model may magnify.
_OUTPUT_TOLERANCE, _LARGE_INPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 1e-2, 2e-2
# Some models magnify rounding: a pretrained ResNet's gradients differ by 5% between two of PyTorch's memory
# formats. Relative changes of these sizes in weights and inputs measure that, and add up to so much room.
_JITTERS, _MOST_NOISE = (1e-6, 3e-6, 1e-5), 0.2
_PART_ELEMENTS = 2**16  # Arrays are compared in float64, and in parts, so that this takes little memory.

_Parts = dict[str, Any]  # What a pass gives, by its name in a message.


class TrialRefused(Unconvertible):
    """A conversion raised an error for inputs that the model takes."""


def try_out(source: Source, x_type: ft.Type) -> tuple[Any, Any]:
    """The type of the model's `ForwardOutput`, and inputs that it is known to accept."""
    accepted = []

    def result_for(concrete: ft.Type) -> Any:
        x = samples.made_up(concrete)
        output, _ = source.run(source.weights, x, False, 0)
        accepted.append(x)
        return ft.type_from_tensors(output)

    return probe_result(source.title, result_for, x_type, SIZES), accepted[0]


def first_accepted(source: Source, inputs: Iterable[Any]) -> Any:
    """The first of the inputs on which the model runs, or None."""
    return next((x for x in inputs if _output_of(source, source.weights, x, False) is not None), None)


def check_conversion(source: Source, native: NativeForward, x_type: ft.Type, x: Any) -> None:
    """Raises `Unconvertible` unless both give the same outputs, statistics, penalties and gradients.

    Gradients are compared for `x`, in training. The rest is compared in both modes, also for other sizes, for
    one row, and for large values. This catches what a framework's graph does not show.
    """
    trial = Trial(source, native, x_type)
    rows = len(ft.tree_leaves(x)[0])
    try:
        trial.compare_gradients(x)
    except Unconvertible:
        # Batch norm over three values can magnify rounding beyond any tolerance. A real fault stays.
        more = first_accepted(source, [samples.made_up(samples.sized(x_type, _MORE_ROWS, lambda _: rows))])
        if more is None:
            raise
        trial.compare_gradients(more)
    trial.compare(x, modes=[False])
    trial.compare(samples.first_row(x, x_type))
    others = (samples.sized(x_type, 4, lambda _, n=n: n) for n in SIZES if n > rows)  # type: ignore[misc]
    other = first_accepted(source, map(samples.made_up, others))
    trial.compare_large(x if other is None else other)


@attrs.frozen(eq=False, slots=False)
class Trial:
    """Compares a model with its conversion. Inputs on which the model fails prove nothing, and pass."""

    source: Source
    native: NativeForward
    x_type: ft.Type

    @functools.cached_property
    def _weights(self) -> ModelWeights:
        return samples.without_zeros(self.source.weights)

    @functools.cached_property
    def _passes(self) -> dict[bool, Any]:
        with self.source.without_randomness():
            return {mode: self._trace(functools.partial(self._forward, mode)) for mode in (False, True)}

    def trace(self) -> None:
        """Raises if the conversion cannot be traced."""
        _ = self._passes

    def is_random(self) -> bool:
        """Whether a real training pass draws random numbers."""
        return _draws(self._trace(functools.partial(self._forward, True)))

    def compare(self, x: Any, modes: Iterable[bool] = (False, True), is_large: bool = False) -> bool:
        """Raises if the forward passes differ. Otherwise says whether there was anything to compare."""
        was_compared = False
        for training in modes:
            if _draws(self._passes[training]):
                continue  # The two would draw different numbers.
            run = functools.partial(self._expected, training)
            expected = run(self._weights, x)
            if expected is not None and (not is_large or _is_finite(expected["predictions"])):
                found = _parts(self._evaluate(self._passes[training], x), ())
                self._check(
                    found, expected, run, x, _LARGE_INPUT_TOLERANCE if is_large else _OUTPUT_TOLERANCE
                )
                was_compared = True
        return was_compared

    def compare_large(self, x: Any) -> None:
        """Compares with each array of `x` in turn made as large as the model accepts it."""
        leaves, is_enlarged = ft.tree_leaves(x), False
        for i, leaf in enumerate(leaves):
            for large in samples.large_values(leaf):
                if self._takes_large(tree_like(x, [*leaves[:i], large, *leaves[i + 1 :]])):
                    leaves[i], is_enlarged = large, True
                    break
        self.compare(tree_like(x, leaves), [True] if is_enlarged else [False, True], is_enlarged)

    def _takes_large(self, x: Any) -> bool:
        try:
            return self.compare(x, [False], is_large=True)
        except TrialRefused as refusal:
            if refusal.code is not Code.INDEX:
                raise
            return False  # JAX lets a token out of range pass.

    def compare_gradients(self, x: Any) -> None:
        """Raises if the training passes differ, forwards or backwards."""
        with self.source.without_randomness():
            step = self._trace(self._forward_and_backward)
        if not _draws(step):
            expected = self._expected_with_gradients(self._weights, x)
            found = _parts(*self._evaluate(step, x))
            self._check(found, expected, self._expected_with_gradients, x, _OUTPUT_TOLERANCE)

    def _expected(self, training: bool, weights: ModelWeights, x: Any) -> _Parts | None:
        with self.source.without_randomness():
            output = _output_of(self.source, weights, x, training)
        return None if output is None else _parts(output, ())

    def _expected_with_gradients(self, weights: ModelWeights, x: Any) -> _Parts:
        with self.source.without_randomness():
            return _parts(*self.source.run(weights, x, True, 0, lambda p, _: ft.tree_map(_direction, p)))

    def _check(
        self, found: _Parts, expected: _Parts, run: Callable[..., Any], x: Any, tolerance: float
    ) -> None:
        @functools.cache
        def jittered(amount: float) -> _Parts:
            trainable, other_x = samples.jittered((self._weights.trainable, x), amount)
            return run(ModelWeights(trainable, self._weights.non_trainable), other_x) or expected

        for what, wanted in expected.items():
            room = {"mask": 0, "gradients": _GRADIENT_TOLERANCE}.get(what, tolerance)
            references = (jittered(amount)[what] if amount else wanted for amount in (0, *_JITTERS))
            if not any(_agree(found[what], wanted, also_right, room) for also_right in references):
                raise Unconvertible(f"a conversion gave other {what} on {_batch(x)}")

    def _forward(self, training: bool, weights: ModelWeights, x: Any, key: Array) -> ForwardOutput:
        return self.native(weights, x, training, key)

    def _forward_and_backward(self, weights: ModelWeights, x: Any, key: Array) -> tuple[ForwardOutput, Any]:
        def objective(trainable: Any) -> tuple[Array, ForwardOutput]:
            output = self.native(ModelWeights(trainable, weights.non_trainable), x, True, key)
            floats = [p for p in ft.tree_leaves(output.predictions) if p.dtype.kind == "f"]
            penalty = ft.ops.zeros(()) if output.penalty is None else output.penalty
            return sum((np.sum(p * _direction(p)) for p in floats), penalty), output

        gradients, output = ft.grad(objective, has_aux=True)(weights.trainable)
        return output, gradients

    def _trace(self, function: Any) -> Any:
        types = ft.type_from_tensors(self._weights), self.x_type, np.uint64
        try:
            return ft.numpy_computation(lambda weights, x, key: function(weights, x, key), *types)
        except FedtypesError as error:
            raise Unconvertible(error.message) from error

    def _evaluate(self, step: Any, x: Any) -> Any:
        try:
            leaves = evaluate(step._graph, ft.tree_leaves((self._weights, x, np.zeros((), np.uint64))))
        except FedtypesError as error:
            raise TrialRefused(f"a conversion failed on {_batch(x)}: {error.message}", error.code) from error
        return from_leaves(step.type_signature.result, leaves)


def _draws(step: Any) -> bool:
    return any(node.op is THREEFRY for node in step._graph.nodes)


def _output_of(source: Source, weights: ModelWeights, x: Any, training: bool) -> ForwardOutput | None:
    with contextlib.suppress(Exception):  # The other framework's, of any class.
        return source.run(weights, x, training, 0)[0]
    return None


def _is_finite(struct: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in ft.tree_leaves(struct))


def _direction(predictions: Array) -> Array:
    """A cotangent whose elements all differ, so that no symmetry of the model cancels it."""
    count = ft.ops.arange(predictions.size).astype(np.float32)
    return np.cos(count).reshape(predictions.shape).astype(predictions.dtype)


def _batch(x: Any) -> str:
    return "a trial batch of " + ", ".join(str(ft.type_from_tensors(leaf)) for leaf in ft.tree_leaves(x))


def _parts(output: ForwardOutput, gradients: Any) -> _Parts:
    return {
        "mask": output.mask,
        "predictions": output.predictions,
        "non-trainable weights": output.non_trainable,
        "penalties": np.float64(0 if output.penalty is None else output.penalty),
        "gradients": gradients,
    }


def _agree(found: Any, wanted: Any, also_right: Any, tolerance: float) -> bool:
    """Whether `found` is within `tolerance` of `wanted`, or not much farther from it than `also_right` is."""
    if ft.type_from_tensors(found) != ft.type_from_tensors(wanted):
        return False
    norms = [
        (*_norms(a, b), 0 if c is b or b.dtype.kind != "f" else _norms(c, b)[0])
        for a, b, c in zip(*map(ft.tree_leaves, (found, wanted, also_right)))
        if a is not b
    ]
    # An array that should be zeros holds only rounding, so the largest array sets a floor.
    floor = 0.01 * max((size for _, size, _ in norms), default=0)
    return all(
        error <= tolerance * (size + floor) + min(3 * noise, _MOST_NOISE * (size + floor))
        for error, size, noise in norms
    )


def _norms(found: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """Those of the error and of `wanted`, over the elements for which that is finite."""
    found, wanted, error, size = np.ravel(found), np.ravel(wanted), 0.0, 0.0
    for start in range(0, wanted.size, _PART_ELEMENTS):
        a, b = (array[start : start + _PART_ELEMENTS].astype(np.float64) for array in (found, wanted))
        is_finite, is_alike = np.isfinite(b), np.array_equal(np.isinf(a), np.isinf(b))
        a, b = a[is_finite], b[is_finite]
        error = math.hypot(error, np.linalg.norm(a - b) if is_alike else np.inf)
        size = math.hypot(size, np.linalg.norm(b))
    return error, size
