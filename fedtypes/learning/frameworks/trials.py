"""Runs a model of another framework on made-up inputs: to learn its types, and to check its conversion."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import Code, FedtypesError
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.language.arguments import from_leaves
from fedtypes.core.language.probing import probe_result, with_size
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.primitives.elementwise import THREEFRY
from fedtypes.core.types.leaves import map_type, replace_leaves, tensor_types
from fedtypes.learning.frameworks.source import NativeForward, Source, Unconvertible
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights

# For unknown dimensions. The large ones serve images of unknown size, which pooling must not use up.
_SIZES = (3, 5, 32, 48)
# Relative errors. Rounding can move a value across the kink of a ReLU, so gradients get more room, and so do
# large inputs, whose errors a model may magnify.
_OUTPUT_TOLERANCE, _LARGE_INPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 1e-2, 2e-2
# The ranges of large inputs, of which the first is taken that the dtype holds and the model accepts.
_FLOAT_RANGES = ((-50, 50), (0, 50), (0, 1))
_INTEGER_RANGES = ((-(2**16), 2**16), (0, 2**14), (0, 255), (0, 15), (0, 4))


def made_up(type_: ft.Type) -> Any:
    """Arrays of a type whose sizes are known. Integers are 0 or 1, which any vocabulary has."""
    rng = np.random.default_rng(0)

    def draw(leaf: Any) -> np.ndarray:
        values = rng.uniform(-1, 1, leaf.shape)
        return np.asarray(values if leaf.dtype.kind == "f" else values > -0.5, leaf.dtype)

    return map_type(draw, type_)


def try_out(source: Source, x_type: ft.Type) -> tuple[Any, Any]:
    """The type of the model's `ForwardOutput`, and inputs that it is known to accept."""
    accepted = []

    def result_for(concrete: ft.Type) -> Any:
        x = made_up(concrete)
        output, _ = source.run(source.weights, x, False, 0)
        accepted.append(x)
        return ft.type_from_tensors(output)

    return probe_result(source.title, result_for, x_type, _SIZES), accepted[0]


def first_accepted(source: Source, x_type: ft.Type) -> Any:
    """The inputs that `try_out` gives, for a model that has passed it."""
    samples = (made_up(with_size(x_type, size)) for size in _SIZES)
    return next(x for x in samples if _output_of(source, source.weights, x, False) is not None)


def check_conversion(source: Source, native: NativeForward, x_type: ft.Type, x: Any) -> None:
    """Raises `Unconvertible` unless both give the same outputs, statistics, penalties and gradients.

    Gradients are compared for `x`, in training. The rest is compared in both modes, also for other sizes, for
    one row, and for large values. This catches what a framework's graph does not show.
    """
    with source.without_randomness():
        weights = _without_zeros(source.weights)
        inference, training = (_Trial.of(source, native, weights, x_type, mode) for mode in (False, True))
        inference.compare(x)
        _Trial.of(source, native, weights, x_type, True, with_gradients=True).compare(x)
        for other in (_enlarged(inference, _other_size(inference, x_type, x)), _first_row(x, x_type)):
            training.compare(other, _LARGE_INPUT_TOLERANCE)
        inference.compare(_first_row(x, x_type))


def check_forward(source: Source, native: NativeForward, x_type: ft.Type, x: Any) -> None:
    """Compares the forward passes for `x` in both modes, as far as the model accepts it."""
    with source.without_randomness():
        weights = _without_zeros(source.weights)
        for training in (False, True):
            if _output_of(source, weights, x, training) is not None:
                _Trial.of(source, native, weights, x_type, training).compare(x)


def is_random(source: Source, native: NativeForward, x_type: ft.Type) -> bool:
    """Whether a training pass draws random numbers."""
    return _Trial.of(source, native, source.weights, x_type, True).is_random


@attrs.frozen(eq=False)
class _Trial:
    """A model and its conversion, traced in one mode."""

    source: Source
    weights: ModelWeights
    training: bool
    with_gradients: bool
    step: Any

    @staticmethod
    def of(
        source: Source,
        native: NativeForward,
        weights: ModelWeights,
        x_type: ft.Type,
        training: bool,
        with_gradients: bool = False,
    ) -> "_Trial":
        def step(weights: ModelWeights, x: Any, key: Array) -> tuple[ForwardOutput, Any]:
            def objective(trainable: Any) -> tuple[Array, ForwardOutput]:
                output = native(ModelWeights(trainable, weights.non_trainable), x, training, key)
                terms = [
                    np.sum(p * _direction(p))
                    for p in ft.tree_leaves(output.predictions)
                    if p.dtype.kind == "f"
                ]
                return sum(terms, np.float32(0) if output.penalty is None else output.penalty), output

            if not with_gradients:
                return native(weights, x, training, key), ()
            gradients, output = ft.grad(objective, has_aux=True)(weights.trainable)
            return output, gradients

        try:
            traced = ft.numpy_computation(step, ft.type_from_tensors(weights), x_type, np.uint64)
        except FedtypesError as error:
            raise Unconvertible(error.message) from error
        return _Trial(source, weights, training, with_gradients, traced)

    @property
    def is_random(self) -> bool:
        return any(node.op is THREEFRY for node in self.step._graph.nodes)

    def compare(self, x: Any, tolerance: float = _OUTPUT_TOLERANCE) -> bool:
        """Raises if the two differ. Otherwise says whether the model accepts `x` and gives finite numbers."""
        if self.is_random:
            return False  # The two would draw different numbers.
        if self.with_gradients:
            expected, expected_gradients = self.source.run(
                self.weights, x, self.training, 0, lambda predictions, _: ft.tree_map(_direction, predictions)
            )
        elif (output := _output_of(self.source, self.weights, x, self.training)) is not None:
            expected, expected_gradients = output, ()
        else:
            return False
        is_finite = all(np.isfinite(leaf).all() for leaf in ft.tree_leaves(expected.predictions))
        if tolerance == _LARGE_INPUT_TOLERANCE and not is_finite:
            return False
        shapes = ", ".join(str(ft.type_from_tensors(leaf)) for leaf in ft.tree_leaves(x))
        try:
            leaves = evaluate(self.step._graph, ft.tree_leaves((self.weights, x, np.zeros((), np.uint64))))
        except FedtypesError as error:
            if error.code is Code.INDEX and tolerance == _LARGE_INPUT_TOLERANCE:
                return False  # JAX lets a token out of range pass.
            raise Unconvertible(
                f"a conversion failed on a trial batch of {shapes}: {error.message}"
            ) from error
        found, gradients = from_leaves(self.step.type_signature.result, leaves)
        for what, ours, theirs, room in (
            ("mask", found.mask, expected.mask, 0),
            ("predictions", found.predictions, expected.predictions, tolerance),
            ("non-trainable weights", found.non_trainable, expected.non_trainable, tolerance),
            ("penalties", _penalty(found), _penalty(expected), tolerance),
            ("gradients", gradients, expected_gradients, _GRADIENT_TOLERANCE),
        ):
            if not _agree(ours, theirs, room):
                raise Unconvertible(f"a conversion gave other {what} on a trial batch of {shapes}")
        return is_finite


