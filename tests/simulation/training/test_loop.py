import asyncio
import gc
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.learning import layers, losses, metrics, optimizers
from fedtypes.program import (
    AsyncExecutionContext,
    CSVFileReleaseManager,
    FileProgramStateManager,
    MemoryReleaseManager,
    NativeFederatedContext,
    PeriodicReleaseManager,
)
from fedtypes.simulation import (
    ClientData,
    ClientSelection,
    ClientStateStore,
    EarlyStopping,
    EpochSampler,
    PoissonSampler,
    TrainingBoard,
    UniformSampler,
    load_weights,
    run_training_process,
    save_weights,
)
from tests.boards import read_board

pytestmark = pytest.mark.usefixtures("evaluator")

RANDOM = np.random.default_rng(0)
LABELS = np.array([0, 0, 1, 2, 2, 2, 1, 0, 1, 1], np.int32)
DATA = ClientData.from_arrays(
    {"x": RANDOM.normal(size=(10, 2)).astype(np.float32), "y": LABELS}, list("aaabbcdddd")
)
MODEL = ft.learning.from_layers(
    [layers.Dense(3)],
    ClientSelection(DATA, batch_size=2).element_type,
    losses.SparseCategoricalCrossentropy(from_logits=True),
    [metrics.SparseCategoricalAccuracy()],
)
SGD = optimizers.build_sgdm(0.1)


@ft.federated_computation("int32@SERVER", "{int32}@CLIENTS")
def add_up(total, values):
    added = ft.federated_sum(values)
    return ft.federated_map(lambda a, b: a + b, (total, added)), {"added": added}


ADDING = ft.IterativeProcess(ft.federated_computation(lambda: ft.federated_value(0, ft.SERVER)), add_up)


def twice(round_num):
    return [round_num, round_num]


def private(factory=aggregators.DifferentiallyPrivateFactory.gaussian_fixed, **options):
    aggregator = factory(2.0, 2, 1.0, **options)
    return ft.algorithms.build_unweighted_fed_avg(MODEL, SGD, model_aggregator=aggregator)


def assert_same(a, b):
    ft.tree_map(np.testing.assert_array_equal, a, b)


def test_rounds_evaluations_and_checkpoints_come_when_they_should(tmp_path):
    memory, states = MemoryReleaseManager(), FileProgramStateManager(tmp_path)
    evaluate = lambda total, data: {"loss": total + data}  # noqa: E731
    total = run_training_process(ADDING, twice, 5, evaluate, lambda n: 100 * n, 2, states, 3, [memory])
    released = memory.values()
    assert total == 30 and asyncio.run(states.get_versions()) == [0, 3, 5]
    assert [m.get("added") for m in released.values()] == [None, 2, 4, 6, 8, 10]
    assert [m.get("evaluation/loss") for m in released.values()] == [0, None, 206, None, 420, None]
    assert [(m["round_number"], m["uploads"]) for m in released.values()] == [(n, 2 * n) for n in range(6)]


def test_a_process_may_give_its_state_alone():
    process = ft.IterativeProcess(
        ADDING.initialize,
        ft.federated_computation(lambda s, v: add_up(s, v)[0], add_up.type_signature.parameter),
    )
    assert run_training_process(process, twice, 3) == 12


def test_a_resume_releases_each_round_once_and_keeps_the_clock(tmp_path):
    def failing(round_num):
        return twice(round_num) if round_num < 6 else 1 / 0

    def run(select):
        managers = [memory, PeriodicReleaseManager(periodic, 3)]
        states = FileProgramStateManager(tmp_path)
        return run_training_process(ADDING, select, 7, None, None, 1, states, 4, managers)

    memory, periodic, selected = MemoryReleaseManager(), MemoryReleaseManager(), []
    with pytest.raises(ZeroDivisionError):
        run(failing)
    assert run(lambda n: selected.append(n) or twice(n)) == 56 and selected == [5, 6, 7]
    assert list(memory.values()) == [1, 2, 3, 4, 5, 6, 7] and list(periodic.values()) == [3, 6]
    clock = [m["wall_clock_time_in_seconds"] for m in memory.values().values()]
    assert clock == sorted(clock)
    with pytest.raises(ValueError, match="checkpoint of round 7"):
        run_training_process(ADDING, twice, 2, program_state_manager=FileProgramStateManager(tmp_path))


def test_a_stored_checkpoint_of_the_loop_resumes(tmp_path):
    states = FileProgramStateManager(shutil.copytree(Path(__file__).parent / "stored", tmp_path / "copy"))
    assert run_training_process(ADDING, lambda _: [100], 4, program_state_manager=states) == 112


