"""What the loop advances, round by round."""

import abc
import json
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from fedtypes.core.containers import describe, fields_of
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.templates import IterativeProcess
from fedtypes.core.types import StructType, TensorType
from fedtypes.program.release.managers import named_leaves
from fedtypes.program.state.checkpoints import LazySequence
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.data.census import count_examples
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.budget import Budget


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
        named = dict(named_leaves(metrics))
        self._examples += int(next((named[name] for name in _EXAMPLE_COUNTS if name in named), 0))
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


class ProcessTrainer(Trainer):
    """Calls a process's `next` on one cohort after another, and keeps its clients' states."""

    def __init__(
        self,
        process: IterativeProcess,
        select: Callable[[int], Any],
        client_states: ClientStateStore | None = None,
        budget: Budget | None = None,
    ) -> None:
        if not isinstance(process, IterativeProcess):
            raise FedtypesTypeError(
                f"expected a process with `initialize` and `next`, found {describe(process)}"
            )
        if not callable(select):
            raise FedtypesTypeError(
                f"expected a function that selects a round's data, found {describe(select)}"
            )
        self._initialize_client = getattr(process, "initialize_client", None)
        if self._initialize_client is None and client_states is not None:
            raise FedtypesTypeError("this process has no stateful clients, so it takes no `client_states`")
        if self._initialize_client is not None and client_states is None:
            client_states = ClientStateStore(self._initialize_client)
        self.process, self._select, self.client_states, self.budget = process, select, client_states, budget
        self._gives_state_alone = process.state_type.is_assignable_from(process.next.type_signature.result)
        self.state, self._tally = process.initialize(), Tally(select)

    def step(self, round_num: int) -> dict[str, Any]:
        return self.train(round_num, self._select(round_num))

    def train(self, round_num: int, cohort: Any) -> dict[str, Any]:
        """Runs one round on this cohort, whichever would be selected."""
        if self.client_states is not None:
            ids, cohort = _identified(cohort)
            states = self.client_states.get(ids)
            self.state, metrics, states = self._next_with_states(round_num, ids, cohort, states)
            self.client_states.update(ids, states)
        elif self._gives_state_alone:
            self.state, metrics = self.process.next(self.state, _datasets(cohort)), {}
        else:
            self.state, metrics = _state_and_metrics(self.process.next(self.state, _datasets(cohort)))
        self._tally.add(len(cohort) if isinstance(cohort, Sized) else 0, metrics)
        return as_dict(metrics) | _learning_rates(self.state)

    def _next_with_states(self, round_num: int, ids: list[Any], cohort: Any, states: Any) -> Any:
        return self.process.next(self.state, cohort, states)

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
        snapshot = {"state": self.state, **self._tally.snapshot()}
        if self._initialize_client is not None:
            entry = StructType([TensorType(str), self._initialize_client.type_signature.result], tuple)
            snapshot["client_states"] = LazySequence(entry, self._entries)
        return snapshot

    def _entries(self) -> Iterator[Any]:
        assert self.client_states is not None
        # As JSON, so that the ids 7 and "7" stay apart.
        return ((json.dumps(client_id), state) for client_id, state in self.client_states.items())

    def restore(self, snapshot: Any) -> None:
        self.state = snapshot["state"]
        self._tally.restore(snapshot)
        if self.client_states is not None:
            self.client_states.clear()
            for client_id, state in snapshot["client_states"]:
                self.client_states.update([json.loads(client_id)], [state])


_EXAMPLE_COUNTS = ("train/num_examples", "during_training/num_examples", "num_examples")


def _state_and_metrics(result: Any) -> tuple[Any, Any]:
    """The metrics are the second of two fields, or else all fields after the first."""
    (_, state), *rest = fields_of(result) or []
    return state, rest[0][1] if len(rest) == 1 else {name or str(i): x for i, (name, x) in enumerate(rest)}


def _learning_rates(state: Any) -> dict[str, Any]:
    """Rates that a process adapts live in its state, and users want their curves."""
    return {f"state/{name}": leaf for name, leaf in named_leaves(state) if name.endswith("/learning_rate")}


def _datasets(cohort: Any) -> Any:
    return list(cohort.values()) if isinstance(cohort, Mapping) else cohort


def _identified(cohort: Any) -> tuple[list[str], Any]:
    if not isinstance(cohort, Mapping) and not hasattr(cohort, "client_ids"):
        raise FedtypesTypeError(
            "this process keeps a state for each client, so the loop must know who was selected",
            hint="select by a `ClientSelection`, or return a dict from client ids to datasets",
        )
    return list(cohort) if isinstance(cohort, Mapping) else cohort.client_ids, _datasets(cohort)
