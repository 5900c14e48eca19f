"""What the loop advances, round by round."""

import abc
import contextlib
import json
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from fedtypes.core.containers import describe, fields_of
from fedtypes.core.errors import FedtypesError, FedtypesTypeError
from fedtypes.core.templates import IterativeProcess
from fedtypes.core.types import StructType, TensorType
from fedtypes.program.release.managers import named_leaves
from fedtypes.program.state.checkpoints import LazySequence
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.data.census import count_examples
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.budget import Account, AnyBudget
from fedtypes.simulation.training.cohorts import (
    check_settings,
    datasets_of,
    ids_of,
    keyed_by_client,
    naming_clients,
    shortened,
    warn_of_strangers,
)
from fedtypes.simulation.training.divergence import count_dropped, search, training_metric
from fedtypes.simulation.training.example_budget import ExampleAccounts


class Trainer(abc.ABC):
    """All that changes in a run. A synchronous process is one kind; a simulator with a clock is another."""

    state: Any
    """What evaluation gets, and the run returns."""

    @abc.abstractmethod
    def step(self, round_num: int) -> dict[str, Any]:
        """Runs one round, and gives its metrics."""

    @abc.abstractmethod
    def totals(self, round_num: int) -> dict[str, Any]:
        """The metrics that add up over the rounds so far, such as `uploads`."""

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """A struct, of the same type in every round, from which `restore` goes on to the same bits."""

    @abc.abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Returns to the moment of a snapshot."""

    def reason_to_stop(self, round_num: int) -> str | None:
        """Why the round `round_num` must not run, if so."""
        return None

    def dropped_clients(self, known: Collection[Any]) -> list[Any]:
        """Ids of some clients that the last round dropped. Those that are `known` may be left out."""
        return []

    def model(self) -> dict[str, Any]:
        """A copy of all that evaluation reads, which later rounds do not change."""
        return {"state": self.state}

    def set_model(self, model: Mapping[str, Any]) -> None:
        """Returns to an earlier `model()`. What the run has spent since stays spent."""
        self.state = model["state"]


def as_dict(metrics: Any) -> dict[str, Any]:
    """The fields of a struct of metrics by name. Anything else stands under `metrics`."""
    fields = fields_of(metrics)
    if fields is None:
        return {"metrics": metrics}
    return {name or str(index): value for index, (name, value) in enumerate(fields)}


class Tally:
    """Counts the uploads and the examples that a run has trained on."""

    def __init__(self, select: Callable[[int], Any]) -> None:
        self._epoch = count_examples(select.client_data) if isinstance(select, ClientSelection) else None
        self._uploads = self._examples = 0

    def add(self, uploads: int, metrics: Any) -> None:
        """Counts a round."""
        self._examples += int(training_metric(dict(named_leaves(metrics)), "num_examples"))
        self._uploads += uploads

    def totals(self) -> dict[str, Any]:
        """`uploads`, and `epochs` if the size of the data is known."""
        return {"uploads": self._uploads} | ({"epochs": self._examples / self._epoch} if self._epoch else {})

    def snapshot(self) -> dict[str, Any]:
        """What `restore` takes."""
        return {"uploads": self._uploads, "examples": self._examples}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Returns to the moment of a snapshot."""
        self._uploads, self._examples = snapshot["uploads"], snapshot["examples"]


class Round(NamedTuple):
    """What a round was given, and how many of its clients it dropped."""

    number: int
    state: Any
    ids: list[Any] | None
    datasets: Any
    client_states: Any
    dropped: int = 0


