"""The models that a run is judged by: the server's, or each client's own."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedtypes import algorithms
from fedtypes.algorithms.attacks.roles import HOSTILE
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.experiments.config.sections import HeldOut
from fedtypes.simulation.experiments.config.toml import config_error
from fedtypes.simulation.experiments.setup import Setup
from fedtypes.simulation.training.export import save_weights
from fedtypes.simulation.training.personal import PersonalModels


@attrs.frozen
class Scorer:
    """Functions of the process's state.

    Attributes:
        evaluate: Gives the metrics on all the test data.
        evaluate_clients: Gives them for each client of the test data by its id, if it has clients.
        save: Takes a path first, and writes the weights that were scored.
    """

    evaluate: Callable[[Any], Any]
    evaluate_clients: Callable[[Any], dict[Any, Any]]
    save: Callable[[Path, Any], None]


def scorer_for(setup: Setup, process: Any, client_states: ClientStateStore | None = None) -> Scorer:
    """The scorer of each client's own model if the process names one, and else of the server's."""
    is_personal = getattr(process, "has_personal_weights", False)
    return _personal(setup, process, client_states) if is_personal else _of_server(setup, process)


def _with_backdoor(scorer: Scorer, setup: Setup, cases: Callable[[Any], Iterable[tuple[Any, Any]]]) -> Scorer:
    """Adds a backdoor's success rate, if there is one: its mean over a state's pairs of weights and data."""
    if not isinstance(setup.attack, algorithms.attacks.Backdoor):
        return scorer
    success_rate = setup.attack.build_success_rate(setup.model)

    def evaluate(state: Any) -> Any:
        rates = [rate for case in cases(state) if not np.isnan(rate := success_rate(*case))]
        return {**scorer.evaluate(state), "backdoor_success_rate": np.mean(rates or [np.nan])}

    return attrs.evolve(scorer, evaluate=evaluate)


def _of_server(setup: Setup, process: Any) -> Scorer:
    model, population, weights = setup.model, setup.population, process.get_model_weights
    evaluation, pooled = algorithms.build_centralized_evaluation(model), _pooled_test_data(setup)
    # Such as those that `test.clients` holds out. Once a partition has mixed the clients, they mean nothing.
    has_other_clients = setup.config.partition is None and len(population.test.client_ids) > 1

    def evaluate_clients(state: Any) -> dict[Any, Any]:
        if not (population.tests_each_client or has_other_clients):
            return {}
        cohort = ClientSelection(population.test, batch_size=_batch_size(setup))(0)
        metrics = algorithms.build_fed_eval(model, per_client=True)(weights(state), cohort)
        return dict(zip(cohort.client_ids, metrics["per_client"], strict=True))

    scorer = Scorer(
        lambda state: evaluation(weights(state), pooled),
        evaluate_clients,
        lambda path, state: save_weights(path, model, weights(state)),
    )
    return _with_backdoor(scorer, setup, lambda state: [(weights(state), pooled)])


def _personal(setup: Setup, process: Any, client_states: ClientStateStore | None) -> Scorer:
    algorithm, test = setup.config.algorithm, setup.population.test
    if not setup.population.tests_each_client:
        cause = (
            "`local_weights`" if algorithm.get("local_weights") else f"the algorithm {algorithm['kind']!r}"
        )
        hint = "hold out a `test.fraction`, with `test.per_client = true` if there is a [partition]"
        raise config_error(f"{cause} needs test data that belongs to the training clients", hint)
    models = PersonalModels(setup.model, process, setup.selection, client_states)
    evaluate = functools.partial(models.evaluate, test_data=test, batch_size=_batch_size(setup))

    def evaluate_clients(state: Any) -> dict[Any, Any]:
        ids = ClientSelection(test)(0).client_ids
        return dict(zip(ids, evaluate(state, per_client=True)["per_client"], strict=True))

    def of_honest_clients(state: Any) -> Iterator[tuple[Any, Any]]:
        ids = setup.population.train.client_ids
        members = dict(zip(ids, setup.selection.cohort(range(len(ids)), 0), strict=True))
        tests = ClientSelection(test, batch_size=_batch_size(setup))(0)
        for name, data in zip(tests.client_ids, tests, strict=True):
            if not members[name].settings[HOSTILE]:
                yield models.weights(state, name), data

    return _with_backdoor(Scorer(evaluate, evaluate_clients, models.save), setup, of_honest_clients)


def _batch_size(setup: Setup) -> int:
    return HeldOut(**setup.config.test).batch_size


def _pooled_test_data(setup: Setup) -> Any:
    return setup.population.test.create_dataset_from_all_clients().batch(_batch_size(setup))
