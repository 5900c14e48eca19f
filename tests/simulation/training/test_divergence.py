import warnings

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.learning import layers, losses, metrics, optimizers
from fedtypes.program import CSVFileReleaseManager, FileProgramStateManager, MemoryReleaseManager
from fedtypes.simulation import (
    ClientData,
    ClientSelection,
    ClientStateStore,
    EarlyStopping,
    VirtualClock,
    load_weights,
    run_training_process,
    save_weights,
)

pytestmark = pytest.mark.usefixtures("evaluator")

TOWNS = ["bern", "lima", "oslo", "pune", "riga"]
SGD = optimizers.build_sgdm(0.125)
MODEL = ft.learning.from_layers(
    [layers.Dense(1, kernel_initializer="zeros")],
    {"x": "float32[?,1]", "y": "float32[?]"},
    losses.MeanSquaredError(),
    [metrics.MeanAbsoluteError()],
)
FED_AVG = algorithms.build_weighted_fed_avg(MODEL, SGD)
FED_PER = algorithms.build_weighted_fed_avg(MODEL, SGD, local_weights=["dense/bias"])
PLATEAU = algorithms.create_reduce_lr_on_plateau(0.1)
PROCESSES = {
    "fed_avg": lambda: FED_AVG,
    "stateful": lambda: FED_PER,
    "adaptive": lambda: algorithms.build_adaptive_fed_avg(MODEL, PLATEAU, PLATEAU),
    "simple": lambda: algorithms.simple_fedavg.build_federated_averaging_process(MODEL),
    "gossip": lambda: algorithms.build_decentralized_sgd(MODEL, SGD, algorithms.topologies.ring(5)),
    "buffered": lambda: algorithms.build_fed_buff(MODEL, SGD, buffer_size=5),
}


def select(spoiled=(), ids=TOWNS):
    """Client `i` has one row, whose label is `i + 1`."""
    x = np.float32([[np.nan if name in spoiled else 1] for name in ids])
    rows = {"x": x, "y": np.arange(1, len(ids) + 1, dtype=np.float32)}
    return ClientSelection(ClientData.from_arrays(rows, ids), batch_size=1)


def train(process, selection, rounds=3, **options):
    """The released metrics, and the warnings in words."""
    memory = MemoryReleaseManager()
    with warnings.catch_warnings(record=True, action="always") as told:
        run_training_process(process, selection, rounds, metrics_managers=[memory], **options)
    assert all(warning.filename == __file__ for warning in told)
    return memory.values(), [warning.message.message for warning in told]


@pytest.mark.parametrize("name", PROCESSES)
def test_dropped_clients_are_named_once(name, capsys):
    _, told = train(PROCESSES[name](), select(["lima", "riga"]), progress=True)
    assert told == ["round 1 dropped 2 clients ('lima', 'riga') for results that are not finite"]
    assert capsys.readouterr().out.splitlines()[-1].endswith("not finite 6 ('lima', 'riga')")


@pytest.mark.parametrize("name", PROCESSES)
def test_a_round_without_a_finite_client_measures_nan(name):
    released, told = train(PROCESSES[name](), select(TOWNS))
    measured = released[3].get("train") or released[3].get("during_training") or released[3]
    assert np.isnan([measured["loss"], measured["mean_absolute_error"]]).all()
    assert len(told) == 1 and "'bern'" in told[0] and "diverged" in told[0]


def test_a_sound_run_tells_nothing(capsys):
    assert train(FED_AVG, select(), progress=True)[1] == []
    assert "finite" not in capsys.readouterr().out


def test_a_client_that_fails_later_is_named_then_and_without_ids_by_its_position(backend):
    _, told = train(FED_AVG, lambda n: select(TOWNS[1 : 2 + (n > 2)])(n), 4)
    assert [text.split(" for ")[0] for text in told] == [
        "round 1 dropped 1 client ('lima')",
        "round 3 dropped 2 clients ('oslo', ...)",
    ]
    assert "(3)" in train(FED_AVG, lambda n: list(select(["pune"])(n)))[1][0]
    assert "('pune')" in train(FED_AVG, select(["pune"]), clock=VirtualClock(1.0))[1][0]


def test_a_round_in_which_every_weight_is_zero_is_told(capsys):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, client_weighting=lambda _: 0.0)
    assert train(process, select(), progress=True)[1] == ["round 1 was skipped, although clients trained"]
    assert capsys.readouterr().out.endswith("skipped rounds 3\n")


@pytest.mark.parametrize("monitor", ["train/loss", "train/mean_absolute_error", "evaluation/loss"])
def test_a_diverged_round_is_never_the_best(monitor):
    scores = iter([9.0, 5.0, 1.0, 0.5, 0.1])
    released, _ = train(
        FED_AVG,
        lambda n: select(TOWNS if n > 1 else ())(n),
        9,
        evaluation_fn=lambda _: {"loss": next(scores)},
        early_stopping=EarlyStopping(monitor, patience=2),
    )
    assert list(released) == [0, 1, 2, 3]