def test_it_works_inside_a_running_event_loop(tmp_path):
    async def main():
        states = FileProgramStateManager(tmp_path)
        return run_training_process(ADDING, twice, 2, program_state_manager=states, progress=True)

    assert asyncio.run(main()) == 6


@pytest.mark.parametrize("by_dict", [False, True])
def test_client_states_are_carried_and_resumed(tmp_path, by_dict):
    process = ft.algorithms.build_scaffold(MODEL, SGD, optimizers.build_adam(0.1), num_clients=4)
    selection = ClientSelection(DATA, UniformSampler(4, 2), batch_size=2, shuffle=True)
    expected, kept = process.initialize(), {}
    for round_num in range(1, 6):
        ids = (cohort := selection(round_num)).client_ids
        expected, _, new = process.next(
            expected, cohort, [kept.get(i, process.initialize_client()) for i in ids]
        )
        kept.update(zip(ids, new))

    def select(round_num):
        return {ord(i): dataset for i, dataset in zip(selection(round_num).client_ids, selection(round_num))}

    for rounds in (3, 5):
        store = ClientStateStore(process.initialize_client, memory_limit=0)
        states = FileProgramStateManager(tmp_path)
        state = run_training_process(
            process,
            select if by_dict else selection,
            rounds,
            program_state_manager=states,
            client_states=store,
        )
    assert_same(state, expected)
    assert_same(store.get(map(ord, kept) if by_dict else kept), list(kept.values()))
    with pytest.raises(TypeError, match="who was selected"):
        run_training_process(process, lambda n: list(selection(n)), 1)


def test_each_client_round_and_epoch_has_its_own_order():
    data = ClientData.from_arrays(np.tile(np.arange(9), 2), np.repeat(["a", "b"], 9))
    selection = ClientSelection(data, batch_size=5, epochs=2, shuffle=True)
    clients = [[batch.tolist() for batch in dataset] for n in (1, 2) for dataset in selection(n)]
    epochs = [tuple(batches[i] + batches[i + 1]) for batches in clients for i in (0, 2)]
    assert len(set(epochs)) == 8 and all(sorted(epoch) == [*range(9)] for epoch in epochs)
    assert [batch.tolist() for batch in selection(1)[1:][0]] == clients[1]
    with pytest.raises(ValueError, match="has 2 clients"):
        ClientSelection(data, UniformSampler(3, 1))


def test_early_stopping_counts_evaluations_and_survives_a_resume(tmp_path):
    scores = {0: 9.0, 2: 5.0, 4: 4.95, 6: 3.0, 8: float("nan"), 10: 2.95}

    def run(rounds, monitor="evaluation/loss"):
        rule, states = EarlyStopping(monitor, min_delta=0.1, patience=2), FileProgramStateManager(tmp_path)
        evaluate = lambda _, n: {"loss": scores[n]}  # noqa: E731
        return run_training_process(
            ADDING, lambda _: [1], rounds, evaluate, int, 2, states, early_stopping=rule
        )

    with pytest.raises(ValueError, match="did you mean 'evaluation/loss'"):
        run(5, "evaluation/los")
    assert [run(9), run(50), run(60)] == [9, 10, 10]


def test_epsilon_is_for_the_sampling_used_and_a_target_stops_the_run():
    library = pytest.importorskip("dp_accounting")
    event = library.PoissonSampledDpEvent(0.5, library.GaussianDpEvent(2.0))
    spent = [library.rdp.RdpAccountant().compose(event, n).get_epsilon(1e-3) for n in (1, 2, 3, 4)]
    memory, selection = MemoryReleaseManager(), ClientSelection(DATA, PoissonSampler(4, 0.5), batch_size=2)
    options = {"metrics_managers": [memory], "delta": 1e-3, "target_epsilon": (spent[2] + spent[3]) / 2}
    assert run_training_process(private(), selection, 10, **options).round_num == 3
    reports = [m["privacy"] for m in memory.values().values()]
    assert [report["epsilon"] for report in reports] == pytest.approx(spent[:3])
    assert reports[0]["delta"] == 1e-3 and "train/loss" in reports[0]["not_covered"]


