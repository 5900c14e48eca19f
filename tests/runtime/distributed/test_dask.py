import contextlib
import importlib
import os
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.cli import main
from fedtypes.learning import layers, losses, optimizers
from tests.algorithms import linear, on_clock
from tests.runtime.rounds import ROWS, WEIGHTS, Lazy, bits, centered, dataset, datasets, summed, train
from tests.simulation.training import test_personal

dask = pytest.importorskip("dask", reason="needs the extra `dask`")
distributed = pytest.importorskip("distributed", reason="needs the extra `dask`")
Dispatcher = importlib.import_module("fedtypes.runtime.distributed.dispatch").Dispatcher


@contextlib.contextmanager
def local_cluster(workers, processes=True):
    with (
        # Otherwise the cluster may give up a worker that is being restarted.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        dask.config.set(
            {"distributed.worker.memory.pause": False}
        ),  # Or it would wake those that tests pause.
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            processes=processes,
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as client:
        yield client


def check_same_bits(client, computation, *args):
    with ft.DaskExecutor(client):
        found = computation(*args)
    assert bits(found) == bits(computation(*args))


@pytest.fixture
def sent(client, monkeypatch):
    """The size of each thing that is sent to the workers."""
    sizes, scatter = [], client.scatter

    def counting(parcels, *args, **kwargs):
        sizes.extend(parcel.__sizeof__() for parcel in parcels)
        return scatter(parcels, *args, **kwargs)

    monkeypatch.setattr(client, "scatter", counting)
    return sizes


@pytest.mark.parametrize("count", [0, 1, 13, 100, 1031])
def test_the_bits_are_the_local_executors(client, count):
    check_same_bits(client, train, WEIGHTS, 0.1, datasets(count))


def test_a_learning_process_on_client_data_gives_the_same_bits(client):
    data = ft.simulation.ClientData.from_arrays(
        {"x": ROWS, "y": (ROWS[:, 0] > 0).astype(np.int32)}, np.arange(len(ROWS)) % 23
    ).preprocess(lambda rows: rows.shuffle(seed=1).repeat(2).batch(50))
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ft.learning.from_layers([layers.Dense(2)], data.element_type, loss=loss)
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))
    check_same_bits(client, process.next, process.initialize(), data.datasets())


def test_a_dataset_travels_with_its_pipeline(client):
    @ft.federated_computation("{float32[3]*}@CLIENTS")
    def digest(cohort):
        def local(rows):
            return rows.repeat(2).take(9).reduce(WEIGHTS, lambda state, row: state / 2 + row)

        return ft.federated_map(ft.numpy_computation(local), cohort)

    rows = ft.Dataset.from_tensor_slices(ROWS)
    cohort = [rows.take(4).shuffle(seed=3), rows.skip(7).take(2).repeat(), rows.map(lambda row: 2 * row)]
    noisy = rows.take(3).map(lambda row, key: row + ft.ops.random.normal(key, 3), key=0)
    cohort += [noisy, noisy.batch(2).padded_batch(1).unbatch().unbatch().concatenate(rows)]
    cohort.append(ft.Dataset.zip(rows, noisy).flat_map(lambda a, b: noisy.map(lambda row: row + a - b)))
    digest(cohort)  # Now they hold this process's addresses.
    check_same_bits(client, digest, cohort)


def test_client_values_are_kept_across_a_broadcast_and_returned(client):
    check_same_bits(client, centered, [ROWS[: i % 5, 0] for i in range(37)])


def test_an_aggregation_of_strings_keeps_the_clients_order(client):
    join = ft.python_computation(lambda a, b: f"{a}{b}", "str", "str", returns="str")
    text = ft.federated_computation(
        lambda words: ft.federated_aggregate(words, "", join, join, lambda all_: all_), "{str}@CLIENTS"
    )
    words = list(map(str, range(300)))
    with ft.DaskExecutor(client):
        assert text(words) == "".join(words)


def test_only_the_broadcast_value_travels_again(client, sent):
    cohort = datasets(40)
    with ft.DaskExecutor(client):
        weights = train(WEIGHTS, 0.1, cohort)
        assert len(sent) > 2
        sent.clear()
        train(weights, 0.1, cohort)
    assert len(sent) == 1 and sent[0] < 1000


def test_only_the_rows_in_use_travel(client, sent):
    rows = ft.Dataset.from_tensor_slices(np.zeros((10**6, 3), np.float32))
    with ft.DaskExecutor(client):
        train(WEIGHTS, 0.1, [rows.skip(i).take(4).batch(4) for i in range(10)])
    assert 0 < sum(sent) < 10**5


