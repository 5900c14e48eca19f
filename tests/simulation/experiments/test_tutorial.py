"""Runs the commands of docs/comparing.md."""

import re
import shlex
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs" / "comparing.md"
NUMBER = r"\d+\.\d+"


def test_one_config_and_two_commands_give_the_table_and_the_figure(compiled_shell):
    pytest.importorskip("matplotlib")
    text = PAGE.read_text(encoding="utf-8")
    Path("compare.toml").write_text(re.search(r'title="compare.toml"\n(.*?)```', text, re.S)[1])
    run, plot = re.findall(r"^\$ fedtypes (.*)", text, re.M)
    shown = re.findall(r"^\w+ .*±.*", text, re.M)[:6]
    for found, line in zip(compiled_shell.ok(*shlex.split(run)).splitlines()[-6:], shown, strict=True):
        assert found.split()[:3] == line.split()[:3]
        # Another processor rounds otherwise, which may move a few of the 359 test examples.
        scores, promised = ([float(x) for x in re.findall(NUMBER, each)[:4]] for each in (found, line))
        assert scores == pytest.approx(promised, abs=0.5)
    compiled_shell.ok(*shlex.split(plot))
    assert Path("compare.pdf").read_bytes().startswith(b"%PDF")