def test_a_score_of_no_examples_is_never_the_best():
    scores = [(9.0, 1), (5.0, 1), (0.0, 0), (4.0, 1), (6.0, 1), (3.0, 1)]
    state = run_training_process(
        FED_AVG,
        select(),
        5,
        lambda state: dict(zip(("loss", "num_examples"), scores[state.round_num])),
        early_stopping=EarlyStopping(patience=1, restore_best_weights=True),
    )
    assert state.round_num == 3


@pytest.mark.parametrize("breaks", [(), (3,), (1, 4)])
def test_early_stopping_restores_the_best_round_also_after_resuming(tmp_path, breaks):
    best_store = ClientStateStore(FED_PER.initialize_client)
    best = run_training_process(FED_PER, select(), 2, client_states=best_store)
    for rounds in (*breaks, 20):
        store = ClientStateStore(FED_PER.initialize_client, memory_limit=700)
        state = run_training_process(
            FED_PER,
            select(),
            rounds,
            lambda state: {"loss": abs(state.round_num - 2.0)},
            program_state_manager=FileProgramStateManager(tmp_path, keep_total=1),
            client_states=store,
            early_stopping=EarlyStopping(patience=4, restore_best_weights=True),
        )
    ft.tree_map(np.testing.assert_array_equal, (state, store.get(TOWNS)), (best, best_store.get(TOWNS)))
    assert (tmp_path / "program_state_6.safetensors").exists()


@pytest.mark.parametrize("form", ["selection", "dict", "clock", "asynchronous", "call"])
def test_an_error_names_the_client_and_the_layer(form, backend):
    rows = {"x": np.int32([0, 1, 7]), "y": np.float32([1, 1, 1])}
    selection = ClientSelection(ClientData.from_arrays(rows, TOWNS[:3]), batch_size=1)
    model = ft.learning.from_layers(
        [layers.Embedding(5, 1, name="tokens")], selection.element_type, MODEL.loss
    )
    build = algorithms.build_fed_async if form == "asynchronous" else algorithms.build_weighted_fed_avg
    process = build(model, SGD)
    with pytest.raises(ft.FedtypesError, match="client oslo: layer 'tokens': the index or label 7") as caught:
        if form == "call":
            algorithms.build_fed_eval(model)(model.initial_weights, selection(0))
        chosen = (lambda n: dict(zip(TOWNS, selection(n)))) if form == "dict" else selection
        run_training_process(process, chosen, 3, clock=VirtualClock(1.0) if form == "clock" else None)
    assert (caught.value.client, caught.value.client_id) == (2, "oslo")
    with pytest.raises(ft.FedtypesError, match=r"FT102\]: layer 'tokens': the index"):
        model.predict(model.initial_weights, [7])


@pytest.mark.parametrize("by_dict", [False, True])
def test_stored_ids_that_no_client_has_are_reported(by_dict):
    selection = select(ids=["0", "1"])
    chosen = (lambda n: dict(zip("01", selection(n)))) if by_dict else selection
    for stored, expected in ((0, ["states are stored under 1 id that no client has, such as 0"]), ("0", [])):
        store = ClientStateStore(FED_PER.initialize_client)
        store.update([stored], [FED_PER.initialize_client()])
        assert train(FED_PER, chosen, client_states=store)[1] == expected


def test_training_metrics_by_client(backend, tmp_path):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, per_client=True)
    each = train(process, select(["oslo"]), 1)[0][1]["train"]["per_client"]
    np.testing.assert_equal(
        {name: row["loss"] for name, row in each.items()}, dict(zip(TOWNS, [1, 4, np.nan, 16, 25]))
    )
    assert [row["non_finite_clients"] for row in each.values()] == [0, 0, 1, 0, 0]
    run_training_process(process, select(), 1, metrics_managers=[CSVFileReleaseManager(tmp_path / "m.csv")])
    assert "train/per_client/lima/loss" in (tmp_path / "m.csv").read_text()


def test_only_metrics_by_client_are_collected():
    def collects(**options):
        process = algorithms.build_adaptive_fed_avg(MODEL, PLATEAU, PLATEAU, **options)
        return "federated_collect" in {x.intrinsic for x in ft.analyze_traffic(process.next).transfers}

    assert collects(per_client=True) and not collects()


def test_personal_weights_are_saved_for_each_client(tmp_path):
    store, path = ClientStateStore(FED_PER.initialize_client), tmp_path / "w.safetensors"
    state = run_training_process(FED_PER, select(), 1, client_states=store)
    save_weights(path, MODEL, FED_PER.get_model_weights(state), client_states=store)
    for label, name in enumerate(TOWNS, 1):
        assert [w.item() for w in load_weights(path, MODEL, client_id=name).trainable] == [0.75, label / 4]
    with pytest.raises(ft.FedtypesError, match="no client 'rome'"):
        load_weights(path, MODEL, client_id="rome")
