"""Sums whose clients upload less than their values. Give one to a mean as its `value_sum_factory`."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import (
    Aggregator,
    UnweightedAggregationFactory,
    check_unweighted,
    to_value_type,
)
from fedtypes.algorithms.aggregators.means import SumFactory
from fedtypes.algorithms.placement import first_key, measured, next_key
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, mechanism_of
from fedtypes.core.checks import integer_in, number_in

_SIDE = 32  # A rotation mixes blocks of 32 × 32 entries.
_SHORT = 1000  # So few entries are sorted faster than they are searched.


def _sum_encoded(messages: Any, value_type: ft.Type, add_decoded: Callable[[Any, Any], Any]) -> Any:
    """Adds one message for each tensor to a flat total. Only the messages travel, as the server decodes."""
    leaves = ft.tree_leaves(value_type)

    def accumulate(totals: Any, messages: Any) -> Any:
        return tuple(map(add_decoded, totals, messages))

    def report(totals: Any) -> Any:
        return ft.pack_sequence_as(
            value_type, (x.reshape(t.shape).astype(t.dtype) for x, t in zip(totals, leaves))
        )

    zero = tuple(ft.ops.zeros([math.prod(t.shape)], np.promote_types(t.dtype, np.float32)) for t in leaves)
    return ft.federated_aggregate(messages, zero, accumulate, trees.add, report)


@attrs.frozen
class StochasticQuantizationFactory(UnweightedAggregationFactory):
    """Rounds each entry up or down at random, without bias, to one of `2**bits` levels (Suresh et al. 2017).

    The levels span each tensor's own range. `8 // bits` entries share a byte. Above 8 bits, each takes two.
    """

    bits: int = attrs.field(default=8, validator=integer_in(1, 16))
    seed: int = attrs.field(default=0, validator=integer_in(), kw_only=True)

    def create(self, value_type: Any) -> ft.AggregationProcess:
        value_type, highest = to_value_type(value_type), 2 ** int(self.bits) - 1
        word = np.min_scalar_type(highest)
        shifts = np.arange(0, 8 * word.itemsize - self.bits + 1, self.bits, dtype=np.int32)

        def quantize(x: Any, key: Any) -> Any:
            x = np.ravel(x).astype(np.float32)
            low = np.min(x, initial=np.inf)
            step = (np.max(x, initial=-np.inf) - low) / highest
            level = np.floor(ft.ops.divide_no_nan(x - low, step) + ft.ops.random.uniform(key, x.shape))
            codes = np.where(level >= 0, np.minimum(level, highest), 0).astype(np.int32)
            words = np.pad(codes, (0, -x.size % len(shifts))).reshape(len(shifts), -(-x.size // len(shifts)))
            return np.sum(words << shifts[:, None], axis=0, dtype=np.int32).astype(word), low, step

        def add_decoded(total: Any, message: Any) -> Any:
            words, low, step = message
            codes = np.ravel((words.astype(np.int32) >> shifts[:, None]) & highest)[: total.size]
            return total + (low + step * codes.astype(np.float32))

        def encode(value: Any, key: Any) -> Any:
            return tuple(map(quantize, ft.tree_leaves(value), ft.tree_leaves(trees.split_key(key, value))))

        def next_fn(state: Any, value: Any) -> Any:
            key, now = next_key(state)
            messages = ft.federated_map(encode, (value, ft.federated_split_key(now)))
            return measured(key, _sum_encoded(messages, value_type, add_decoded))

        return Aggregator(lambda: first_key(self.seed, "quantize"), next_fn, value_type)


@attrs.frozen
class TopKFactory(UnweightedAggregationFactory):
    """Uploads the `fraction` of each tensor, rounded up, that is largest in magnitude, with its positions.

    The rest is dropped. `build_top_k_fed_avg` keeps it for later rounds.
    """

    fraction: float = attrs.field(validator=number_in("(0, 1]"))

    def create(self, value_type: Any) -> ft.AggregationProcess:
        value_type = to_value_type(value_type)

        def add_decoded(total: Any, message: Any) -> Any:
            return ft.ops.scatter_add(total, *message)

        def next_fn(state: Any, value: Any) -> Any:
            messages = ft.federated_map(lambda value: tuple(map(self._largest, ft.tree_leaves(value))), value)
            return measured(state, _sum_encoded(messages, value_type, add_decoded))

        return Aggregator(tuple, next_fn, value_type)

    def sparsify(self, value: Any) -> Any:
        """What the server gets of one client's `value`: the entries that it uploads, and zeros."""

        def leaf(x: Any) -> Any:
            return ft.ops.scatter_add(np.zeros_like(np.ravel(x)), *self._largest(x)).reshape(x.shape)

        return ft.tree_map(leaf, value)

    def _largest(self, x: Any) -> Any:
        x = np.ravel(x)
        count = min(x.size, max(1, math.ceil(round(self.fraction * x.size, 6))))
        positions = _positions_of_largest(x, count)
        return positions.astype(np.min_scalar_type(max(x.size - 1, 0))), x[positions]


