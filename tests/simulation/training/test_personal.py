"""Personal models in the training loop, in evaluation and in files; and settings that a selection fills."""

import collections

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.learning import layers, optimizers
from fedtypes.simulation import ById, ByShare, ClientSelection, ClientStateStore, PersonalModels
from tests.algorithms import linear

pytestmark = pytest.mark.usefixtures("evaluator")

SGD = optimizers.build_sgdm(0.1)
MODEL = linear.build_model(layers.Dropout(0.2), layers.Dense(3))


def population(seed, *sizes):
    rows = linear.make_client(seed, sum(sizes))[0]
    return simulation.ClientData.from_arrays(rows, np.repeat(np.arange(len(sizes)), sizes))


TRAIN, TEST = population(0, 9, 3, 6), population(1, 2, 5, 1)
SELECTION = ClientSelection(TRAIN, simulation.UniformSampler(3, 2), batch_size=4, shuffle=True)
PERSONAL = {
    "ditto": lambda: algorithms.build_ditto(MODEL, SGD),
    "fed_rep": lambda: algorithms.build_fed_rep(MODEL, SGD),
    "fine_tuning": lambda: algorithms.build_fed_avg_with_fine_tuning(MODEL, SGD),
    "ifca": lambda: algorithms.build_ifca(MODEL, SGD, num_clusters=2),
}


def store_of(process):
    return process.initialize_client and ClientStateStore(process.initialize_client, memory_limit=0)


@pytest.mark.parametrize("name", PERSONAL)
def test_the_models_that_are_scored_are_those_that_are_exported(name, tmp_path):
    process, log, path = PERSONAL[name](), ft.program.MemoryReleaseManager(), tmp_path / "w.safetensors"
    store = store_of(process)
    personal = PersonalModels(MODEL, process, SELECTION, store)
    state = simulation.run_training_process(
        process,
        SELECTION,
        2,
        lambda state: personal.evaluate(state, TEST),
        client_states=store,
        metrics_managers=[log],
    )
    personal.save(path, state)
    errors = []
    for client in TEST.client_ids:
        weights = simulation.load_weights(path, MODEL, client_id=client)
        linear.assert_same(weights, personal.weights(state, int(client)))
        batch = next(iter(TEST.create_dataset_for_client(client).batch(9)))
        errors.append((MODEL.predict(weights, batch["x"]) - batch["y"]) ** 2)
    assert log.values()[2]["evaluation/loss"] == pytest.approx(np.mean(np.concatenate(errors)))
    each = personal.evaluate(state, TEST, per_client=True, client_weighting="uniform")
    assert [row["loss"] for row in each["per_client"]] == pytest.approx(list(map(np.mean, errors)))
    assert each["loss"] == pytest.approx(np.mean(list(map(np.mean, errors))))
    linear.assert_same(simulation.load_weights(path, MODEL), process.get_model_weights(state))


@pytest.mark.parametrize("name", ["ditto", "ifca"])
def test_a_run_resumes_to_the_same_personal_models(name, tmp_path):
    def model_after(*stops, folder):
        for rounds in stops:
            process, manager = PERSONAL[name](), ft.program.FileProgramStateManager(folder)
            store = store_of(process)
            state = simulation.run_training_process(
                process, SELECTION, rounds, program_state_manager=manager, client_states=store
            )
        return PersonalModels(MODEL, process, SELECTION, store).weights(state, "1")

    linear.assert_same(model_after(1, 3, folder=tmp_path / "a"), model_after(3, folder=tmp_path / "b"))


def test_mistakes_with_personal_models_are_named():
    ditto = PERSONAL["ditto"]()
    with pytest.raises(ft.FedtypesError, match="no personal models"):
        PersonalModels(MODEL, algorithms.build_weighted_fed_avg(MODEL, SGD), SELECTION)
    with pytest.raises(ft.FedtypesError, match="must be a ClientStateStore"):
        PersonalModels(MODEL, ditto, SELECTION)
    personal = PersonalModels(MODEL, ditto, SELECTION, store_of(ditto))
    state = simulation.run_training_process(ditto, SELECTION, 1)
    with pytest.warns(ft.FedtypesWarning, match="the store is empty"):
        personal.weights(state, "0")
    with pytest.raises(ft.FedtypesError, match="client '3' has no training data"):
        personal.evaluate(state, population(1, 1, 1, 1, 1))


def test_personal_models_follow_preprocessing_in_the_round():
    process = PERSONAL["fine_tuning"]()
    batches = ft.numpy_computation(lambda rows: rows.batch(4), ft.SequenceType(TRAIN.element_type))
    composed = simulation.compose_dataset_computation_with_learning_process(batches, process)
    rows, state = TRAIN.create_dataset_for_client("0"), process.initialize()
    linear.assert_same(
        composed.get_personal_weights(state, [rows]), process.get_personal_weights(state, [rows.batch(4)])
    )


def values_of(source, name="rank", seed=0):
    selection = ClientSelection(population(0, *[1] * 10), settings={name: source}, seed=seed)
    assert [each.settings for each in selection(1)] == [each.settings for each in selection(2)[::-1]][::-1]
    return [each.settings[name] for each in selection(1)]


def test_shares_are_as_exact_as_whole_clients_allow_and_follow_the_seed_and_the_name():
    source = ByShare([2, 4, 8], [0.3, 0.14, 0.56])
    assert collections.Counter(values_of(source)) == {2: 3, 4: 1, 8: 6}
    assert values_of(source) == values_of(source)
    assert values_of(source, seed=1) != values_of(source) != values_of(source, "width")
    assert values_of(ById({3: 0.5}, 1)) == [1, 1, 1, 0.5, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"rank": ByShare([1, 2], [0.5, 0.6])}, "add up to 1"),
        (lambda: {"rank": ById({"7": 1}, 0)}, "'rank': there is no client '7'"),
        (lambda: {"rank": ById({"0": 1})}, "client '1' has no value"),
        (lambda: {"rank": {"0": 1}}, "found dict"),
        (lambda: {"rank": ByShare([1, "high"])}, "int and str"),
        (lambda: {"epochs": 0.5}, "must be an integer"),
        (lambda: {"epochs": 1, "steps": 2}, "not both"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(ft.FedtypesError, match=message):
        ClientSelection(TRAIN, settings=settings())


def test_each_epoch_drops_another_remainder():
    selection = ClientSelection(TRAIN, batch_size=4, epochs=5, shuffle=True, drop_remainder=True)
    assert selection.element_type == linear.BATCH
    batches = [batch["x"][:, 0] for batch in selection(1)[0]]
    assert (np.shape(batches), len(np.unique(batches))) == ((10, 4), 9)
    with pytest.warns(ft.FedtypesWarning, match="client '1' has 3 examples"):
        assert not list(selection(1)[1])
