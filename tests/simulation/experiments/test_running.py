"""Experiments in Python, sweeps that a config describes, and what a run records for its table."""

import contextlib
import tomllib
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import load_runs, run_experiment, tabulate_runs
from tests.simulation.experiments.conftest import REAL_TIMES, SMALL

CONFIG = tomllib.loads(SMALL) | {"rounds": 1}
VARIANTS = """
[variants.method]
Plain = {}
"Fast & β" = {client_optimizer.learning_rate = 0.5}
SGD = {algorithm = {kind = "fed_sgd"}, client_optimizer = false}
[sweep]
seed = [0, 1]
"""


@pytest.fixture(autouse=True)
def numpy_back_end(shell):
    with ft.runtime.LocalExecutor(backend="numpy"):
        yield


def numbers(run):
    return {name: column for name, column in run.metrics.items() if name not in REAL_TIMES}


def towns():
    """Each of three clients has the label of its number, and the weights stay 0: its loss is the square."""
    ids = np.repeat([0, 1, 2], 5)
    rows = {"x": np.zeros((15, 1), np.float32), "y": ids[:, None].astype(np.float32)}
    return ft.simulation.ClientData.from_arrays(rows, np.array(["=a", "007", "c"])[ids])


TOWNS = {
    "rounds": 2,
    "data": {"kind": towns},
    "model": {"layers": [{"kind": "Dense", "units": 1, "use_bias": False}], "loss": "MeanSquaredError"},
    "client_optimizer": {"learning_rate": np.float32(0.5)},
}


def test_python_gives_what_the_command_does_and_is_silent(shell, capsys):
    (run,) = run_experiment("small.toml", overrides={"client.epochs": 2})
    assert capsys.readouterr() == ("", "") and [path.name for path in Path().iterdir()] == ["small.toml"]
    shell.ok("run", "small.toml", "--out", "run", set=["client.epochs=2"])
    (saved,) = load_runs("run")
    np.testing.assert_equal(numbers(run), numbers(saved))
    assert (run.config, run.status, run.folder) == (saved.config, "finished", None)
    assert run.final["test/accuracy"] == float(shell.rows("run")[-1]["test/accuracy"])


@pytest.mark.parametrize("out", [None, "run"])
def test_each_clients_score_is_kept(out):
    (run,) = run_experiment(TOWNS, out)
    scores = dict(zip(run.client_metrics["client_id"], run.client_metrics["test/loss"]))
    assert scores == {"=a": 0, "007": 1, "c": 4}
    assert tabulate_runs(run).rows[0]["worst tenth"] == 4


def test_bytes_follow_the_types_also_between_peers():
    model = 650 * 4
    (central,) = run_experiment(CONFIG, overrides={"sampler.size": 3})
    assert 3 * model < central.metrics["bytes_up"][1] < 3 * (model + 100)
    (ring,) = run_experiment(
        CONFIG, overrides={"algorithm": {"kind": "decentralized_sgd", "topology": "ring"}}
    )
    assert 8 * model <= ring.metrics["bytes_up"][1] < 8 * (model + 100)


def test_the_last_value_is_that_of_the_model_that_the_run_ends_with():
    (sparse,) = run_experiment(CONFIG, overrides={"rounds": 3, "rounds_per_evaluation": 2})
    (dense,) = run_experiment(CONFIG, overrides={"rounds": 3})
    assert tabulate_runs(sparse).rows[0]["last"] == dense.metrics["test/accuracy"][3]
    (stopped,) = run_experiment(CONFIG | {"rounds": 9, "early_stopping": {"patience": 1, "min_delta": 10}})
    table = tabulate_runs(stopped)
    assert table.rows[0]["last"] == dense.metrics["test/accuracy"][1] and "early stopping" in table.notes[0]


def test_a_run_that_is_stopped_while_it_is_extended_is_unfinished(monkeypatch):
    run_experiment(CONFIG, "run")
    with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
        patch.setattr(ft.program.CSVFileReleaseManager, "release", lambda *_: 1 / 0)
        run_experiment(CONFIG | {"rounds": 2}, "run")
    assert load_runs("run")[0].status == "unfinished"


def test_an_edited_module_is_noticed(shell):
    for seed, examples in enumerate(("load_digits()", "load_digits(seed=10)")):
        Path("rows.py").write_text(f"import fedtypes as ft\ndef load(): return ft.simulation.{examples}")
        run_experiment(CONFIG | {"data": "rows:load", "rounds": 0, "seed": seed}, f"runs/{seed}")
    assert "rows.py changed between its runs" in tabulate_runs("runs").notes[0]


