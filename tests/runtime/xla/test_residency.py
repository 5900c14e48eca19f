"""What stays on the device, and what is compiled again."""

import concurrent.futures
import copy
import pickle
import re

import jax
import numpy as np
import pytest

import fedtypes as ft
from fedtypes import simulation
from fedtypes.learning import layers, losses, optimizers
from fedtypes.runtime.xla import compilation, residency
from tests.algorithms.linear import flat
from tests.algorithms.rounds import test_frozen
from tests.core.tensor.cases import assert_same
from tests.runtime.rounds import ROWS, WEIGHTS, train
from tests.runtime.xla.comparing import EVALUATOR, assert_agrees, xla

RNG = np.random.default_rng(0)
SIZES = RNG.lognormal(2.5, 1, 200).astype(int)
EXAMPLES = {"x": RNG.normal(size=(SIZES.sum(), 13)).astype("f4"), "y": RNG.integers(0, 3, SIZES.sum(), "i4")}
DATA = simulation.ClientData.from_arrays(EXAMPLES, np.repeat(np.arange(200), SIZES).astype(str))
BATCH, LOSS = {"x": "float32[?,13]", "y": "int32[?]"}, losses.SparseCategoricalCrossentropy(from_logits=True)
SELECTION = simulation.ClientSelection(
    DATA, simulation.UniformSampler(200, 10), batch_size=6, epochs=2, shuffle=True
)


def fed_avg(rate=0.1, seed=0):
    model = ft.learning.from_layers([layers.Dropout(0.1), layers.Dense(3)], BATCH, LOSS, seed=seed)
    return ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(rate), seed=seed)


def trained(process, select, rounds, state=None):
    state = process.initialize() if state is None else state
    for number in rounds:
        state = process.next(state, select(number)).state
    return state


def separate_arrays():
    """Each client has arrays of its own, and each round another number of clients."""
    parts = [np.split(column, np.cumsum(SIZES)[:-1]) for column in EXAMPLES.values()]
    clients = [ft.Dataset.from_tensor_slices({"x": x, "y": y}).batch(6) for x, y in zip(*parts)]
    rng = np.random.default_rng(1)
    return lambda _: [clients[i] for i in rng.choice(200, rng.integers(6, 20), replace=False)]


@pytest.mark.parametrize("select", [SELECTION, separate_arrays()], ids=["client_data", "separate_arrays"])
def test_new_cohorts_soon_compile_nothing(select, compilations):
    process = fed_avg()
    with xla():
        state = trained(process, select, range(1, 11))
        assert compilations
        compilations.clear()
        trained(process, select, range(11, 41), state)
    assert len(compilations) <= 2


def test_new_rates_and_seeds_and_a_new_process_compile_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path))
    compilation._programs.clear()
    with xla():
        first = flat(trained(fed_avg(), SELECTION, [1]).global_model_weights)
        monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("it compiled"))
        for rate, seed in [(1.0, 0), (0.1, 2**63)]:
            assert not np.allclose(
                flat(trained(fed_avg(rate, seed), SELECTION, [1]).global_model_weights), first
            )
        compilation._programs.clear()
        assert np.array_equal(flat(trained(fed_avg(), SELECTION, [1]).global_model_weights), first)


def transfers(capfd, function):
    """The dtype and shape of each array that JAX logs as going to a device."""
    capfd.readouterr()
    with jax.transfer_guard_host_to_device("log_explicit"):
        function()
    return set(
        re.findall(r"host-to-device transfer: aval=ShapedArray\((\w+\[[\d,]*\])", capfd.readouterr().err)
    )


@pytest.mark.parametrize("devices", [1, 8])
def test_a_round_moves_no_weights_and_no_examples(devices, capfd):
    residency._pools.cache_clear()
    process, states = fed_avg(), []
    with xla(devices):
        states.append(process.initialize())

        def next_round():
            states.append(process.next(states[-1], SELECTION(len(states))).state)

        first, *_, later = (transfers(capfd, next_round) for _ in range(3))
    assert any(re.fullmatch(r"float32\[\d+,13\]", x) for x in first), first
    assert later and not any(x.startswith("float") and not x.endswith("[]") for x in later), later
    # Nothing has read the weights, and so they have not come to the host either.
    assert all(isinstance(x._values, jax.Array) for x in ft.tree_leaves(states[-1].global_model_weights))


