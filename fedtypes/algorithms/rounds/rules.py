"""What one client does in a round. A rule is plain NumPy: `build_client_work` places it."""

import abc
import copy
from typing import Any, ClassVar, Self

from fedtypes.algorithms.rounds.task import ClientTask, LocalResult
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning import Model, ModelWeights

__all__ = ["ClientRule", "ClientTask", "LocalResult"]


class ClientRule(abc.ABC):
    """The part in which gradient algorithms differ. Only `run` must be defined."""

    supports_local_weights: ClassVar[bool] = True
    """Whether some weights may stay on the client: `run` must train them, and report nothing of them."""

    supports_robust_aggregation: ClassVar[bool] = True
    """Whether a median or the like may stand in for the mean of the updates."""

    def initial_server_state(self, model: Model) -> Any:
        """What the rule keeps at the server."""
        return ()

    def initial_client_state(self, model: Model) -> Any:
        """What a new client keeps between its rounds, or None if clients keep nothing."""
        return None

    def message(self, server_state: Any, round_num: Any) -> Any:
        """What the server sends beside the weights."""
        return server_state

    @abc.abstractmethod
    def run(self, task: ClientTask) -> LocalResult:
        """One client's work."""

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, dict[str, Any]]:
        """The next server state and more metrics, from the summed reports and the round's first weights.

        Clients that are empty or not finite report zeros. If all are, the state stays as it was.
        """
        return server_state, {}

    def server_step(
        self, model: Model, server_state: Any, update: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, Any]:
        """The next server state and the gradient for the server's optimizer, from the aggregated `update`.

        It runs after `conclude`, and is undone if the round is skipped. At the default rate of 1, the server
        subtracts that gradient. A rule that defines this may give its clients' updates any structure.
        """
        return server_state, update

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        """The model by which a client is scored, and which is exported for it.

        `task` has the server's current weights and message, and the client's state and training data.
        """
        return task.weights

    def with_learning_rate(self, learning_rate: Any) -> Self:
        """The rule at one round's rate of `client_learning_rate_fn`, by default in its `client_optimizer`."""
        optimizer = getattr(self, "client_optimizer", None)
        if optimizer is None:
            raise FedtypesValueError(
                "this algorithm has no client's rate that `client_learning_rate_fn` could set",
                hint="a rule needs the attribute `client_optimizer`, or its own `with_learning_rate`",
            )
        rule = copy.copy(self)
        object.__setattr__(rule, "client_optimizer", optimizer.with_learning_rate(learning_rate))
        return rule


def defines(rule: ClientRule, method: str) -> bool:
    """Whether the rule replaces one of the methods that are optional."""
    return getattr(type(rule), method) is not getattr(ClientRule, method)
