"""Frozen weights are used as they are set, and are never uploaded or copied."""

import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.learning import ForwardOutput, Model, ModelWeights, losses, optimizers

RNG = np.random.default_rng(0)
TABLE, OTHER_TABLE = RNG.normal(size=(2, 250_000, 4)).astype(np.float32)
HEAD = RNG.normal(size=(4, 1)).astype(np.float32)
ROWS = {"x": RNG.integers(0, len(TABLE), 24, np.int32), "y": RNG.normal(size=(24, 1)).astype(np.float32)}
SELECTION = simulation.ClientSelection(simulation.ClientData.from_arrays(ROWS, list("abc" * 8)), batch_size=4)
BATCH, LOSS = {"x": "int32[?]", "y": "float32[?,1]"}, losses.MeanSquaredError()
SGD, PLATEAU = optimizers.build_sgdm(0.05), algorithms.create_reduce_lr_on_plateau(0.05)
PRIVATE = algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, 3, 1.0)

BUILDERS = {
    "fed_avg": lambda model: algorithms.build_weighted_fed_avg(model, SGD),
    "private": lambda model: algorithms.build_unweighted_fed_avg(
        model, SGD, model_aggregator=PRIVATE, non_trainable="frozen"
    ),
    "fed_per": lambda model: algorithms.build_weighted_fed_avg(model, SGD, local_weights=["steps"]),
    "fed_prox": lambda model: algorithms.build_weighted_fed_prox(model, 0.1, SGD),
    "fed_sgd": lambda model: algorithms.build_fed_sgd(model, SGD),
    "fed_pa": lambda model: algorithms.build_fed_pa(model, SGD, num_epochs=2),
    "mime_lite": lambda model: algorithms.build_weighted_mime_lite(model, SGD),
    "adaptive": lambda model: algorithms.build_adaptive_fed_avg(model, PLATEAU, PLATEAU),
    "scaffold": lambda model: algorithms.build_scaffold(model, SGD, num_clients=3),
    "simple_fedavg": algorithms.simple_fedavg.build_federated_averaging_process,
    "fed_async": lambda model: algorithms.build_fed_async(model, SGD),
    "fed_buff": lambda model: algorithms.build_fed_buff(model, SGD, buffer_size=2),
    "semi_sync": lambda model: algorithms.build_semi_sync(model, SGD),
    "decentralized": lambda model: algorithms.build_decentralized_sgd(
        model, SGD, algorithms.topologies.ring(3)
    ),
}


def embedding(table=TABLE, *, as_weight=True):
    """A frozen table, a trainable head, and a count that changes. Its twin has the table in a closure."""

    def forward(weights, batch, *, training, key):
        kept = weights.non_trainable
        rows = np.take(kept["table"] if as_weight else ft.ops.asarray(table), batch["x"], axis=0)
        return ForwardOutput(
            rows @ weights.trainable["head"], non_trainable={**kept, "steps": kept["steps"] + 1}
        )

    kept = {"steps": np.float32(0), **({"table": table} if as_weight else {})}
    return Model(ModelWeights({"head": HEAD}, kept), BATCH, forward, LOSS)


MODEL, TWIN = embedding(), embedding(as_weight=False)


def table_of(weights):
    return weights.non_trainable["table"]


def train(process, rounds=2, **options):
    state = simulation.run_training_process(process, SELECTION, rounds, **options)
    return process.get_model_weights(state) if hasattr(process, "get_model_weights") else state.model


def traffic_of(process):
    return ft.analyze_traffic(getattr(process, "exchange", None) or process.next)


