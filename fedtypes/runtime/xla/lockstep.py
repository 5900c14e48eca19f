"""The program in which a cohort trains.

Each device has the same number of lanes, which `vmap` runs in lockstep. In each turn every lane takes one
client, or none. The number of turns is data, so the program's size does not depend on the cohort's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from fedtypes.core.graph.nodes import Graph
from fedtypes.runtime.xla.devices import AXIS, Devices
from fedtypes.runtime.xla.program import Environment, Scope, with_feeds
from fedtypes.runtime.xla.sizes import take

NO_FAILURE = np.iinfo(np.int64).max
NO_CLIENT = NO_FAILURE - 1  # A failure of the zero, or of a merge.


class Common(NamedTuple):
    """What all devices get. `shared` has each of the stage's shared values that some graph reads."""

    environment: Any
    shared: dict[int, Any]
    stores: dict[int, Any]
    turns: Any


class Clients(NamedTuple):
    """Each array starts with `[devices * turns, lanes]`. The position of an absent client is -1."""

    positions: Any
    own: dict[int, Any]


@attrs.frozen(eq=False)
class Part:
    """One of a stage's graphs. After the accumulators, it takes the stage's values with these numbers."""

    graph: Graph
    inputs: tuple[int, ...]

    def run(
        self, scope: Scope, common: Common, state: Sequence[Any], own: dict[int, Any], **where: Any
    ) -> Any:
        values = common.shared | own
        stores = [common.stores[i] for i in self.inputs if i in common.stores]
        args = with_feeds(self.graph.params, [*state, *(values[i] for i in self.inputs)], stores)
        return scope.run(self.graph, args, **where)


@attrs.frozen(eq=False)
class Lockstep:
    """`is_plain` flags the leaves of the accumulator that all lanes share. The others are called `states`."""

    zero: Part
    accumulate: Part
    merge: Part
    is_plain: Sequence[bool]
    environment: Environment
    devices: Devices

    def define(self, bounds: Sequence[int]) -> Callable[..., Any]:
        """From `Common` and `Clients`, to the totals with the first failure, and the kept values."""

        def cohort(common: Common, clients: Clients) -> Any:
            return self._on_device(self.environment.scope(bounds, common.environment), common, clients)

        if len(self.devices) == 1:
            return cohort
        specs = PartitionSpec(), PartitionSpec(AXIS)
        return jax.shard_map(  # type: ignore[no-any-return]
            cohort, mesh=self.devices.mesh, in_specs=specs, out_specs=specs, check_vma=False
        )

    def _parted(self, accumulator: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(accumulator, self.is_plain))
        return [x for x, is_plain in pairs if is_plain], [x for x, is_plain in pairs if not is_plain]

    def _whole(self, sums: Sequence[Any], states: Sequence[Any]) -> list[Any]:
        remaining = {True: iter(sums), False: iter(states)}
        return [next(remaining[is_plain]) for is_plain in self.is_plain]

    def _on_device(self, scope: Scope, common: Common, clients: Clients) -> Any:
        capacity, lanes = clients.positions.shape
        zero, failed = self.zero.run(scope, common, [], {})
        sums, states = self._parted(zero)
        nothing = [jnp.zeros_like(total) for total in sums]

        def client(states: list[Any], taken: Clients) -> Any:
            is_present = taken.positions >= 0
            results, failed = self.accumulate.run(
                scope,
                common,
                self._whole(nothing, states),
                taken.own,
                is_live=is_present,
                position=taken.positions,
            )
            new = jax.tree.map(
                lambda *pair: lax.select(is_present, *pair), self._parted(results), (nothing, states)
            )
            return *new, jnp.where(is_present & failed, taken.positions, NO_FAILURE), results[len(zero) :]

        together = jax.jit(_over_lanes(client, lanes))  # It is traced once, for its shapes and for the loop.

        def taken_in(turn: Any) -> Clients:
            return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, turn, 0, False), clients)  # type: ignore[no-any-return]

        def step(turn: Any, carry: Any) -> Any:
            sums, states, first, kept = carry
            terms, states, failures, values = together(states, taken_in(turn))
            kept = jax.tree.map(lambda x, new: lax.dynamic_update_index_in_dim(x, new, turn, 0), kept, values)
            return (
                [total + x.sum(0) for total, x in zip(sums, terms)],
                states,
                jnp.minimum(first, failures.min()),
                kept,
            )

        states = [lax.broadcast(x, (lanes,)) for x in states]
        shapes = together.eval_shape(states, taken_in(0))[-1]
        kept = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes)
        first = jnp.where(failed, np.int64(NO_CLIENT), NO_FAILURE)
        sums, states, first, kept = lax.fori_loop(0, common.turns, step, (sums, states, first, kept))
        if len(self.devices) > 1:  # Each device adds up the same values in the same order.
            sums, first = [lax.all_gather(x, AXIS).sum(0) for x in sums], lax.pmin(first, AXIS)
            states = [lax.all_gather(x, AXIS, tiled=True) for x in states]
        states, failed = self._merged(scope, common, nothing, states)
        return (self._whole(sums, states), jnp.minimum(first, jnp.where(failed, NO_CLIENT, NO_FAILURE))), kept

    def _merged(self, scope: Scope, common: Common, nothing: list[Any], states: list[Any]) -> Any:
        """Joins neighbouring lanes in a binary tree, so `merge` need not commute."""
        count = len(states[0]) if states else 1

        def pair(left: list[Any], right: list[Any], is_pair: Any) -> Any:
            both = [*self._whole(nothing, left), *self._whole(nothing, right)]
            merged, failed = self.merge.run(scope, common, both, {}, is_live=is_pair)
            return [lax.select(is_pair, *x) for x in zip(self._parted(merged)[1], left)], failed & is_pair

        def level(height: Any, carry: Any) -> Any:
            (states, failed), lane, distance = carry, lax.iota(np.int64, count), 1 << height
            is_pair = (lane & (2 * distance - 1) == 0) & (lane + distance < count)
            states, failures = jax.vmap(pair)(states, [take(x, lane + distance) for x in states], is_pair)
            return states, failed | failures.any()

        failed = np.False_
        if count > 1:
            states, failed = lax.fori_loop(0, (count - 1).bit_length(), level, (states, failed))
        return [x[0] for x in states], failed


def _over_lanes(function: Callable[..., Any], lanes: int) -> Callable[..., Any]:
    """One lane needs no `vmap`, which would run both branches of each `cond`, and select in each loop."""

    def alone(*args: Any) -> Any:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))

    return jax.vmap(function) if lanes > 1 else alone