@pytest.mark.parametrize(
    ("more", "arguments"),
    [
        ({}, {"sweep": {"algorithm": ["scaffold", "local_training"]}}),
        ({"sweep": {"algorithm": {"local_weights": [[], ["*/bias"]]}}}, {}),
        ({"variants": {"method": {"A": {}, "B": {"algorithm": "ditto"}}}}, {"overrides": {"method": "A"}}),
    ],
)
def test_a_sweep_with_personal_models_scores_all_its_algorithms_on_the_same_data(more, arguments):
    config = CONFIG | {"rounds": 0, "algorithm": "weighted_fed_avg"}
    (personal,) = run_experiment(config | {"algorithm": {"kind": "weighted_fed_avg", "local_weights": ["*"]}})
    for run in run_experiment(config | more, **arguments):
        assert run.config["test"] == personal.config["test"]
        assert run.final["test/loss"] == pytest.approx(personal.final["test/loss"])


def test_a_table_says_if_separate_runs_were_scored_on_different_data():
    config = CONFIG | {"rounds": 0}
    runs = [run_experiment(config | {"algorithm": kind})[0] for kind in ("scaffold", "local_training")]
    assert "their test data differs" in tabulate_runs(runs).notes[-1]


def test_a_rate_that_a_schedule_shares_has_one_column():
    schedule = {"algorithm.client_learning_rate_fn": {"kind": "cosine", "decay_steps": 2}, "rounds": 0}
    runs = run_experiment(CONFIG, overrides=schedule, sweep={"client_optimizer.learning_rate": [0.1, 0.5]})
    assert tabulate_runs(runs).render("text").count("learning_rate") == 1


def test_named_variants_end_in_a_table(shell):
    Path("sweep.toml").write_text(SMALL + VARIANTS, encoding="utf-8")
    said = shell.ok("run", "sweep.toml", "--out", "runs", set=["rounds=1"])
    runs = load_runs("runs")
    assert [run.variants["method"] for run in runs[::2]] == ["Plain", "Fast & β", "SGD"]
    assert [run.config.get("client_optimizer", {}).get("learning_rate") for run in runs[::2]] == [
        0.1,
        0.5,
        None,
    ]
    scores = [100 * float(shell.rows(f"runs/method=SGD,seed={n}")[-1]["test/accuracy"]) for n in (0, 1)]
    assert said.splitlines()[-5].split() == ["method", "runs", "last", "best"]
    assert (
        said.splitlines()[-1].split()[:5]
        == f"SGD 2 {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}".split()
    )
    again = shell.ok("run", "sweep.toml", "--out", "runs", set=["rounds=1", "method=SGD", "seed=1"])
    assert again.count("==") == 1 and "Resumed" in again
    assert "is set again" in shell.ok(
        "run", "sweep.toml", set=["rounds=0", "method=Fast & β", "client_optimizer.learning_rate=1"]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"seed": 3}}, "`seed` needs a list"),
        ({"sweep": {"seed": [1, 1]}}, "each value once"),
        ({"sweep": {"client": {"epoch": [1]}}}, "no key `client.epoch`"),
        ({"sweep": {"seed": range(101), "rounds": range(100)}}, "10,100 runs"),
        ({"variants": {"Prox": {"algorithm": {"kind": "scaffold"}}}}, r"\[variants.method\]"),
        ({"variants": {"method": {"A": "scaffold"}}}, "`variants.method` must hold only tables"),
        ({"variants": {"method": {"A": {"algoritm": "x"}}}}, "did you mean 'algorithm'"),
        ({"variants": {"method": {"A": {}, "B": {"algorithm": "x"}}}}, r"in `variants.method.B`"),
        ({"variants": {"seed": {"A": {}}}}, "cannot be called 'seed'"),
        ({"client_optimizer": ft.learning.optimizers.build_sgdm(0.1)}, "`client_optimizer` must be"),
        ({"data": {"kind": lambda: None}}, "`data.kind` must be"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(changes, message):
    with pytest.raises(ft.FedtypesError, match=message):
        run_experiment(CONFIG | changes, "runs")
    assert not Path("runs").exists()


def test_runs_side_by_side_on_a_cluster(shell):
    pytest.importorskip("distributed", reason="needs the extra `dask`")
    from tests.runtime.distributed.test_dask import local_cluster

    config, rates = CONFIG | {"backend": "numpy"}, {"client_optimizer.learning_rate": [0.1, 1e38]}
    with local_cluster(2) as client:
        with pytest.warns(ft.FedtypesWarning, match=r"learning_rate=1e\+38: round 1"):
            runs = run_experiment(config, "there", sweep=rates, client=client)
        flags = "--parallel", "--scheduler", client.scheduler.address, "--backend", "numpy"
        said = shell.fails(
            "run", "small.toml", "--out", "mixed", "--sweep", "model.layers.0.units=5,10", *flags
        )
    assert [run.status for run in runs] == ["finished", "diverged"]
    (here,) = run_experiment(config, "here")
    np.testing.assert_equal(numbers(runs[0]), numbers(here))
    assert shell.weights(runs[0].folder) == shell.weights("here")
    assert "model.layers.0.units=5: " in said and "out of range" in said
    assert [run.status for run in load_runs("mixed")] == ["unfinished", "finished"]
