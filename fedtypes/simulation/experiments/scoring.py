"""The models that a run is judged by: the server's, or each client's own."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from fedtypes import algorithms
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
    """A backdoor's success is always measured on the server's model."""
    is_personal = getattr(process, "has_personal_weights", False)
    scorer = _personal(setup, process, client_states) if is_personal else _of_server(setup, process)
    if not isinstance(setup.attack, algorithms.attacks.Backdoor):
        return scorer
    success_rate, pooled = setup.attack.build_success_rate(setup.model), _pooled_test_data(setup)
    name = "server_backdoor_success_rate" if is_personal else "backdoor_success_rate"

    def evaluate(state: Any) -> Any:
        return {**scorer.evaluate(state), name: success_rate(process.get_model_weights(state), pooled)}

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

    return Scorer(
        lambda state: evaluation(weights(state), pooled),
        evaluate_clients,
        lambda path, state: save_weights(path, model, weights(state)),
    )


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

    return Scorer(evaluate, evaluate_clients, models.save)


def _batch_size(setup: Setup) -> int:
    return HeldOut(**setup.config.test).batch_size


def _pooled_test_data(setup: Setup) -> Any:
    return setup.population.test.create_dataset_from_all_clients().batch(_batch_size(setup))
