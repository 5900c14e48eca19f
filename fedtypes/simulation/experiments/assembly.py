"""From a config to the things that a run needs."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import attrs

from fedtypes import algorithms
from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesError, FedtypesWarning, warn
from fedtypes.core.language.computation import Computation
from fedtypes.learning import Model
from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.experiments.config.attack import attack_part, attack_settings
from fedtypes.simulation.experiments.config.imports import keywords_of
from fedtypes.simulation.experiments.config.parts import blaming, build, maker
from fedtypes.simulation.experiments.config.sections import ALGORITHM_KEYWORDS, Config, Privacy
from fedtypes.simulation.experiments.config.settings import build_settings
from fedtypes.simulation.experiments.config.toml import Table, config_error
from fedtypes.simulation.experiments.dp_sgd import with_dp_sgd
from fedtypes.simulation.experiments.population import load_population
from fedtypes.simulation.experiments.preprocessing import preprocessed_model
from fedtypes.simulation.experiments.records import CLIENTS
from fedtypes.simulation.experiments.scoring import Scorer, scorer_for
from fedtypes.simulation.experiments.setup import Setup
from fedtypes.simulation.training.budget import FITTED_SCHEMA, AnyBudget, budget_of, sampling_of
from fedtypes.simulation.training.cohorts import shortened
from fedtypes.simulation.training.trainers.kinds import trainer_for
from fedtypes.simulation.training.trainers.trainer import Trainer


@attrs.frozen
class Experiment:
    """A run that is ready to start.

    Attributes:
        a_round: The computation of a round.
        topology: Who gossips with whom, if there is no server.
    """

    setup: Setup
    trainer: Trainer
    a_round: Computation
    scorer: Scorer
    budget: AnyBudget | None = None
    topology: algorithms.topologies.Topology | None = None


def assemble(config: Config) -> Experiment:
    """Loads the data, and builds the model and the algorithm."""
    population = load_population(config)
    count = len(population.train.client_ids)
    sampler = build(config.sampler, "sampler", {"population": count, "seed": config.seed})
    settings = build_settings(config.client.get("settings", {}))
    settings |= attack_settings(config.attack, population.train.client_ids, config.seed)
    options: Table = config.client | {"settings": settings}
    options["poisson_batches"] = config.dp_sgd is not None
    with blaming("client"):
        selection = ClientSelection(population.train, sampler, **options, seed=config.seed)
    supplied = {"seed": config.seed, "num_clients": count, "input_type": selection.element_type}
    if selection.settings_type:
        supplied["client_settings"] = selection.settings_type
    if (classes := population.num_classes) is not None:
        supplied["num_classes"] = classes
    model = preprocessed_model(
        config, supplied, lambda type_: _build_model(config, supplied | {"input_type": type_})
    )
    known = supplied | {"model": model} | _from_sampler(config, selection.sampler)
    known["dataset_epochs"] = config.client["epochs"]
    if config.attack is not None:
        known["attack"] = build(attack_part(config.attack), "attack", supplied)
    process = with_dp_sgd(config, selection, functools.partial(_build_algorithm, config, known))
    clock = build(config.clock, "clock", supplied)
    setup = Setup(config, population, selection, model, clock, known.get("attack"))
    for kind, prepare in _KINDS_OF_RUN.items():
        if isinstance(process, kind):
            return prepare(setup, process)
    wanted = " or ".join(kind.__name__ for kind in _KINDS_OF_RUN)
    raise config_error(f"`algorithm` must give a {wanted}, found {describe(process)}")


def _build_model(config: Config, supplied: dict[str, Any]) -> Model:
    model = build(_with_output_size(config.model, supplied.get("num_classes")), "model", supplied)
    if not isinstance(model, Model):
        hint = 'for PyTorch, write `kind = "torch"` and `module = "module:name"`'
        raise config_error(f"`model` must give an `ft.learning.Model`, found {describe(model)}", hint)
    return model


def _with_output_size(model: Table, classes: int | None) -> Table:
    """A last Dense layer without `units` has one for each class."""
    layers = model.get("layers")
    last = layers[-1] if model["kind"] == "layers" and isinstance(layers, list) and layers else None
    if classes is None or not isinstance(last, dict) or last["kind"] != "Dense":
        return model
    return model | {"layers": [*model["layers"][:-1], {"units": classes, **last}]}


def _from_sampler(config: Config, sampler: Any) -> dict[str, Any]:
    """What private aggregators need to know: the cohort's expected size, and the noise for a target."""
    size = sampler.rate * sampler.population if hasattr(sampler, "rate") else getattr(sampler, "size", None)
    supplied = {} if size is None else {"clients_per_round": size}
    if (aggregator := config.uncalibrated_aggregator()) is not None:
        privacy, restart_every = Privacy(**config.privacy or {}), aggregator.get("restart_every")
        assert privacy.target_epsilon is not None
        with blaming("privacy"):
            supplied["noise_multiplier"] = algorithms.calibrate_noise(
                privacy.target_epsilon,
                privacy.delta,
                sampling_of(sampler),
                config.rounds,
                restart_every,
                accountant=privacy.accountant,
            )
    return supplied