def test_a_frozen_weight_is_uploaded_once(capfd):
    table = test_frozen.TABLE + 1
    model = test_frozen.embedding(table)
    with xla():
        first = transfers(capfd, lambda: test_frozen.train(test_frozen.BUILDERS["fed_avg"](model), 1))
        later = transfers(capfd, lambda: test_frozen.train(test_frozen.BUILDERS["fed_avg"](model), 2))
    assert "float32[250000,4]" in first - later


def test_the_state_reads_and_writes_as_numpy_does():
    with xla():
        weights, untouched = (train(WEIGHTS, 0.1, [[ROWS[:4]]]) for _ in range(2))
        expected = np.array(weights)
        assert type(weights) is not np.ndarray
        assert (weights.shape, weights.dtype, len(weights), repr(weights)) == ((3,), "f4", 3, repr(expected))
        for copied in (
            pickle.loads(pickle.dumps(weights)),
            copy.deepcopy(weights),
            weights + 0,
            weights.copy(),
        ):
            assert type(copied) is np.ndarray and np.array_equal(copied, expected)
        assert np.linalg.norm(weights) == np.linalg.norm(expected) and [*weights] == expected.tolist()
        weights[0] = 5
        weights *= 2
        np.testing.assert_array_equal(train(weights, 0.1, [[]]), [10, *2 * expected[1:]])
    with xla(8):
        np.testing.assert_array_equal(train(untouched, 0.1, [[]]), expected)


def test_checkpoints_move_between_back_ends(tmp_path):
    process, executors = fed_avg(), [xla(), EVALUATOR, xla()]
    with EVALUATOR:
        expected = simulation.run_training_process(process, SELECTION, 3)
    for rounds, executor in enumerate(executors, 1):
        with executor:
            manager = ft.program.FileProgramStateManager(tmp_path)
            state = simulation.run_training_process(process, SELECTION, rounds, program_state_manager=manager)
    assert_same(state, expected)


def test_a_data_set_that_does_not_fit_is_sent_as_it_is_needed(monkeypatch):
    residency._pools.cache_clear()
    monkeypatch.setattr(residency, "POOL_SHARE", 2**-17)  # Room for about 600 of its 4,000 rows.
    process = fed_avg()
    with EVALUATOR:
        expected = trained(process, SELECTION, range(1, 9))
    with xla() as executor:
        assert_same(trained(process, SELECTION, range(1, 9)), expected)
    (pool,) = residency._pools(executor._backend.devices).values()
    assert len(pool.columns[0]) < SIZES.sum() / 2 and pool.generation > 2
    residency._pools.cache_clear()


def test_changed_arrays_need_a_new_dataset_or_else_may_be_noticed():
    rows = ROWS[:8].copy()
    cohort = [ft.Dataset.from_tensor_slices(rows).batch(4)]
    assert assert_agrees(train, WEIGHTS, 0.1, cohort)
    rows[5, 1] = 9
    assert assert_agrees(train, WEIGHTS, 0.1, [ft.Dataset.from_tensor_slices(rows).batch(4)])
    with pytest.warns(UserWarning, match="make a new dataset"):
        assert assert_agrees(train, WEIGHTS, 0.1, cohort)


def test_threads_share_the_devices_and_their_pool():
    def run(seed):
        rows = ROWS[seed * 100 :] + seed
        cohort = [ft.Dataset.from_tensor_slices(rows[i : i + 9 + i]).batch(4) for i in range(3)]
        with xla():
            return train(WEIGHTS, 0.001, cohort)

    expected = [np.array(run(seed)) for seed in range(24)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(run, range(24))), expected)