def test_a_change_to_the_data_is_seen(client):
    rows = ROWS.copy()
    cohort = datasets(20, rows=rows)
    with ft.DaskExecutor(client):
        train(WEIGHTS, 0.1, cohort)
        rows[5] = 3
        found = train(WEIGHTS, 0.1, cohort)
    assert bits(found) == bits(train(WEIGHTS, 0.1, cohort))


def test_lazy_cohorts_and_opaque_nodes_run_on_the_workers(client):
    here, pids = os.getpid(), set(client.run(os.getpid).values())
    data = ft.simulation.ClientData.from_clients_and_fn(
        range(30), lambda name: ft.Dataset.from_tensor_slices(np.int32([os.getpid()]))
    )
    with ft.DaskExecutor(client):
        assert summed(lambda pid: int(pid == os.getpid() != here))(Lazy(30, lambda _: os.getpid())) == 30
        assert summed(lambda rows: int(next(iter(rows)) in pids), "int32*")(data.datasets()) == 30


def test_a_numba_computation_runs_on_the_workers(client):
    square = ft.numba_computation(lambda x: x * x, "int32", returns="int32")
    squares = ft.federated_computation(lambda values: ft.federated_map(square, values), "{int32}@CLIENTS")
    with ft.DaskExecutor(client):
        assert squares([7]) == [49]


def test_an_opaque_pytorch_model_trains_on_the_workers(client):
    nn = pytest.importorskip("torch", reason="needs the extra `torch`").nn
    cohort = [[{"x": ROWS[:4], "y": ROWS[:4, :1]}] * 2]
    model = ft.learning.from_torch_module(
        nn.Linear(3, 1), {"x": "float32[?,3]", "y": "float32[?,1]"}, losses.MeanSquaredError(), convert=False
    )
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))
    check_same_bits(client, process.next, process.initialize(), cohort)


def test_num_clients_gives_the_size_of_the_cohort(client):
    count = ft.federated_computation(lambda: ft.federated_sum(ft.federated_value(1, ft.CLIENTS)))
    with ft.DaskExecutor(client, num_clients=9):
        assert count() == 9


def test_the_first_error_has_its_position_and_traceback(client):
    def inverse(x):
        return 12 // int(x)

    total = summed(inverse)
    with ft.DaskExecutor(client):
        with pytest.raises(ft.FedtypesError, match="client 17: ZeroDivisionError") as raised:
            total([1] * 17 + [0] * 23)
        assert "12 // int(x)" in "".join(traceback.format_exception(raised.value.__cause__))
        with pytest.raises(TypeError, match=r"client 30: .*expected int32.*\n.*test_dask\.py"):
            total([1] * 30 + ["one"])
        assert total([3, 4]) == 7


def test_a_cohort_that_cannot_travel_is_a_clear_error(client):
    lock = threading.Lock()
    with ft.DaskExecutor(client), pytest.raises(ft.FedtypesError, match="lazy cohort cannot be sent"):
        train(WEIGHTS, 0.1, Lazy(3, lambda position: lock and dataset(position)))


