"""What a model's outputs are, as far as can be told, and how a loss or metric may misread them."""

import enum
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedtypes.core.graph.nodes import Graph, Var


class Kind(enum.StrEnum):
    """The range of a model's outputs."""

    SCORES = "unbounded scores"
    SIGMOID = "probabilities from a sigmoid"
    SOFTMAX = "probabilities from a softmax"
    LOGARITHMS = "log-probabilities"


class Misfit(NamedTuple):
    """What is wrong, as the rest of a sentence about a loss or metric, and what to do about it."""

    problem: str
    hint: str


_KIND_OF_OP = {"sigmoid": Kind.SIGMOID, "softmax": Kind.SOFTMAX, "log_softmax": Kind.LOGARITHMS}
_REARRANGING = {
    "broadcast",
    "cast",
    "ensure_shape",
    "gather",
    "identity",
    "ravel",
    "reshape",
    "slice",
    "transpose",
}
# One unbounded operand makes the result of these unbounded.
_UNBOUNDED = {"add", "contract", "conv", "maximum", "multiply"}


def kind_of_graph(graph: Graph, output: Var, trainable: Collection[Var]) -> Kind | None:
    """The kind that the last ops give to `output`, or None if they leave it open."""
    kinds: dict[Var, Kind | None] = dict.fromkeys(trainable, Kind.SCORES)
    for node in graph.nodes:
        name, given = node.op.name, [kinds.get(var) for var in node.inputs]
        kind = _KIND_OF_OP.get(name)
        if name in _REARRANGING:
            kind = given[0]
        elif name in _UNBOUNDED and Kind.SCORES in given:
            kind = Kind.SCORES
        elif name == "exp" and given == [Kind.LOGARITHMS]:
            kind = Kind.SOFTMAX
        kinds.update(dict.fromkeys(node.outputs, kind))
    return kinds.get(output)


def kind_of_values(predictions: np.ndarray) -> Kind | None:
    """The kind that some predictions show, for a model whose ops cannot be seen."""
    if predictions.dtype.kind != "f" or not predictions.size:
        return None
    with np.errstate(all="ignore"):
        for kind, p in ((Kind.SOFTMAX, predictions), (Kind.LOGARITHMS, np.exp(predictions))):
            if p.ndim > 1 and any((p >= 0).all() and np.allclose(p.sum(axis), 1) for axis in (1, -1)):
                return kind
    return Kind.SCORES if ((predictions < 0) | (predictions > 1)).any() else None


class Outputs(NamedTuple):
    """One array of predictions.

    Attributes:
        are_logits: Whether the loss takes them for logits.
    """

    kind: Kind | None
    shape: tuple[int | None, ...]
    are_logits: bool = False

    @property
    def width(self) -> int | None:
        """The number of outputs for an example or step, if known."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def are_probabilities(self) -> bool:
        return self.kind in (Kind.SIGMOID, Kind.SOFTMAX)

    def read_as(self, from_logits: bool) -> Misfit | None:
        """For a reader of logits, or else of probabilities."""
        if self.kind is Kind.SOFTMAX and self.width == 1:
            return Misfit("gets a softmax over one output, which is always 1", "end the model with a sigmoid")
        if from_logits and self.are_probabilities:
            hint = "remove the last activation, or use a loss of probabilities, without `from_logits`"
            return Misfit(f"takes logits, and the model gives {self.kind}", hint)
        if not from_logits and not self.are_probabilities and (self.kind or self.are_logits):
            hint = "pass `from_logits=True`, or end the model with a softmax or a sigmoid"
            return Misfit(f"takes probabilities, and the model gives {self.kind or 'logits'}", hint)
        return None

    def read_as_classes(self, k: int = 1) -> Misfit | None:
        """For a reader that chooses `k` among the outputs."""
        if self.width == 1:
            hint = "give each class an output, or use `BinaryCrossentropy` and `BinaryAccuracy`"
            return Misfit("chooses among classes, and the model has one output, which always wins", hint)
        if self.width is not None and self.width <= k:
            return Misfit(f"takes the best {k} of {self.width} classes, so it is always 1", "lower `k`")
        return None

    def cut_at(self, threshold: float) -> Misfit | None:
        """For a reader that decides each output by a threshold."""
        if self.are_probabilities and not 0 < threshold < 1:
            return Misfit(f"cuts {self.kind} at {threshold}", "the classes divide at the threshold 0.5")
        if self.are_logits and not self.are_probabilities and threshold == 0.5:
            return Misfit("cuts logits at 0.5", "the classes divide at the threshold 0")
        return None