def _build_algorithm(config: Config, supplied: dict[str, Any], **options: Any) -> Any:
    arguments = config.algorithm | options
    takes, _ = keywords_of(maker(arguments["kind"], "algorithm"))
    for section, keywords in ALGORITHM_KEYWORDS.items():
        if (part := getattr(config, section)) is not None:
            arguments[next(keyword for keyword in keywords if keyword in takes)] = build(
                part, section, supplied
            )
    return build(arguments, "algorithm", supplied)


def _synchronous(setup: Setup, process: algorithms.LearningProcess) -> Experiment:
    budget = _budget(setup, process)
    store = None if process.initialize_client is None else ClientStateStore(process.initialize_client)
    trainer = trainer_for(process, setup.selection, setup.clock, store, budget)
    _warm_up(process, trainer.state, setup.selection)
    return Experiment(setup, trainer, process.next, scorer_for(setup, process, store), budget)


def _warm_up(process: algorithms.LearningProcess, state: Any, selection: ClientSelection) -> None:
    """Compiling belongs to the set-up, so it happens before the clock starts, on one client's first batch."""
    client_states = [] if process.initialize_client is None else [[process.initialize_client()]]
    # Some aggregators object to so small a cohort. Any real fault shows again in the first round.
    with (
        contextlib.suppress(FedtypesError),
        warnings.catch_warnings(action="ignore", category=FedtypesWarning),
    ):
        process.next(state, [_first_batch(selection)], *client_states)


def _asynchronous(setup: Setup, process: algorithms.AsynchronousProcess) -> Experiment:
    if process.get_model_weights is None:
        raise config_error("`algorithm` must give a process that has `get_model_weights`")
    trainer = trainer_for(process, setup.selection, setup.clock)
    start = trainer.snapshot()
    trainer.step(1)  # It compiles, and is then undone.
    trainer.restore(start)
    return _without_privacy(setup, process, trainer, process.exchange)


def _decentralized(setup: Setup, process: algorithms.DecentralizedProcess) -> Experiment:
    trainer = trainer_for(process, setup.selection, setup.clock)
    data, models = [_first_batch(setup.selection)], [process.initialize_client()]
    process.next(trainer.state, data, models, algorithms.topologies.complete(1).mixing())  # These compile.
    process.observe(trainer.state, models)
    return attrs.evolve(_without_privacy(setup, process, trainer, process.next), topology=process.topology)


def _without_privacy(setup: Setup, process: Any, trainer: Trainer, a_round: Computation) -> Experiment:
    if setup.config.privacy is not None:
        raise config_error(f"no epsilon holds for {setup.config.algorithm['kind']!r}", "remove [privacy]")
    return Experiment(setup, trainer, a_round, scorer_for(setup, process))


def _first_batch(selection: ClientSelection) -> Any:
    return shortened(selection.cohort([0], 0)[0], 1)


def _budget(setup: Setup, process: algorithms.LearningProcess) -> AnyBudget | None:
    """With a [privacy] section an epsilon must hold. Without one, it is reported if it does."""
    config = setup.config
    if config.privacy is None and config.dp_sgd is None and process.mechanism is None:
        return None
    privacy = attrs.asdict(Privacy(**config.privacy or {}))
    uncovered = ["test/*", "data/*", CLIENTS, *([FITTED_SCHEMA] if setup.population.is_fitted else [])]
    try:
        with blaming("privacy"):
            return budget_of(
                process, setup.selection, config.rounds, setup.clock, **privacy, uncovered=uncovered
            )
    except FedtypesError as error:
        if config.privacy is not None:
            raise
        warn(f"no epsilon is reported. {error.message}", Code.UNPROTECTED, hint=error.hint)
        return None


# How to run what the algorithm's builder gives, by its class.
_KINDS_OF_RUN: dict[type, Callable[[Setup, Any], Experiment]] = {
    algorithms.LearningProcess: _synchronous,
    algorithms.AsynchronousProcess: _asynchronous,
    algorithms.DecentralizedProcess: _decentralized,
}
