"""What fedtypes needs from a model of another framework."""

import abc
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

import fedtypes as ft
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights

# From the predictions and their mask to the gradient of the loss for the predictions.
Cotangent = Callable[[Any, np.ndarray | None], Any]
# A forward pass in fedtypes' own operations, from weights, inputs, `training` and a key.
NativeForward = Callable[[ModelWeights, Any, bool, Array], ForwardOutput]

# The frameworks keep random generators, modes and tracers in global state, so devices take turns.
FRAMEWORK_LOCK = threading.RLock()


class Unconvertible(FedtypesTypeError):
    """Says why a model has to run in its own framework."""


class Source(abc.ABC):
    """A model of another framework.

    Attributes:
        kind: The framework's module.
        title: What to call the model in a sentence.
        weights: Its weights at the start, as two tuples.
        names: The framework's names for them.
        notes: What else the model's description should say.
    """

    kind: ClassVar[str]
    title: str
    weights: ModelWeights
    names: ModelWeights
    notes: tuple[str, ...] = ()

    @abc.abstractmethod
    def run(
        self, weights: ModelWeights, x: Any, training: bool, key: int, cotangent: Cotangent | None = None
    ) -> tuple[ForwardOutput, tuple[np.ndarray, ...]]:
        """A forward pass on ordinary arrays and, given a `cotangent`, the gradients of loss plus penalty.

        The result depends on the arguments alone, and any thread may call it.
        """

    @abc.abstractmethod
    def convert(self, x_type: ft.Type) -> NativeForward:
        """The forward pass in native operations. This, or tracing that, may raise `Unconvertible`."""

    def without_randomness(self) -> contextlib.AbstractContextManager[None]:
        """A context in which `run` and a conversion draw no random numbers, so that they can be compared."""
        return contextlib.nullcontext()

    def release(self) -> None:  # noqa: B027 (a source may have nothing to free)
        """Frees what only `run` and `convert` need, once a conversion has taken their place."""

    @abc.abstractmethod
    def place(self, device: Any) -> None:
        """Makes `run` use `device`, or raises if it is not there."""

    @abc.abstractmethod
    def write(self, named: Mapping[str, np.ndarray], target: Any) -> None:
        """Assigns weights by name to `target`, or if that is None to the user's own model."""


def check_same_weights(named: Mapping[str, Any], targets: Mapping[str, Any]) -> None:
    """Raises unless both have the same names and shapes, so that a write changes all or nothing."""
    given, found = ({name: tuple(value.shape) for name, value in side.items()} for side in (named, targets))
    if differing := sorted(name for name in given | found if given.get(name) != found.get(name)):
        details = [
            f"{name}: {given.get(name, 'none')} here, {found.get(name, 'none')} there" for name in differing
        ]
        raise FedtypesValueError(
            "the target's weights differ from the model's in names or shapes", details=details
        )


def seeds(key: int, count: int) -> list[int]:
    """Seeds for a framework's random generators, which take fewer bits than a key has."""
    return [int(word) >> 1 for word in np.random.SeedSequence(int(key)).generate_state(count)]