def _positions_of_largest(x: Any, count: int) -> Any:
    """They lie in the `count` columns with the largest entries, so two short searches replace a long one."""
    ranks = np.where(np.isnan(x), -np.inf, -np.abs(x))  # NaN comes first, so that the server sees it.
    rows = math.isqrt(x.size // count) if count else 1
    columns = -(-x.size // rows)
    ranks = np.pad(ranks, (0, rows * columns - x.size), constant_values=1)
    least = np.min(ranks.reshape(rows, columns), axis=0)
    best = _positions_of_least(least, count)
    best = best[np.argsort(least[best], stable=True)]  # Their order settles ties between the candidates.
    candidates = np.ravel(best + columns * np.arange(rows)[:, None])
    return candidates[_positions_of_least(ranks[candidates], count)]


def _positions_of_least(x: Any, count: int) -> Any:
    """Where the `count` least entries are, in an `x` without NaN. Of equal ones, the first come first."""
    if x.size < max(_SHORT, 2 * count):
        return np.argsort(x, stable=True)[:count]

    def narrow(bounds: Any) -> Any:
        """Both bounds stay entries of `x`, and one of them moves."""
        low, high = bounds
        middle = low / 2 + high / 2
        is_below = x <= np.where((low <= middle) & (middle < high), middle, low)
        is_enough = np.sum(is_below, dtype=np.int32) >= count
        below, above = np.max(np.where(is_below, x, low)), np.min(np.where(is_below, high, x))
        return np.where(is_enough, low, above), np.where(is_enough, below, high)

    _, last = ft.ops.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, (np.min(x), np.max(x)))
    ties = np.cumsum(x == last, dtype=np.int32) <= count - np.sum(x < last, dtype=np.int32)
    is_chosen = (x < last) | ((x == last) & ties)
    slots = np.where(
        is_chosen, np.cumsum(is_chosen, dtype=np.int32) - 1, count
    )  # The rest share a spare one.
    return ft.ops.index_update(ft.ops.zeros([count + 1], np.int64), slots, ft.ops.arange(x.size))[:count]


@attrs.frozen
class HadamardTransformFactory(UnweightedAggregationFactory):
    """Rotates each tensor at random, sums by `inner`, and rotates the sum back (Suresh et al. 2017).

    A rotation spreads outliers over up to 1,024 entries, so quantization loses less. All clients share
    it, and it changes each round. Tensors are padded with zeros to whole blocks.
    """

    inner: Any = attrs.field(
        factory=SumFactory, validator=lambda _, field, x: check_unweighted(field.name, x)
    )
    seed: int = attrs.field(default=0, validator=integer_in(), kw_only=True)

    @property
    def mechanism(self) -> PrivacyMechanism | None:
        """That of `inner`, since the rotation does not depend on the data."""
        return mechanism_of(self.inner)

    def create(self, value_type: Any) -> ft.AggregationProcess:
        value_type = to_value_type(value_type)

        def rotate(value: Any, key: Any) -> Any:
            return ft.tree_map(_rotate, value, trees.split_key(key, value))

        def rotate_back(total: Any, key: Any) -> Any:
            return ft.tree_map(_rotate_back, value_type, total, trees.split_key(key, total))

        forward = ft.numpy_computation(rotate, value_type, np.uint64)
        inner = self.inner.create(forward.type_signature.result)

        def next_fn(state: Any, value: Any) -> Any:
            key, now = next_key(state.key)
            output = inner.next(
                state.inner_agg, ft.federated_map(forward, (value, ft.federated_broadcast(now)))
            )
            total = ft.federated_map(rotate_back, (output.result, now))
            return measured({"key": key, "inner_agg": output.state}, total, {"hadamard": output.measurements})

        def first_state() -> Any:
            return {"key": first_key(self.seed, "hadamard"), "inner_agg": inner.initialize()}

        return Aggregator(first_state, next_fn, value_type, mechanism=self.mechanism)


def _rotate(x: Any, key: Any) -> Any:
    doublings = max(x.size - 1, 0).bit_length()
    rows, columns = (min(_SIDE, 2**n) for n in (doublings // 2, doublings - doublings // 2))
    count = -(-x.size // (rows * columns))
    blocks = np.pad(np.ravel(x), (0, count * rows * columns - x.size)).reshape(count, rows, columns)
    return _transform(_flip_signs(blocks, key))


def _rotate_back(type_: Any, blocks: Any, key: Any) -> Any:
    return np.ravel(_flip_signs(_transform(blocks), key))[: math.prod(type_.shape)].reshape(type_.shape)


def _flip_signs(x: Any, key: Any) -> Any:
    return np.where(ft.ops.random.bernoulli(key, 0.5, x.shape), x, -x)


def _transform(blocks: Any) -> Any:
    """The Hadamard transform of each block, which is its own inverse. It factors into one for each axis."""

    def matrix(size: int) -> Any:
        parity = np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2
        return (np.where(parity, -1, 1) / math.sqrt(size)).astype(blocks.dtype)

    return matrix(blocks.shape[1]) @ blocks @ matrix(blocks.shape[2])