def test_a_module_that_the_workers_lack_is_a_clear_error(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def same(x):\n    return x\n")
    monkeypatch.syspath_prepend(tmp_path)
    same = importlib.import_module("only_here").same
    with ft.DaskExecutor(client):
        for computation, cohort in ((summed(same), [1, 2]), (summed(abs), Lazy(3, same))):
            with pytest.raises(ft.FedtypesError, match=r"worker cannot load .* No module named 'only_here'"):
                computation(cohort)
        client.upload_file(str(tmp_path / "only_here.py"))
        assert summed(same)([1, 2]) == 3


def test_an_error_that_has_no_pickle_keeps_its_position_and_traceback(client):
    def fail(x):
        try:
            raise KeyError(threading.Lock())
        except KeyError as error:
            raise OSError("no luck") from error

    with ft.DaskExecutor(client), pytest.raises(ft.FedtypesError, match="client 0: OSError") as raised:
        summed(fail)([1])
    assert "raise KeyError(threading.Lock())" in str(raised.value.__cause__)


def test_asynchronous_and_decentralized_runs_give_the_same_bits(client):
    sgd, ring = optimizers.build_sgdm(0.1), ft.algorithms.topologies.ring(3)
    for process in (
        ft.algorithms.build_fed_buff(linear.MODEL, sgd, buffer_size=2),
        ft.algorithms.build_decentralized_sgd(linear.MODEL, sgd, ring),
    ):
        check_same_bits(client, lambda each: on_clock.run(each, 3, on_clock.fixed(1, 2, 3))[0], process)


def test_bad_arguments_are_refused(client):
    with pytest.raises(ft.FedtypesError, match=r"distributed\.Client"):
        ft.DaskExecutor("a scheduler")
    with pytest.raises(ft.FedtypesError, match="timeout"):
        ft.DaskExecutor(client, timeout=-1)


def test_the_command_line_trains_on_a_cluster(client, tmp_path):
    config = Path(__file__).parents[3] / "examples" / "configs" / "digits.toml"
    for name, flags in (("here", []), ("there", ["--scheduler", client.scheduler.address])):
        assert main(["run", str(config), "--set", "rounds=2", "--out", str(tmp_path / name), *flags]) == 0
    here, there = ((tmp_path / name / "weights.safetensors").read_bytes() for name in ("here", "there"))
    assert here == there


def test_the_bits_survive_a_worker_that_dies_in_mid_round(client, tmp_path):
    flag, here = tmp_path / "armed", os.getpid()

    def make(position):
        if position == 61 and os.getpid() != here and flag.exists():
            flag.unlink()
            os._exit(1)
        return dataset(position)

    flag.touch()
    check_same_bits(client, train, WEIGHTS, 0.1, Lazy(100, make))
    assert not flag.exists()


def test_data_that_was_lost_with_the_workers_is_sent_again(client, monkeypatch):
    cohort = datasets(50)
    with ft.DaskExecutor(client):
        before = train(WEIGHTS, 0.1, cohort)
        client.wait_for_workers(2, timeout=120)
        current, stale = Dispatcher._running, [client.nthreads()]
        client.restart_workers(list(stale[0]))
        # The first attempt meets workers that have left since it counted them.
        monkeypatch.setattr(Dispatcher, "_running", lambda self: stale.pop() if stale else current(self))
        assert bits(train(WEIGHTS, 0.1, cohort)) == bits(before)


def test_with_no_worker_left_the_call_fails_after_the_timeout():
    def leave(x):
        worker = distributed.get_worker()
        worker.loop.add_callback(worker.close, nanny=True, executor_wait=False)
        threading.Event().wait(30)

    with local_cluster(1) as client, ft.DaskExecutor(client, timeout=0.5):
        for computation in (summed(leave), summed(abs)):
            with pytest.raises(ft.FedtypesError, match=r"no worker for 0\.5 seconds"):
                computation([1, 2, 3])


def pause(dask_worker):
    dask_worker.status = distributed.Status.paused


def test_a_paused_worker_is_left_out_and_named_if_it_is_the_last():
    with local_cluster(2, processes=False) as client, ft.DaskExecutor(client, timeout=0.5):
        client.run(pause, workers=[min(client.nthreads())])
        assert summed(abs)(list(range(8))) == 28
        client.run(pause)
        while Dispatcher(client, 0)._running():
            threading.Event().wait(0.01)
        with pytest.raises(ft.FedtypesError, match="but paused ones"):
            summed(abs)([1])


def test_tasks_leave_a_worker_that_pauses_in_mid_round():
    with local_cluster(2, processes=False) as client, ft.DaskExecutor(client):
        weak = min(client.nthreads())

        def exhaust(x):
            if (worker := distributed.get_worker()).address == weak:
                worker.loop.add_callback(pause, worker)
            return x

        assert summed(exhaust)(list(range(40))) == 780
        assert weak not in Dispatcher(client, 0)._running()


def test_a_cluster_that_adapts_from_no_workers_starts_one():
    with local_cluster(0, processes=False) as client, ft.DaskExecutor(client):
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert summed(abs)(list(range(8))) == 28


def test_personal_models_are_scored_and_fetched_on_a_cluster(client):
    process = ft.algorithms.build_ditto(test_personal.MODEL, test_personal.SGD)
    store, selection = test_personal.store_of(process), test_personal.SELECTION
    personal = ft.simulation.PersonalModels(test_personal.MODEL, process, selection, store)
    with ft.LocalExecutor(backend="numpy"):
        state = ft.simulation.run_training_process(process, selection, 2, client_states=store)
    check_same_bits(client, personal.evaluate, state, test_personal.TEST)
    check_same_bits(client, personal.weights, state, "1")
