"""DP-SGD (Abadi et al. 2016): the gradient of a batch, clipped example by example, with noise."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.privacy.mechanism import before_noise
from fedtypes.core.checks import integer_in, number_in
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph.builder import new_scope
from fedtypes.learning import BatchOutput, Model, ModelWeights

Gradients = Callable[[Any, Any], tuple[BatchOutput, Any]]  # Of a batch and a key.

_MOST_ELEMENTS = 2**28  # In the gradients of one `vmap`, since the compiler cannot always factor them.


@attrs.frozen
class DPSGD:
    """Privacy for each example, as the `dp_sgd=` of a builder.

    Each step clips every example's gradient, adds Gaussian noise to their sum, and divides by `batch_size`.
    An example whose gradient is not finite adds zeros, and shows in the loss. Epsilon holds only for the
    batches of a `ClientSelection` with `poisson_batches=True`, and the training loop reports it. It protects
    one element of a client's dataset, so data that holds an example twice protects it less.

    Attributes:
        noise_multiplier: The noise's standard deviation over `clip_norm`.
        clip_norm: The bound on the norm of one example's gradient, over all weights.
        batch_size: The expected size of a batch. Each step counts as so many examples.
    """

    noise_multiplier: float = attrs.field(validator=number_in("[0, inf)"))
    clip_norm: float = attrs.field(validator=number_in("(0, inf)"))
    batch_size: int = attrs.field(validator=integer_in(1))


@attrs.frozen
class ExampleMechanism:
    """What a process with DP-SGD tells the accountant about itself.

    Attributes:
        passes: How many noisy gradients a client takes of each of its batches.
        flaws: Why no epsilon holds in spite of the noise. It is empty if one does.
    """

    dp_sgd: DPSGD
    passes: int
    flaws: tuple[str, ...]

    def with_flaw(self, flaw: str) -> "ExampleMechanism":
        return attrs.evolve(self, flaws=(*self.flaws, flaw))


def example_mechanism_of(process: Any) -> ExampleMechanism | None:
    """None unless the process trains by DP-SGD."""
    return getattr(process, "_example_mechanism", None)


def check_model(model: Model) -> None:
    """Raises unless an example has a gradient of its own, which is all that training learns from it."""
    if names := model.statistics:
        raise FedtypesValueError(
            f"DP-SGD cannot bound what one example does to {names[0]!r}, which training updates directly",
            Code.PRIVACY,
            hint="replace batch normalization by `GroupNormalization` or `LayerNormalization`",
        )
    has_weights = getattr(model.loss, "class_weight", None) or len(model._layout.target_types) > 1
    if has_weights and getattr(model.loss, "reduction", None) == "mean_with_sample_weight":
        raise FedtypesValueError(
            "the loss divides by the sum of the examples' weights, which cancels them in DP-SGD",
            Code.PRIVACY,
            hint='use a loss of `ft.learning.losses` with `reduction="mean"`',
        )


def noisy_gradients(
    dp_sgd: DPSGD, gradients_of: Gradients, model: Model, weights: ModelWeights, batch: Any, key: Any
) -> tuple[BatchOutput, Any]:
    """DP-SGD's stand-in for `gradients_of(batch, key)`."""
    noise_key, examples_key = ft.ops.random.split(key)
    penalty = _penalty_gradients(model, weights, batch, examples_key)

    def of_example(example: Any, index: Any) -> Any:
        one = ft.tree_map(lambda x: x[None], example)
        output, gradients = gradients_of(one, ft.ops.random.fold_in(examples_key, index))
        return output.metrics, _with_penalty(gradients, penalty, -1)

    def sums_of(examples: Any, indices: Any) -> Any:
        metrics, gradients = ft.vmap(of_example)(examples, indices)
        is_real = indices < _count_rows(batch)
        return _sum_rows(metrics, is_real), _clipped_sum(gradients, is_real, dp_sgd.clip_norm)

    most_rows = max(1, _MOST_ELEMENTS // sum(x.size for x in ft.tree_leaves(model.initial_weights.trainable)))
    metrics, total = (
        sums_of(batch, ft.ops.arange(_count_rows(batch)))
        if dp_sgd.batch_size <= most_rows
        else _in_microbatches(sums_of, batch, most_rows)
    )

    def with_noise(x: Any, key: Any) -> Any:
        noise = ft.ops.random.normal(key, x.shape, x.dtype)
        return (x + dp_sgd.noise_multiplier * dp_sgd.clip_norm * noise) / dp_sgd.batch_size

    noisy = ft.tree_map(with_noise, before_noise(total), trees.split_key(noise_key, total))
    gradients = _with_penalty(noisy, penalty, 1)
    # The true size of a batch would tell whether an example is in it.
    metrics["num_examples"] = expected = ft.ops.asarray(dp_sgd.batch_size, np.int64)
    return BatchOutput(
        model.finalize_metrics(metrics)["loss"], expected, metrics, weights.non_trainable
    ), gradients


def _count_rows(batch: Any) -> Any:
    return ft.tree_leaves(batch)[0].shape[0]


def _by_row(values: Any, like: Any) -> Any:
    return values[(slice(None), *[None] * (like.ndim - 1))]


def _sum_rows(rows: Any, counts: Any) -> Any:
    return ft.tree_map(lambda x: np.sum(np.where(_by_row(counts, x), x, 0), 0, x.dtype), rows)


def _clipped_sum(gradients: Any, is_real: Any, clip: float) -> Any:
    norms = np.sqrt(sum(np.sum(np.square(g), tuple(range(1, g.ndim))) for g in ft.tree_leaves(gradients)))
    scales = clip / np.maximum(norms, clip)
    scaled = ft.tree_map(lambda g: g * _by_row(scales.astype(g.dtype), g), gradients)
    return _sum_rows(scaled, is_real & np.isfinite(norms))


def _in_microbatches(sums_of: Callable[[Any, Any], Any], batch: Any, size: int) -> Any:
    """The total of `sums_of`, over `size` rows at a time. The last microbatch is filled up with repeats."""
    rows = _count_rows(batch)

    def sums_from(start: Any) -> Any:
        indices = start + np.arange(size)
        return sums_of(ft.tree_map(lambda x: np.take(x, np.minimum(indices, rows - 1), 0), batch), indices)

    def advance(state: Any) -> Any:
        start, total = state
        return start + size, trees.add(total, sums_from(start))

    start = ft.ops.asarray(0, np.int64)
    with new_scope():  # For the type alone. Its nodes are dropped, since an empty batch has no row to take.
        sums_type = ft.type_from_tensors(sums_from(start))
    first = start, trees.zeros_like(sums_type)
    return ft.ops.while_loop(lambda state: state[0] < rows, advance, first)[1]


def _penalty_gradients(model: Model, weights: ModelWeights, batch: Any, key: Any) -> Any:
    """Those of the model's regularizers, if any, on an example of zeros. They tell nothing of the data."""
    blank = ft.tree_map(lambda x: ft.ops.zeros((1, *x.shape[1:]), x.dtype), batch)

    def penalty(trainable: Any) -> Any:
        return model.forward(
            ModelWeights(trainable, weights.non_trainable), blank, training=True, key=key
        ).penalty

    if not getattr(model, "converted", True) or penalty(weights.trainable) is None:
        return None
    return ft.grad(penalty)(weights.trainable)


def _with_penalty(gradients: Any, penalty: Any, sign: int) -> Any:
    """A regularizer is taken out of each example's gradient, and added once, after the noise."""
    if penalty is None:
        return gradients
    return ft.tree_map(lambda p, g: () if structs.is_empty(g) else g + sign * p, penalty, gradients)
