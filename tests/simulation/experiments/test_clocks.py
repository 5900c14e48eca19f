"""Asynchronous and decentralized runs, and others on a clock."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.boards import read_board

CONFIGS = Path(__file__).parents[3] / "examples" / "configs"
DEADLY_DELAY = """
import os, signal

def delay(visit):
    if visit.count == int(os.environ.get("DIE_AT_VISIT", -1)):
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    return visit.random.lognormal()
"""


@pytest.mark.parametrize("name", ["fedbuff", "fedasync", "gossip"])
def test_a_killed_run_resumes_to_the_same_bits(compiled_shell, name):
    shell = compiled_shell
    Path("deadly.py").write_text(DEADLY_DELAY)
    rounds = {"fedbuff": 40, "fedasync": 160, "gossip": 8}[name]
    settings = ["clock.delay=deadly:delay", f"rounds={rounds}", f"rounds_per_checkpoint={rounds // 8 + 2}"]
    command = ["run", str(CONFIGS / f"{name}.toml"), *(f"--set={setting}" for setting in settings)]
    shell.ok(*command, "--out", "whole", "--devices", 1)
    assert float(shell.rows("whole")[-1]["test/accuracy"]) > 0.7

    environment = os.environ | {"DIE_AT_VISIT": "4", "PYTHONPATH": str(CONFIGS.parents[1])}
    child = subprocess.run([sys.executable, "-m", "fedtypes", *command, "--out", "killed"], env=environment)
    assert child.returncode != 0 and 1 < len(shell.rows("killed")) <= rounds
    assert "Resumed from the checkpoint" in shell.ok(*command, "--out", "killed", "--devices", 8)
    assert shell.rows("killed") == shell.rows("whole")
    assert shell.weights("killed") == shell.weights("whole")


def test_the_board_shows_staleness_clients_training_and_virtual_time(shell):
    settings = ["algorithm.kind=semi_sync", "algorithm.quorum=0.5", "clock.delay=log_normal"]
    shell.ok("run", "small.toml", "--out", "run", set=settings)
    (scalars, histograms), rows = read_board("run"), shell.rows("run")
    staleness = [json.loads(row["staleness"]) for row in rows[1:]]
    assert [(h.num, h.sum) for _, h in histograms["staleness"]] == [(len(s), sum(s)) for s in staleness]
    assert scalars["clients_training"] == [(n, int(rows[n]["clients_training"])) for n in (1, 2, 3)]
    assert scalars["test/accuracy_by_virtual_time_ms"] == [
        (round(1000 * float(row["virtual_time_in_seconds"])), pytest.approx(float(row["test/accuracy"])))
        for row in rows
    ]
    shell.ok("plot", "run", "--x", "virtual_time")


def test_a_round_without_uploads_is_written(shell):
    shell.ok(
        "run", "small.toml", "--out", "run", set=["algorithm.kind=semi_sync", "clock={delay=2, timeout=1}"]
    )
    assert [row["staleness"] for row in shell.rows("run")[1:]] == ["[]"] * 3


def test_a_synchronous_run_follows_a_trace_beside_its_config(shell):
    Path("sub").mkdir()
    Path("sub/trace.csv").write_text("client_id,seconds\n0,1\n1,2\n2,3\n3,50\n")
    clock = '[clock]\nover_selection = 0.4\ndelay = {kind = "trace", path = "trace.csv"}\n'
    Path("sub/clocked.toml").write_text(Path("small.toml").read_text() + clock)
    shell.ok("run", "sub/clocked.toml", "--out", "run")
    assert [float(row["virtual_time_in_seconds"]) for row in shell.rows("run")] == [0, 3, 6, 9]


@pytest.mark.parametrize(
    "topology",
    ["ring", "torus", '{kind="random_regular", degree=2, redraw=true}', '{kind="edges", edges=[[0,1]]}'],
)
def test_topologies_by_name(shell, topology):
    settings = ["rounds=1", "algorithm.kind=decentralized_sgd", f"algorithm.topology={topology}"]
    shell.ok("run", "small.toml", "--out", "run", set=settings)
    assert float(shell.rows("run")[-1]["consensus_distance"]) > 1e-3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["clock.delay=1", "clock.dropout=0.1"], "did you mean 'dropout_rate'"),
        (["clock.timeout=3"], "needs `delay`"),
        (["clock.delay=lognormal"], "did you mean 'log_normal'"),
        (["algorithm.kind=fed_async", "server_optimizer.momentum=0.9"], "takes no [server_optimizer]"),
        (["algorithm.kind=fed_buff", "privacy.delta=1e-5"], "no epsilon holds for 'fed_buff'"),
        (["algorithm.kind=decentralized_sgd"], "needs `topology`"),
        (["algorithm.kind=decentralized_sgd", "algorithm.topology=ring", "sampler.size=2"], "use no sampler"),
    ],
)
def test_mistakes(shell, settings, words):
    assert words in shell.fails("run", "small.toml", set=settings)
