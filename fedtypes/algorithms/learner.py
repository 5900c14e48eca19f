"""Client work for algorithms in which clients do not all start from the same weights."""

from typing import Any, NamedTuple

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.attacks.attack import CohortAttack
from fedtypes.algorithms.baselines.fed_avg import FedAvgRule
from fedtypes.algorithms.rounds.client import Client
from fedtypes.algorithms.rounds.composition import move_non_trainable
from fedtypes.algorithms.rounds.rules import ClientRule, defines
from fedtypes.algorithms.rounds.weighting import Weighting
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer


class Upload(NamedTuple):
    """What a client has after training.

    Attributes:
        value: `ModelWeights`, in which non-trainable ones are floats, or `()` if they are never mixed.
        weight: How much it counts. 0 if the client was empty or not finite.
        sums: The unfinalized metrics.
    """

    value: ModelWeights
    weight: Any
    sums: Any


@attrs.frozen
class Learner:
    """A client that follows a rule which keeps no state. It behaves at the edges as in a round of FedAvg."""

    _client: Client

    @staticmethod
    def of(
        model: Model, rule: Optimizer | ClientRule, weighting: Weighting, non_trainable: str, **options: Any
    ) -> "Learner":
        """An optimizer stands for one pass with it over the data. The options are those of `Client.of`."""
        rule = rule if isinstance(rule, ClientRule) else FedAvgRule(rule)
        client = Client.of(model, rule, weighting, non_trainable, **options)
        is_stateless = structs.is_empty(rule.initial_server_state(model)) and client.initializer() is None
        if not is_stateless or not structs.is_empty(rule.message((), np.int32(0))):
            raise FedtypesValueError(
                f"{type(rule).__name__} has a state or a message, so it needs synchronous rounds"
            )
        for method in ("server_step", "personal_weights"):
            if defines(rule, method):
                raise FedtypesValueError(
                    f"{type(rule).__name__} has a `{method}`, so it needs synchronous rounds"
                )
        if isinstance(client.attack, CohortAttack):
            raise FedtypesValueError(
                f"{type(client.attack).__name__} sees the whole cohort, so it needs synchronous rounds",
                hint="`SignFlip` with a `scale`, and `Backdoor` with a `boost`, work on one client alone",
            )
        return Learner(client)

    @property
    def data_type(self) -> ft.Type:
        """What a cohort holds for each client."""
        return self._client.data_type

    @property
    def has_schedule(self) -> bool:
        return self._client.learning_rate_fn is not None

    def message(self, round_num: Any) -> Any:
        """What a client needs besides weights: nothing, unless its rate has a schedule."""
        return self._client.message((), round_num)

    def update(self, weights: Any, dataset: Any, key: Any, message: Any = ()) -> Upload:
        """Trains, and gives how far the weights fell."""
        result, sums = self._client.work(weights, dataset, key, message, ())
        return Upload(ModelWeights(result.update, result.non_trainable_update), result.update_weight, sums)

    def trained(self, weights: Any, dataset: Any, key: Any, message: Any = ()) -> Upload:
        """Trains, and gives the weights that result."""
        upload = self.update(weights, dataset, key, message)
        return upload._replace(value=trees.subtract(shared_part(weights, upload.value), upload.value))

    def metrics(self, sums: Any, weights: Any) -> Any:
        """The `train` metrics of some clients' added sums."""
        return self._client.conclude((), sums, weights)[1]


def shared_part(weights: Any, like: Any) -> Any:
    """The weights in the form of an upload's value, of which `like` is one, or the type."""
    return ft.tree_map(lambda w, x: () if structs.is_empty(x) else w.astype(x.dtype), weights, like)


def adopt(weights: Any, value: ModelWeights) -> Any:
    """The inverse of `shared_part`. What `value` leaves out stays as it is in `weights`."""
    fall = trees.subtract(shared_part(weights, value).non_trainable, value.non_trainable)
    return move_non_trainable(ft.update_struct(weights, trainable=value.trainable), fall)
