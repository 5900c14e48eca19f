import pytest

from tests.cli.check.projects import PLAIN, SECURE, SECURE_ONLY, write

PROCESSES = """
process = ft.algorithms.aggregators.SumFactory().create("int32")
by_name = {"prod": ft.algorithms.aggregators.SumFactory().create("int32")}
"""


def test_a_nested_table_inherits_and_can_lift(check, report):
    write("pyproject.toml", SECURE_ONLY + 'exclude = ["*/old.py"]')
    write("team/pyproject.toml", "[tool.fedtypes]\nmax-upload = 2")
    write("team/rounds.py", f"total = {PLAIN}")
    write("team/old.py", "1 / 0")
    assert [each["code"] for each in report("team")["findings"]] == ["FT303", "FT304"]
    assert "pyproject.toml: rules in force: secure-aggregation-only, max-upload = 2 B" in check("team")[1]
    write("team/pyproject.toml", "[tool.fedtypes]\nmax-upload = 4\nsecure-aggregation-only = false")
    found = report("team")
    assert not found["findings"] and [each["rules"] for each in found["rules"]] == [{"max-upload": 4}]


@pytest.mark.parametrize(
    ("pattern", "code"),
    [
        ("rounds.py:process", "FT304"),
        ("*:by_name[prod].*", "FT304"),
        ("*:by_name", "FT304"),
        ("[qr]ounds.py:process.next", "FT304"),
        ("round.py:*", "FT202"),
        ("rounds.py:proces", "FT202"),
        ("rounds.py", "FT202"),
    ],
)
def test_an_override_applies_or_is_a_finding(report, pattern, code):
    write("pyproject.toml", f'\n[tool.fedtypes.overrides."{pattern}"]\nsecure-aggregation-only = true')
    write("rounds.py", PROCESSES)
    found = report(".")
    assert [each["code"] for each in found["findings"]] == [code]
    assert code == "FT304" or found["places"] == [("pyproject.toml", 2)]


def test_an_idle_override_that_only_lifts_a_rule_fails_only_a_strict_check(report):
    write("pyproject.toml", SECURE_ONLY + 'overrides."*:debug_*".secure-aggregation-only = false')
    write("clean.py", f"total = {SECURE}")
    found = report(".")
    assert not found["findings"] and "*:debug_*" in found["notes"][0]
    assert [each["code"] for each in report(".", "--strict")["findings"]] == ["FT202"]


def test_an_override_for_a_file_that_is_not_checked_this_time_is_a_note(report):
    write("pyproject.toml", SECURE_ONLY + 'overrides."debug.py:*".secure-aggregation-only = false')
    write("debug.py", f"total = {PLAIN}")
    write("clean.py", f"total = {SECURE}")
    found = report("clean.py")
    assert not found["findings"] and "debug.py:*" in found["notes"][0]


@pytest.mark.parametrize(
    "text",
    [
        "[tool.fedtype]\nmax-upload = 1",
        "[tool.FedTypes]\nmax-upload = 1",
        "[tool.fed_types]\nmax-upload = 1",
        "[tools.fedtypes]\nmax-upload = 1",
        "[fedtypes]\nmax-upload = 1",
        '["tool.fedtypes"]\nmax-upload = 1',
        "max-upload = 1\n[tool.fedtypes]",
        "no-collect = true",
        "[tool.fedtypes]\n[tool.ruff]\nno_collect = true",
    ],
)
def test_a_table_or_key_that_is_nearly_ours_is_a_finding(report, text):
    write("pyproject.toml", text)
    write("clean.py", f"total = {SECURE}")
    assert [each["code"] for each in report(".")["findings"]] == ["FT202"]


def test_other_tools_and_a_dependency_on_fedtypes_are_not_ours(report):
    others = "[tool]\npytype.strict = true\nserver.max-upload = 1\nuv.sources.fedtypes = {path = '.'}"
    write("pyproject.toml", others)
    write("clean.py", f"total = {SECURE}")
    assert not report(".")["findings"]
