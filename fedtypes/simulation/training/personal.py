"""Each client's own model, as a rule names it: its weights, its scores and its file."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import Any

from fedtypes.algorithms import ClientWeighting, LearningProcess, build_personal_eval
from fedtypes.core.checks import check_instance, check_path, choices
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.learning import Model, ModelWeights
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.cohorts import check_settings, naming_clients
from fedtypes.simulation.training.export import save_personal_weights

_CLIENTS_AT_ONCE = 16  # Whose models an export holds before it reduces them to what differs.


class PersonalModels:
    """The personal models of a process that has them, such as Ditto or one with `local_weights`.

    Args:
        selection: Gives each client's training data, to which some algorithms fit the model. Its sampler
            plays no part, and its clients need not be those that trained.
        client_states: The store that the training loop is given, if clients keep a state.
    """

    def __init__(
        self,
        model: Model,
        process: LearningProcess,
        selection: ClientSelection,
        client_states: ClientStateStore | None = None,
    ) -> None:
        check_instance("process", process, LearningProcess)
        check_instance("selection", selection, ClientSelection)
        takes: Any = process._personalization.type_signature.parameter
        check_settings(takes[1], selection)
        if process.initialize_client is not None:
            hint = "make `ClientStateStore(process.initialize_client)`, and give it to the training loop too"
            check_instance("client_states", client_states, ClientStateStore, hint)
        elif client_states is not None:
            raise FedtypesTypeError("this process has no stateful clients, so it takes no `client_states`")
        self._model, self._process, self._store = model, process, client_states
        self._evaluation = functools.cache(functools.partial(build_personal_eval, model, process))
        ids = selection.client_data.client_ids
        self._positions = {name: position for position, name in enumerate(ids)}
        # One cohort of all, so that a client's data has one order, whoever else is asked for.
        self._everyone = selection.cohort(range(len(ids)), 0)

    def evaluate(
        self,
        state: Any,
        test_data: ClientData,
        *,
        batch_size: int = 256,
        client_weighting: ClientWeighting | str = ClientWeighting.NUM_EXAMPLES,
        per_client: bool = False,
    ) -> Any:
        """The metrics of each client's model on its part of `test_data`, as `build_fed_eval` reports them."""
        tests = ClientSelection(test_data, batch_size=batch_size)(0)
        data, *states = self._inputs(state, tests.client_ids)
        evaluate = self._evaluation(client_weighting=client_weighting, per_client=per_client)
        with naming_clients(tests.client_ids):
            return evaluate(state, data, tests, *states)

    def weights(self, state: Any, client_id: str | int) -> ModelWeights:
        """One client's model."""
        return next(self._models(state, [str(client_id)]))[1]

    def save(self, path: str | PathLike[str], state: Any) -> None:
        """Writes the server's weights and the clients' as `save_weights` does, for `load_weights` to read."""
        shared = self._process.get_model_weights(state)
        models = self._models(state, list(self._positions))
        save_personal_weights(check_path("path", path), self._model, shared, models)

    def _models(self, state: Any, ids: Sequence[str]) -> Iterator[tuple[str, ModelWeights]]:
        for start in range(0, len(ids), _CLIENTS_AT_ONCE):
            some = ids[start : start + _CLIENTS_AT_ONCE]
            with naming_clients(some):
                models = self._process.get_personal_weights(state, *self._inputs(state, some))
            yield from zip(some, models)

    def _inputs(self, state: Any, ids: Sequence[str]) -> list[Sequence[Any]]:
        """These clients' training data and any states, each read when its turn comes."""
        for name in ids:
            if name not in self._positions:
                message = f"client {name!r} has no training data, so it has no personal model"
                raise FedtypesValueError(message, Code.COHORT, hint=choices(name, self._positions))
        data = _Fetched(ids, lambda name: self._everyone[self._positions[name]])
        if (store := self._store) is None:
            return [data]
        if getattr(state, "round_num", 0) and not len(store):
            hint = "give the training loop the same store, as `client_states=`"
            warn("the store is empty, so no personal model has been trained", Code.INCOMPLETE, hint=hint)
        return [data, _Fetched(ids, lambda name: store.get([name])[0])]


class _Fetched(Sequence[Any]):
    """A cohort that looks each client up by its id, for one thread at a time."""

    _travels_in_slices = True  # The store stays here, and each worker of a cluster gets its own clients.

    def __init__(self, ids: Sequence[str], fetch: Callable[[str], Any]) -> None:
        self._ids, self._fetch, self._lock = ids, fetch, threading.Lock()

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        with self._lock:
            return self._fetch(self._ids[index])