class ProcessTrainer(Trainer):
    """Calls a process's `next` on one cohort after another, and keeps its clients' states."""

    def __init__(
        self,
        process: IterativeProcess,
        select: Callable[[int], Any],
        client_states: ClientStateStore | None = None,
        budget: AnyBudget | None = None,
        accounts: Sequence[Account | ExampleAccounts] = (),
    ) -> None:
        if not isinstance(process, IterativeProcess):
            raise FedtypesTypeError(
                f"expected a process with `initialize` and `next`, found {describe(process)}"
            )
        if not callable(select):
            raise FedtypesTypeError(
                f"expected a function that selects a round's data, found {describe(select)}"
            )
        takes = process.next.type_signature.parameter
        if isinstance(takes, StructType) and len(takes) > 1:
            check_settings(takes[1], select)
        self._initialize_client = getattr(process, "initialize_client", None)
        if self._initialize_client is None and client_states is not None:
            raise FedtypesTypeError("this process has no stateful clients, so it takes no `client_states`")
        if self._initialize_client is not None and client_states is None:
            client_states = ClientStateStore(self._initialize_client)
        self.process, self._select, self.client_states, self.budget = process, select, client_states, budget
        self._accounts = accounts
        self._gives_state_alone = process.state_type.is_assignable_from(process.next.type_signature.result)
        self.state, self._tally = process.initialize(), Tally(select)
        self._failed_round: Round | None = None
        self._unclaimed: Collection[Any] = [] if client_states is None else client_states._ids()
        if isinstance(select, ClientSelection) and self._unclaimed:
            warn_of_strangers(self._unclaimed, select.client_data.client_ids, are_all=True)
            self._unclaimed = []

    def step(self, round_num: int) -> dict[str, Any]:
        return self.train(round_num, self._select(round_num))

    def train(self, round_num: int, cohort: Any) -> dict[str, Any]:
        """Runs one round on this cohort, whichever would be selected."""
        ids, states, self._failed_round = ids_of(cohort), None, None
        if self.client_states is not None:
            states = self._states_of(ids)
        given = Round(round_num, self.state, ids, datasets_of(cohort), states)
        with naming_clients(ids):
            self.state, metrics, states = self._next(given)
        if self.client_states is not None:
            self.client_states.update(ids or (), states)
        if dropped := count_dropped(dict(named_leaves(metrics))):
            self._failed_round = given._replace(dropped=dropped)
        for account in self._accounts:
            account.record(round_num, cohort)
        self._tally.add(len(cohort) if isinstance(cohort, Sized) else 0, metrics)
        return keyed_by_client(as_dict(metrics), ids) | _learning_rates(self.state)

    def _states_of(self, ids: list[Any] | None) -> list[Any]:
        assert self.client_states is not None
        if ids is None:
            raise FedtypesTypeError(
                "this process keeps a state for each client, so the loop must know who was selected",
                hint="select by a `ClientSelection`, or return a dict from client ids to datasets",
            )
        if self._unclaimed and warn_of_strangers(self._unclaimed, ids, are_all=False):
            self._unclaimed = []
        return self.client_states.get(ids)

    def _next(self, given: Round) -> tuple[Any, Any, Any]:
        """The state, the metrics and the clients' states after a round. It changes nothing."""
        if given.client_states is not None:
            state, metrics, states = self._next_with_states(given)
            return state, metrics, states
        result = self.process.next(given.state, given.datasets)
        return (result, {}, None) if self._gives_state_alone else (*_state_and_metrics(result), None)

    def dropped_clients(self, known: Collection[Any]) -> list[Any]:
        # The server never learns who was dropped, so the round runs again with data for only some clients.
        # The others stay in it, empty, so that each client keeps its position and with that its random key.
        if (given := self._failed_round) is None or not isinstance(given.datasets, Sequence):
            return []
        ids = range(len(given.datasets)) if given.ids is None else given.ids
        if given.dropped <= sum(name in known for name in ids):
            return []

        def count_among(positions: Sequence[int]) -> int:
            datasets = [
                each if i in positions else shortened(each, 0) for i, each in enumerate(given.datasets)
            ]
            return count_dropped(dict(named_leaves(self._next(given._replace(datasets=datasets))[1])))

        # A process may refuse empty clients, or warn of them.
        with contextlib.suppress(FedtypesError), warnings.catch_warnings(action="ignore"):
            return [ids[i] for i in search(range(len(ids)), given.dropped, count_among)]
        return []

    def _next_with_states(self, given: Round) -> Any:
        return self.process.next(given.state, given.datasets, given.client_states)

    def totals(self, round_num: int) -> dict[str, Any]:
        totals = self._tally.totals()
        if self.budget is not None:
            totals["privacy"] = self.budget.totals(round_num)
        return totals

    def reason_to_stop(self, round_num: int) -> str | None:
        if self.budget is None or self.budget.allows(round_num):
            return None
        return f"one more round would exceed epsilon {self.budget.target_epsilon}"

    def snapshot(self) -> Any:
        accounts = {account.field: account.snapshot() for account in self._accounts}
        return {"state": self.state, **self._tally.snapshot(), **accounts, **self._stored(self.client_states)}

    def model(self) -> dict[str, Any]:
        return {
            "state": self.state,
            **self._stored(None if self.client_states is None else self.client_states._copy()),
        }

    def _stored(self, store: ClientStateStore | None) -> dict[str, Any]:
        if store is None or self._initialize_client is None:
            return {}
        entry = StructType([TensorType(str), self._initialize_client.type_signature.result], tuple)
        # As JSON, so that the ids 7 and "7" stay apart.
        return {"client_states": LazySequence(entry, lambda: ((json.dumps(i), x) for i, x in store.items()))}

    def restore(self, snapshot: Any) -> None:
        self.set_model(snapshot)
        self._tally.restore(snapshot)
        for account in self._accounts:
            account.restore(snapshot[account.field])

    def set_model(self, model: Mapping[str, Any]) -> None:
        self.state = model["state"]
        if self.client_states is not None:
            self.client_states.clear()
            for client_id, state in model["client_states"]:
                self.client_states.update([json.loads(client_id)], [state])


def _state_and_metrics(result: Any) -> tuple[Any, Any]:
    """The metrics are the second of two fields, or else all fields after the first."""
    (_, state), *rest = fields_of(result) or []
    return state, rest[0][1] if len(rest) == 1 else {name or str(i): x for i, (name, x) in enumerate(rest)}


def _learning_rates(state: Any) -> dict[str, Any]:
    """Rates that a process adapts live in its state, and users want their curves."""
    return {f"state/{name}": leaf for name, leaf in named_leaves(state) if name.endswith("/learning_rate")}
