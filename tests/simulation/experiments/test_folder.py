import itertools
import json
import multiprocessing
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fedtypes.cli import main
from fedtypes.simulation.experiments.config.sections import resolve_config
from fedtypes.simulation.experiments.config.toml import read_toml
from fedtypes.simulation.experiments.folder import claim
from tests.boards import read_board

RUN = ("run", "small.toml", "--out", "run")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def events(folder):
    """All on the board, but for the values and steps that are times."""
    scalars, histograms = read_board(folder)
    return histograms, {tag: len(points) if "time" in tag else points for tag, points in scalars.items()}


def assert_like_unbroken(shell, settings):
    shell.ok("run", "small.toml", "--out", "unbroken", set=settings)
    assert shell.weights("run") == shell.weights("unbroken")
    assert shell.rows("run") == shell.rows("unbroken")
    np.testing.assert_equal(events("run"), events("unbroken"))  # A round without clients has the loss NaN.


def test_what_the_folder_holds(shell):
    shell.ok(*RUN)
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        "checkpoints",
        "clients.csv",
        "config.toml",
        "events.out.tfevents.000001.fedtypes",
        "metrics.csv",
        "run.json",
        "weights.safetensors",
    }
    assert {"fedtypes", "numpy", "numba", "python"} <= json.loads(Path("run/run.json").read_text())[
        "versions"
    ][0].keys()
    scalars, _ = read_board("run")
    assert scalars["test/loss"] == [
        (n, pytest.approx(float(row["test/loss"]))) for n, row in enumerate(shell.rows("run"))
    ]


def test_the_same_command_changes_nothing_and_more_rounds_extend(shell):
    first, before = shell.ok(*RUN), contents("run")
    assert (
        shell.ok(*RUN, "--devices", 3, set=["client.epochs=1"]).splitlines()[-2:] == first.splitlines()[-2:]
    )
    assert contents("run") == before
    assert "checkpoint of round 3" in shell.ok(*RUN, set=["rounds=6"])
    assert_like_unbroken(shell, ["rounds=6"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [("rounds=2", "rounds: was 3, is now 2"), ("client_optimizer.momentum=0.9", "was not set, is now 0.9")],
)
def test_any_other_change_is_refused(shell, setting, message):
    shell.ok(*RUN)
    before = contents("run")
    assert message in shell.fails(*RUN, set=[setting])
    assert contents("run") == before


def test_a_config_that_failed_before_any_result_may_be_mended(shell):
    assert "out of range" in shell.fails(*RUN, set=["model.layers.0.units=5", "partition.num_clients=2"])
    shell.ok(*RUN)
    assert len(Path("run/clients.csv").read_text().splitlines()) == 5


def test_a_second_process_and_a_foreign_folder_are_refused(shell):
    with claim(Path("run"), resolve_config(read_toml(Path("small.toml")))):
        assert "another process" in shell.fails(*RUN)
    Path("run/config.toml").write_text("mine")
    assert "no run's folder" in shell.fails(*RUN)
    assert Path("run/config.toml").read_text() == "mine"
    assert "cannot write" in shell.fails("run", "small.toml", "--out", "small.toml")


def test_a_damaged_checkpoint_falls_back_with_a_warning(shell):
    shell.ok(*RUN)
    Path("run/checkpoints/round_3.safetensors").write_bytes(b"")
    assert "warning: " in shell.ok(*RUN)
    assert_like_unbroken(shell, [])


def test_a_full_disk_gives_an_error_and_the_run_resumes(shell):
    resource = pytest.importorskip("resource")
    shell.ok(*RUN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size, name in [(2000, "round_4.safetensors"), (5000, "cannot write")]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            output = shell.fails(*RUN, set=["rounds=20"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert name in output and "free disk space" in output
    shell.ok(*RUN, set=["rounds=20"])
    assert_like_unbroken(shell, ["rounds=20"])


def test_a_sweep_has_a_folder_for_each_combination(shell):
    shell.ok(*RUN, "--sweep", "seed=0,1", "--sweep", "algorithm.client_weighting=uniform,num_examples")
    names = [f"seed={n},algorithm.client_weighting={w}" for n in (0, 1) for w in ("num_examples", "uniform")]
    assert sorted(path.name for path in Path("run").iterdir()) == names
    shell.ok("run", "small.toml", "--out", "single", set=["seed=1"])
    assert shell.weights("single") == shell.weights(f"run/{names[2]}") != shell.weights(f"run/{names[0]}")


def test_a_swept_value_never_becomes_a_path_and_all_are_checked_first(shell):
    shell.ok(*RUN, "--sweep", "model.layers.0.name=../a,..:a", set=["rounds=0"])
    assert len(list(Path().glob("run/*/metrics.csv"))) == 2
    assert "once" in shell.fails("run", "small.toml", "--sweep", "seed=1,1")
    assert "must be a number" in shell.fails("run", "small.toml", "--out", "new", "--sweep", "seed=1,x")
    assert not Path("new").exists()


def test_early_stopping(shell):
    output = shell.ok(*RUN, set=["rounds=50", "early_stopping={patience=2, min_delta=10}"])
    assert "Stopped after round 3: test/loss has not improved" in output and len(shell.rows("run")) == 4


SCAFFOLD = ["algorithm=scaffold", "sampler.size=2"]
PRIVATE = [
    "algorithm=unweighted_fed_avg",
    "sampler={kind='poisson', rate=0.5}",
    "aggregator={kind='gaussian_adaptive', noise_multiplier=1.0, clipped_count_stddev=2.0}",
    "privacy.delta=1e-5",
]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("settings", [SCAFFOLD, PRIVATE], ids=["client states", "epsilon"])
def test_a_run_killed_20_times_ends_with_the_same_bits(compiled_shell, settings):
    pytest.importorskip("dp_accounting")
    context, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(
        ["dp_accounting", "fedtypes.cli.run", "fedtypes.program.release.events", "fedtypes.runtime"]
    )
    settings = [*settings, "server_optimizer={kind='adam', learning_rate=0.01}"]
    table, kills, asked = Path("run/metrics.csv"), 0, 0

    def lines():
        return table.read_bytes().count(b"\n") if table.exists() else 0

    while kills < 20:  # A child that ends before its kill just leaves a run for the next to extend.
        goal = lines() + chance.randrange(4)
        asked = max(asked, goal + 20)
        rounds = f"rounds={asked}"
        arguments = [*RUN, *itertools.chain.from_iterable(("--set", x) for x in [*settings, rounds])]
        child = context.Process(target=main, args=(arguments,))
        child.start()
        while lines() < goal and child.is_alive():
            time.sleep(0.001)
        child.join(chance.uniform(0, 0.01))
        child.kill()
        child.join()
        assert child.exitcode == -9 or lines() == asked + 2
        kills += child.exitcode == -9
    compiled_shell.ok(*RUN, set=[*settings, rounds])
    assert_like_unbroken(compiled_shell, [*settings, rounds])
    assert len(list(Path("run").glob("events*"))) > 5