def test_no_epsilon_is_given_where_none_holds():
    pytest.importorskip("dp_accounting")
    epochs = ClientSelection(DATA, EpochSampler(4, 2), batch_size=2)
    tree = aggregators.DifferentiallyPrivateFactory.tree_aggregation
    for process, select, message in [
        (private(), lambda n: epochs(n), "not known here"),
        (private(tree, restart_every=3), epochs, "twice in one tree"),
        (ADDING, ClientSelection(DATA), "not differentially private"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_training_process(process, select, 3, delta=1e-3)
    assert run_training_process(private(tree, restart_every=2), epochs, 3, delta=1e-3).round_num == 3


def test_the_board_has_every_axis_and_the_pictures_of_the_data(tmp_path):
    process, selection = (
        ft.algorithms.build_weighted_fed_avg(MODEL, SGD),
        ClientSelection(DATA, batch_size=2, epochs=2),
    )
    for rounds in (2, 3):
        run_training_process(
            process,
            selection,
            rounds,
            lambda state: {"accuracy": state.round_num / 4},
            program_state_manager=FileProgramStateManager(tmp_path / "states"),
            metrics_managers=[TrainingBoard(tmp_path, DATA)],
            track_memory=True,
        )
    scalars, histograms = read_board(tmp_path)
    assert scalars["evaluation/accuracy"] == [(n, n / 4) for n in range(4)]
    assert scalars["evaluation/accuracy_by_uploads"] == [(4 * n, n / 4) for n in range(4)]
    assert scalars["evaluation/accuracy_by_epochs_x1000"] == [(2000 * n, n / 4) for n in range(4)]
    times = [step for step, _ in scalars["evaluation/accuracy_by_wall_clock_time_ms"]]
    assert times == pytest.approx([1000 * value for _, value in scalars["wall_clock_time_in_seconds"]], abs=1)
    assert dict(scalars["memory/live_buffers"])[2] > 0 and not tracemalloc.is_tracing()
    counts = [[2, 1, 0], [0, 0, 2], [0, 0, 1], [1, 3, 0]]
    bars = {tag: [(step, found.bucket) for step, found in events] for tag, events in histograms.items()}
    assert bars == {
        "data/client_sizes": [(0, [1, 1, 1, 1])],
        "data/labels_by_client": list(enumerate(counts)),
        "data/clients_by_label": list(enumerate(np.transpose(counts).tolist())),
    }


def test_weights_export_by_name(tmp_path):
    import safetensors.numpy

    path, weights = tmp_path / "w.safetensors", ft.tree_map(np.asfortranarray, MODEL.initial_weights)
    save_weights(path, MODEL, weights)
    assert_same(
        safetensors.numpy.load_file(path), dict(zip(["dense/kernel", "dense/bias"], weights.trainable))
    )
    assert_same(load_weights(path, MODEL), weights)
    with pytest.raises(ValueError, match="there is no file"):
        load_weights(tmp_path / "missing", MODEL)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"total_rounds": -1}, ValueError),
        ({"training_process": add_up}, TypeError),
        ({"training_selection_fn": [1]}, TypeError),
        ({"rounds_per_evaluation": 0}, ValueError),
        ({"evaluation_selection_fn": twice}, ValueError),
        ({"target_epsilon": 1.0}, ValueError),
        ({"metrics_managers": [print]}, TypeError),
        ({"metrics_managers": MemoryReleaseManager()}, TypeError),
        ({"program_state_manager": "folder"}, TypeError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error) as caught:
        run_training_process(
            **{"training_process": ADDING, "training_selection_fn": twice, "total_rounds": 1} | arguments
        )
    assert isinstance(caught.value, ft.FedtypesError)


def test_a_federated_context_is_refused():
    context = NativeFederatedContext(AsyncExecutionContext(ft.LocalExecutor()))
    with context, pytest.raises(ValueError, match="synchronous"):
        run_training_process(ADDING, twice, 1)


def test_memory_is_flat_over_2000_rounds(tmp_path):
    def fresh_cohort(round_num):
        sizes = RANDOM.integers(1, 11, round_num % 4)
        arrays = [{"x": np.ones((size, 2), np.float32), "y": LABELS[:size].copy()} for size in sizes]
        return [ft.Dataset.from_tensor_slices(columns).batch(4) for columns in arrays]

    def census(state):
        if state.round_num == 1500:
            tracemalloc.start()
        gc.collect()
        counts[state.round_num] = (
            len(gc.get_objects()),
            sys.getallocatedblocks(),
            tracemalloc.get_traced_memory()[0],
        )
        return {}

    counts, states = {}, FileProgramStateManager(tmp_path)
    process = ft.algorithms.build_weighted_fed_avg(MODEL, SGD)
    managers = [CSVFileReleaseManager(tmp_path / "metrics.csv")]
    try:
        with ft.LocalExecutor(devices=2):
            run_training_process(process, fresh_cohort, 2000, census, None, 250, states, 100, managers)
    finally:
        tracemalloc.stop()
    objects, blocks, _ = np.subtract(counts[2000], counts[500])
    # One object lost in every fifth round would show, and so would 40 bytes a round in a growing buffer.
    assert objects < 300 and blocks < 300 and counts[2000][2] - counts[1750][2] < 10_000, counts