def _output_of(source: Source, weights: ModelWeights, x: Any, training: bool) -> ForwardOutput | None:
    with contextlib.suppress(Exception):  # The other framework's, of any class.
        return source.run(weights, x, training, 0)[0]
    return None


def _penalty(output: ForwardOutput) -> np.ndarray:
    return np.asarray(0 if output.penalty is None else output.penalty, np.float64)


def _without_zeros(weights: ModelWeights) -> ModelWeights:
    """Puts noise into trainable arrays of zeros, such as LoRA's, which would hide all that they multiply."""
    rng = np.random.default_rng(0)

    def filled(array: np.ndarray) -> np.ndarray:
        return array if array.any() else np.asarray(rng.uniform(-0.02, 0.02, array.shape), array.dtype)

    return ModelWeights(ft.tree_map(filled, weights.trainable), weights.non_trainable)


def _first_row(x: Any, x_type: ft.Type) -> Any:
    batched = [(leaf.shape or (0,))[0] is None for leaf in tensor_types(x_type)]
    return tree_like(x, (leaf[:1] if is_open else leaf for leaf, is_open in zip(ft.tree_leaves(x), batched)))


def _other_size(trial: _Trial, x_type: ft.Type, x: Any) -> Any:
    """Inputs of four rows whose other unknown sizes differ from those of `x`, or failing that `x`."""
    four_rows = replace_leaves(_with_four_rows, x_type)
    samples = (made_up(with_size(four_rows, size)) for size in _SIZES if size > len(ft.tree_leaves(x)[0]))
    return next((other for other in samples if _output_of(trial.source, trial.weights, other, False)), x)


def _with_four_rows(leaf: Any) -> ft.Type:
    return ft.TensorType(leaf.dtype, [4, *leaf.shape[1:]]) if leaf.shape[:1] == (None,) else leaf


def _enlarged(trial: _Trial, x: Any) -> Any:
    """`x` with each array in turn as large as the model accepts it. Every step is compared."""
    leaves, is_compared = ft.tree_leaves(x), False
    for i, leaf in enumerate(leaves):
        for large in _large_values(leaf):
            if trial.compare(tree_like(x, [*leaves[:i], large, *leaves[i + 1 :]]), _LARGE_INPUT_TOLERANCE):
                leaves[i], is_compared = large, True
                break
    if not is_compared:
        trial.compare(x)
    return tree_like(x, leaves)


def _large_values(like: np.ndarray) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    if like.dtype.kind == "f":
        yield from (rng.uniform(*bounds, like.shape).astype(like.dtype) for bounds in _FLOAT_RANGES)
    elif like.dtype.kind in "iu":
        info = np.iinfo(like.dtype)
        for low, high in _INTEGER_RANGES:
            yield rng.integers(max(low, info.min), min(high, info.max), like.shape, like.dtype, endpoint=True)


def _direction(predictions: Array) -> Array:
    """A cotangent whose elements all differ, so that no symmetry of the model cancels it."""
    count = ft.ops.arange(predictions.size).astype(np.float32)
    return np.cos(count).reshape(predictions.shape).astype(predictions.dtype)


def _agree(found: Any, wanted: Any, tolerance: float) -> bool:
    if ft.type_from_tensors(found) != ft.type_from_tensors(wanted):
        return False
    pairs = zip(ft.tree_leaves(found), ft.tree_leaves(wanted))
    norms = [_norms(a, b) for a, b in pairs if a is not b]
    # An array that should be zeros holds only rounding, so the largest array sets a floor.
    floor = 0.01 * max((size for _, size in norms), default=0)
    return all(error <= tolerance * (size + floor) for error, size in norms)


def _norms(found: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """Those of the error and of `wanted`, over the elements for which that is finite."""
    is_finite = np.isfinite(wanted)
    a, b = (np.where(is_finite, array, 0).astype(np.float64) for array in (found, wanted))
    is_alike = np.array_equal(np.isinf(found), np.isinf(wanted))
    return float(np.linalg.norm(a - b)) if is_alike else np.inf, float(np.linalg.norm(b))