def copies_made(function):
    """The most memory that a call takes, in tables."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / TABLE.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", BUILDERS)
def test_a_builder_trains_and_sends_as_if_they_were_constants(name):
    process, twin = BUILDERS[name](MODEL), BUILDERS[name](TWIN)
    found, expected = train(process), train(twin)
    assert not np.allclose(found.trainable["head"], HEAD)
    np.testing.assert_array_equal(found.trainable["head"], expected.trainable["head"])
    assert found.non_trainable["steps"] == expected.non_trainable["steps"]
    assert table_of(found) is table_of(MODEL.initial_weights)
    sent, least = traffic_of(process), traffic_of(twin)
    assert (sent.download, sent.upload, sent.per_neighbor) == (
        least.download,
        least.upload,
        least.per_neighbor,
    )
    assert sent.download_once == (0 if name == "decentralized" else TABLE.nbytes)


@pytest.mark.parametrize("name", ["fed_avg", "fed_buff", "decentralized"])
def test_a_run_makes_no_copy(name, backend):
    process = BUILDERS[name](MODEL)
    train(process, 1)
    with ft.LocalExecutor(backend=backend, devices=2):
        train(process, 1)
        assert copies_made(lambda: train(process)) < 0.9


def test_evaluation_makes_no_copy_and_downloads_them_once(backend):
    evaluation = algorithms.build_fed_eval(MODEL)
    loss = evaluation(MODEL.initial_weights, SELECTION(1))["loss"]
    np.testing.assert_allclose(loss, np.mean((TABLE[ROWS["x"]] @ HEAD - ROWS["y"]) ** 2), rtol=1e-5)
    assert copies_made(lambda: evaluation(MODEL.initial_weights, SELECTION(1))) < 0.5
    assert str(ft.analyze_traffic(evaluation.next)).endswith("1 round trip, and 4.0 MB down once")


@pytest.mark.parametrize("how", ["set_model_weights", "update_struct"])
def test_values_that_a_program_sets_are_used_and_copied_once(how, backend):
    process, given = BUILDERS["fed_avg"](MODEL), OTHER_TABLE.copy()
    weights = ModelWeights({"head": HEAD}, {"steps": np.float32(0), "table": given})
    if how == "set_model_weights":
        state = process.set_model_weights(process.initialize(), weights)
    else:
        state = ft.update_struct(process.initialize(), global_model_weights=weights)
    first, _ = process.next(state, SELECTION(1))
    given[:] = 0
    second, _ = process.next(first, SELECTION(2))
    found = process.get_model_weights(second)
    assert table_of(found) is table_of(first.global_model_weights)
    np.testing.assert_array_equal(table_of(found), OTHER_TABLE)
    with ft.LocalExecutor(backend="numpy"):
        expected = train(BUILDERS["fed_avg"](embedding(OTHER_TABLE, as_weight=False)))
    np.testing.assert_allclose(found.trainable["head"], expected.trainable["head"], rtol=1e-5)


def test_small_ones_come_back_as_arrays_that_may_be_written_to():
    model = embedding(TABLE[:10])
    process = BUILDERS["fed_avg"](model)
    table_of(process.get_model_weights(process.initialize()))[:] = 0
    np.testing.assert_array_equal(table_of(model.initial_weights), TABLE[:10])


@pytest.mark.parametrize("name", ["fed_avg", "fed_buff", "decentralized"])
def test_a_resumed_run_holds_them_once(name, tmp_path):
    process, manager = BUILDERS[name](MODEL), ft.program.FileProgramStateManager(tmp_path)
    options = {"program_state_manager": manager, "rounds_per_saving_program_state": 10}
    train(process, 1, **options)
    found = train(process, 2, **options)
    assert table_of(found) is table_of(MODEL.initial_weights)
    np.testing.assert_array_equal(found.trainable["head"], train(process).trainable["head"])


@pytest.mark.parametrize("memory_limit", [0, 2**20])
def test_clients_hold_one_copy_between_them(memory_limit):
    weights = ModelWeights({"head": HEAD}, {"steps": np.float32(0), "table": OTHER_TABLE})
    with simulation.ClientStateStore(
        BUILDERS["decentralized"](MODEL).initialize_client, memory_limit
    ) as store:
        store.update(["a", "b"], [weights, weights])
        a, b, new = map(table_of, store.get(["a", "b", "c"]))
        assert np.shares_memory(a, b) and store.memory_used < 2000
        np.testing.assert_array_equal(a, OTHER_TABLE)
        np.testing.assert_array_equal(new, TABLE)


def test_one_that_a_rule_changes_is_averaged_and_downloaded_in_each_round():
    class Halving(algorithms.ClientRule):
        def run(self, task):
            halved = ft.tree_map(lambda x: x / 2, task.weights.non_trainable)
            return algorithms.LocalResult(ModelWeights(task.weights.trainable, halved), task.evaluate())

    process = algorithms.build_algorithm(MODEL, Halving())
    np.testing.assert_allclose(table_of(train(process)), TABLE / 4, rtol=1e-5)
    traffic = traffic_of(process)
    assert traffic.download_once == 0 and min(traffic.download, traffic.upload) > TABLE.nbytes


def test_no_gradient_is_computed_for_them():
    weights_type = ft.learning.weights_type_from_model(MODEL)
    step = ft.numpy_computation(lambda w, batch: MODEL.loss_and_gradients(w, batch)[1], weights_type, BATCH)
    shapes = [var.type.shape for node in step._graph.walk() for var in node.outputs]
    assert HEAD.shape in shapes and not any(len(TABLE) in shape for shape in shapes)


def test_a_saved_round_keeps_its_traffic(tmp_path):
    process = BUILDERS["fed_avg"](MODEL)
    ft.save(process.next, tmp_path / "next.ftc")
    assert str(ft.analyze_traffic(ft.load(tmp_path / "next.ftc"))) == str(traffic_of(process))
