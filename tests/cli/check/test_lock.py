import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedtypes as ft
from tests.cli.check.projects import PLAIN, SECURE, write

LOCK = ("--lock", "api.lock")
TOTAL = 'total = ft.federated_computation(lambda x, y: {}, "{{int32}}@CLIENTS", "{{int32}}@CLIENTS")'
FIXED = "ft.algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(%s, 10, 1.0).create('float32')"
OLD = TOTAL.format("ft.federated_secure_sum(x, 9)")


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        (OLD, TOTAL.format("ft.federated_sum(x)"), "flows: + x -> server: plain, by federated_sum, 4 B"),
        (OLD, TOTAL.format("ft.federated_secure_sum(y, 9)"), "flows: - x -> server: secure"),
        (OLD, TOTAL.format("ft.sequence_sum(ft.federated_collect(x))"), "collected"),
        (OLD, TOTAL.format("ft.federated_secure_sum((x, x), 9)[0]"), "upload: was 4, now 8"),
        (
            OLD,
            TOTAL.format("ft.federated_sum(ft.federated_broadcast(ft.federated_sum(x)))"),
            "trips: was 1, now 2",
        ),
        (f"kept = {{(): {SECURE}}}", f"kept = {{(): {PLAIN}}}", "flows: + x -> server: plain"),
        (f"kept = {{(): {FIXED % 1.0}}}", f"kept = {{(): {FIXED % 2.0}}}", "multiplier 2.0"),
        (f"mean = {FIXED % 1.0}", f"mean = {FIXED % 0.0}", "mechanism: + Gaussian noise, multiplier 0.0"),
    ],
)
def test_a_change_of_behaviour_is_one_finding_that_shows_it(check, report, old, new, detail):
    write("a.py", old)
    assert check(".", *LOCK, "--update")[0] == check(".", *LOCK)[0] == 0
    write("a.py", new)
    (finding,) = report(".", *LOCK)["findings"]
    assert finding["message"].startswith("behaviour change") and detail in "\n".join(finding["details"])


def test_moved_lines_and_local_arithmetic_leave_the_lock_alone(check):
    code = TOTAL.format("ft.federated_secure_sum(ft.federated_map(lambda v: v %% %d, x), 9)")
    write("a.py", code % 8)
    check(".", *LOCK, "--update")
    write("a.py", "\n\n" + code % 4)
    assert check(".", *LOCK)[0] == 0


def test_version_1_holds_only_what_it_held_until_it_is_updated(check):
    write("api.lock", 'version = 1\n["app/a.py"]\ntotal = "({int32}@CLIENTS -> int32@SERVER)"')
    write("app/__init__.py")
    write("app/a.py", f"total = {PLAIN}\nkept = {{(): {PLAIN}}}")
    write("app/setup.py", f"total = {PLAIN}")
    status, text = check(".", *LOCK)
    assert status == 0 and "version 1" in text and "`--update`" in text
    check(".", *LOCK, "--update")
    write("app/a.py", f"total = {SECURE}\nkept = {{(): {PLAIN}}}")
    assert check(".", *LOCK)[0] == 1


def test_frozen_weights_are_in_the_json_the_lock_and_show_and_lines_are_short(check, report, capsys):
    write(
        "a.py",
        """
        from fedtypes.learning import layers, losses
        stack = [layers.Dense(4, trainable=False), layers.Dense(1)]
        model = ft.learning.from_layers(stack, dict.fromkeys("xy", "float32[?,1]"), losses.MeanSquaredError())
        process = ft.algorithms.build_fed_sgd(model)
        """,
    )
    (step,) = (
        each for each in report(".", *LOCK, "--update")["computations"] if each["name"] == "process.next"
    )
    assert (step["traffic"]["download_once"], check(".", *LOCK)[0]) == (8 * 4, 0)
    locked = Path("api.lock").read_text()
    assert "download-once = 32" in locked and max(map(len, locked.splitlines())) < 140
    assert ft.cli.main(["show", "a.py:process"]) == 0
    shown = capsys.readouterr().out
    assert "32 B down once" in shown and max(map(len, shown.split("\n\n")[0].splitlines())) <= 122


@pytest.mark.parametrize(
    "entry", ["= 3", ".flows = []", ".signature = 3", '= {signature = "int32", flows = [[]]}']
)
def test_a_damaged_entry_is_misuse(check, entry):
    write("a.py", OLD)
    write("api.lock", f'version = 2\n["a.py"]\ntotal{entry}')
    status, text = check(".", *LOCK)
    assert status == 2 and "is damaged" in text


def test_a_pipe_that_cannot_take_a_name_still_gets_the_finding():
    write("a.py", 'step = ft.federated_computation(lambda η: ft.federated_sum(η), "float32@SERVER")')
    environment = os.environ | {"PYTHONPATH": str(Path(ft.__file__).parents[1]), "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [sys.executable, "-m", "fedtypes", "check", "a.py"], capture_output=True, env=environment
    )
    assert done.returncode == 1 and b"FT003" in done.stdout and rb"\u03b7" in done.stdout
