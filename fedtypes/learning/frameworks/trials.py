"""Runs a model of another framework on made-up inputs: to learn its types, and to check its conversion."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.errors import FedtypesError
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.language.arguments import from_leaves
from fedtypes.core.language.probing import probe_result
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.primitives.elementwise import THREEFRY
from fedtypes.core.types.leaves import map_type
from fedtypes.learning.frameworks.source import NativeForward, Source, Unconvertible
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights

# For unknown dimensions. The large ones serve images of unknown size, which pooling must not use up.
_SIZES = (3, 5, 32, 48)
# Relative errors. Rounding can move a value across the kink of a ReLU, so gradients get more room.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 2e-2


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


def check_conversion(source: Source, native: NativeForward, x_type: ft.Type, x: Any) -> None:
    """Raises `Unconvertible` unless both give the same outputs, statistics and gradients for `x`.

    This catches what a framework's graph does not show, such as a write through a view or a custom gradient.
    """
    for training in (False, True):
        step = _trace(native, source.weights, x_type, training)
        if any(node.op is THREEFRY for node in step._graph.nodes):
            continue  # The two draw different random numbers.
        leaves = ft.tree_leaves((source.weights, x, np.zeros((), np.uint64)))
        output, gradients = from_leaves(step.type_signature.result, evaluate(step._graph, leaves))
        expected, expected_gradients = source.run(source.weights, x, training, 0, lambda p, _: _direction(p))
        for what, found, wanted, tolerance in (
            ("mask", output.mask, expected.mask, 0),
            ("predictions", output.predictions, expected.predictions, _OUTPUT_TOLERANCE),
            ("non-trainable weights", output.non_trainable, expected.non_trainable, _OUTPUT_TOLERANCE),
            ("gradients", gradients, expected_gradients, _GRADIENT_TOLERANCE),
        ):
            if not _agree(found, wanted, tolerance):
                raise Unconvertible(f"a conversion gave other {what} on a trial batch")


def _direction(predictions: Array) -> Array:
    """A cotangent whose elements all differ, so that no symmetry of the model cancels it."""
    count = ft.ops.arange(predictions.size).astype(np.float32)
    return np.cos(count).reshape(predictions.shape).astype(predictions.dtype)


def _trace(native: NativeForward, weights: ModelWeights, x_type: ft.Type, training: bool) -> Any:
    def step(weights: ModelWeights, x: Any, key: Array) -> tuple[ForwardOutput, Any]:
        def objective(trainable: Any) -> tuple[Array, ForwardOutput]:
            output = native(ModelWeights(trainable, weights.non_trainable), x, training, key)
            return np.sum(output.predictions * _direction(output.predictions)), output

        gradients, output = ft.grad(objective, has_aux=True)(weights.trainable)
        return output, gradients

    try:
        return ft.numpy_computation(step, ft.type_from_tensors(weights), x_type, np.uint64)
    except FedtypesError as error:
        raise Unconvertible(error.message) from error


def _agree(found: Any, wanted: Any, tolerance: float) -> bool:
    if ft.type_from_tensors(found) != ft.type_from_tensors(wanted):
        return False
    pairs = [
        (np.nan_to_num(a).astype(np.float64), np.nan_to_num(b).astype(np.float64))
        for a, b in zip(ft.tree_leaves(found), ft.tree_leaves(wanted))
    ]
    # An array that should be zeros holds only rounding, so the largest array sets a floor.
    floor = 0.01 * max((float(np.linalg.norm(b)) for _, b in pairs), default=0)
    return all(np.linalg.norm(a - b) <= tolerance * (np.linalg.norm(b) + floor) for a, b in pairs)
