import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.algorithms import topologies
from fedtypes.learning import layers, optimizers
from tests.algorithms import linear
from tests.algorithms.linear import CLIENTS, DIVERGING, MODEL, START, assert_weights, flat, iterates
from tests.algorithms.on_clock import column, fixed, run, select

SGD = optimizers.build_sgdm(0.1)
PATH = topologies.from_edges([(0, 1), (1, 2)], 3)
PATH_MATRIX = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3
PAIR_MATRIX = np.array([[1, 0, 1], [0, 2, 0], [1, 0, 1]]) / 2


def test_against_numpy_on_a_graph_that_changes(backend):
    topology = topologies.from_edges(lambda n: [(0, 2)] if n == 1 else PATH.edges(), 3)
    process = algorithms.build_decentralized_sgd(MODEL, SGD, topology)
    models, distances = [START] * 3, []
    for matrix in (PATH_MATRIX, PAIR_MATRIX, PATH_MATRIX):
        models = matrix @ [iterates(w, batches, 0.1)[-1] for w, batches in zip(models, CLIENTS)]
        distances.append(np.sqrt(models.var(0).sum()))
    store = simulation.ClientStateStore(process.initialize_client)
    state, rows = run(process, 3, client_states=store)
    np.testing.assert_allclose(list(map(flat, store.get(["0", "1", "2"]))), models, rtol=2e-5, atol=2e-6)
    assert_weights(process, state, models.mean(0))
    assert column(rows, "consensus_distance") == pytest.approx(distances, rel=1e-4)


@pytest.mark.parametrize("model", [MODEL, linear.build_model(layers.BatchNormalization())])
def test_on_the_complete_graph_it_is_unweighted_fed_avg(model):
    gossip, rows = run(algorithms.build_decentralized_sgd(model, SGD, topologies.complete(3)), 3)
    plain, expected = run(algorithms.build_unweighted_fed_avg(model, SGD), 3)
    np.testing.assert_allclose(flat(gossip.global_model_weights), flat(plain.global_model_weights), atol=1e-5)
    assert rows[-1]["train"] == pytest.approx(expected[-1]["train"], rel=1e-5)
    assert max(column(rows, "consensus_distance")) < 1e-6


def test_gossip_keeps_the_mean_and_shrinks_the_distance():
    topology, rng = topologies.small_world(12, 4, 0.5, redraw=True), np.random.default_rng(0)
    process = algorithms.build_decentralized_sgd(MODEL, SGD, topology)
    models = [ft.tree_map(lambda w: rng.normal(size=w.shape), MODEL.initial_weights) for _ in range(12)]
    mean, distances, state = np.mean(list(map(flat, models)), 0), [], process.initialize()
    for round_num in range(5):
        state, _, models = process.next(state, [[]] * 12, models, topology.mixing(round_num))
        state, observed = process.observe(state, models)
        assert_weights(process, state, mean)
        distances.append(observed["consensus_distance"])
    assert np.all(np.diff(distances) < 0)


def test_a_client_that_diverges_mixes_its_old_copy():
    process = algorithms.build_decentralized_sgd(MODEL, SGD, topologies.ring(2))
    state, [row] = run(process, 1, None, select([CLIENTS[0], DIVERGING]))
    assert_weights(process, state, (iterates(START, CLIENTS[0], 0.1)[-1] + START) / 2)
    assert row["train"]["non_finite_clients"] == 1


def test_models_go_to_peers_and_only_metrics_to_the_server():
    traffic = ft.analyze_traffic(algorithms.build_decentralized_sgd(MODEL, SGD, PATH).next)
    wide = linear.build_model(layers.Dense(50))
    wider = ft.analyze_traffic(algorithms.build_decentralized_sgd(wide, SGD, PATH).next)
    assert (traffic.per_neighbor, wider.per_neighbor) == (4 * 8, 4 * 302)
    assert (traffic.upload, traffic.download) == (wider.upload, wider.download)


def test_a_round_lasts_until_the_slowest_has_reached_all_its_neighbours():
    process = algorithms.build_decentralized_sgd(MODEL, SGD, PATH)
    traffic = ft.analyze_traffic(process.next)
    _, [row] = run(process, 1, fixed(1, 1, 5, bandwidth=1))
    assert row["virtual_time_in_seconds"] == 1 + traffic.download + traffic.upload + 2 * (32 + 32)


def test_ten_thousand_clients_on_a_ring_need_no_dense_matrix():
    count, data = 10_000, ft.Dataset.from_tensor_slices(CLIENTS[1][0]).batch(4)
    with ft.LocalExecutor():
        process = algorithms.build_decentralized_sgd(MODEL, SGD, topologies.ring(count))
        state, first = process.initialize(), process.initialize_client()
        process.next(state, [data], [first], topologies.ring(1).mixing())  # Compiling is not to be measured.
        tracemalloc.start()
        try:
            mixing = topologies.ring(count).mixing()
            *_, models = process.next(state, [data] + [data.take(0)] * (count - 1), [first] * count, mixing)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < count**2 / 2  # Half a byte for each pair.
    moved = [i for i, own in enumerate(models) if not np.allclose(flat(own), START, atol=1e-5)]
    assert moved == [0, 1, count - 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": select(CLIENTS[:2])}, "the topology has 3 clients, and the run has 2"),
        ({"selection": select(CLIENTS[:2]), "clock": fixed(1, 1)}, "the topology has 3 clients"),
        ({"selection": select(CLIENTS * 2), "clock": fixed(*[1] * 6)}, "the topology has 3 clients"),
        ({"selection": select(CLIENTS * 3, 3)}, "other clients than the last"),
        ({"clock": fixed(1, 1, 1, dropout_rate=0.1)}, "gossip has no dropouts"),
    ],
)
def test_every_client_must_take_part(options, message):
    with pytest.raises(ValueError, match=message):
        run(algorithms.build_decentralized_sgd(MODEL, SGD, PATH), 3, **options)


@pytest.mark.parametrize(
    ("name", "stand_in", "message"),
    [
        (
            "next_fn",
            "observe",
            "`next` must take the state, the clients' data, their states and their mixing",
        ),
        ("observe", "next", "`observe` must take"),
        ("get_model_weights", "observe", "`get_model_weights` must take"),
        ("initialize_client", "get_model_weights", "`initialize_client` must take no argument"),
        ("topology", "next", "`topology` must be a Topology"),
    ],
)
def test_the_template_checks_its_parts(name, stand_in, message):
    good = algorithms.build_decentralized_sgd(MODEL, SGD, PATH)
    parts = {
        key: getattr(good, key) for key in ("initialize_client", "observe", "get_model_weights", "topology")
    }
    with pytest.raises(TypeError, match=message):
        algorithms.DecentralizedProcess(
            good.initialize, **{"next_fn": good.next, **parts, name: getattr(good, stand_in)}
        )
