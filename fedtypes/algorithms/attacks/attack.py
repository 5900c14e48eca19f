"""What an attack is: a change to a hostile client's data, to its update, or to both."""

import abc
from typing import Any, ClassVar, Self

import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.core.errors import Code
from fedtypes.core.tensor.primitives.effects import warn_unless
from fedtypes.learning import Model
from fedtypes.learning.optimizers import Optimizer


class Attack:
    """What a hostile client does on its own. A subclass defines `poison`, `forge` or both, in plain NumPy.

    An update is what the aggregator gets: under FedAvg, how far the weights fell. An attacker's weight,
    metrics, state, side reports and non-trainable weights are those that its training gives.
    """

    def poison(self, model: Model, batch: Any) -> Any:
        """The batch that an attacker trains on in place of `batch`."""
        return batch

    def forge(self, update: Any, key: Any) -> Any:
        """What an attacker sends in place of the `update` that it has trained. It has a random `key`."""
        return update

    def _against(self, server_optimizer: Optimizer) -> Self:
        """The attack of clients that know the server's optimizer."""
        return self


class CohortAttack(Attack, abc.ABC):
    """An attack that needs to know something of the round's other clients."""

    @abc.abstractmethod
    def _forge_together(self, update: Any, weight: Any, is_hostile: Any) -> tuple[Any, dict[str, Any]]:
        """From values at the clients, their updates after the attack, and metrics at the server."""


class ColludingAttack(CohortAttack):
    """Attackers that see the honest updates, and all send the same. A subclass defines `collude`.

    Clients that are empty or not finite count on neither side. In a cohort for which the attack is not
    defined, the attackers send their own updates, with a warning and the `train` metric `attack_skipped`.
    """

    _requirement: ClassVar[str] = "an honest client"
    """What `_is_defined` asks of a cohort, for that warning."""

    def observe(self, update: Any) -> Any:
        """What the attackers learn the sum of, over the honest clients."""
        return update

    def _is_defined(self, num_honest: Any, num_attackers: Any) -> Any:
        """Whether `collude` has a meaning for such a cohort."""
        return num_honest > 0

    @abc.abstractmethod
    def collude(self, total: Any, num_honest: Any, num_attackers: Any) -> Any:
        """The attackers' update, from the sum of what `observe` gave."""

    def _forge_together(self, update: Any, weight: Any, is_hostile: Any) -> tuple[Any, dict[str, Any]]:
        def observe(update: Any, weight: Any, is_hostile: Any) -> Any:
            is_honest, is_attacker = (weight > 0) & ~is_hostile, (weight > 0) & is_hostile
            seen = trees.zero_unless(is_honest, self.observe(update))
            return seen, is_honest.astype(np.int32), is_attacker.astype(np.int32)

        def plan(total: Any, num_honest: Any, num_attackers: Any) -> Any:
            is_skipped = (num_attackers > 0) & np.logical_not(self._is_defined(num_honest, num_attackers))
            message = f"{type(self).__name__} did not attack in a round: it needs {self._requirement}"
            warn_unless(~is_skipped, message, Code.UNPROTECTED)
            forged = self.collude(total, np.maximum(num_honest, 1), num_attackers)
            forged = ft.tree_map(lambda type_, x: x.astype(type_.dtype), update.type_signature.member, forged)
            return trees.zero_unless((num_attackers > 0) & ~is_skipped, forged), is_skipped

        def send(update: Any, weight: Any, is_hostile: Any, plan: Any) -> Any:
            forged, is_skipped = plan
            return trees.where((weight > 0) & is_hostile & ~is_skipped, forged, update)

        own = update, weight, is_hostile
        agreed = ft.federated_map(plan, ft.federated_sum(ft.federated_map(observe, own)))
        skipped = ft.federated_map(lambda is_skipped: is_skipped.astype(np.int32), agreed[1])
        return ft.federated_map(send, (*own, ft.federated_broadcast(agreed))), {"attack_skipped": skipped}
