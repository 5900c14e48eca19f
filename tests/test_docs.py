"""Runs the examples in the Markdown pages: those of one page in order, in an empty folder.

A `python` block must pass without a warning, unless it starts with `# error[FT001]` or `# warning[FT401]`:
then it must give that code. A block with a `title="file"` is saved under that name. On a page with such
files, each `$ fedtypes check` in a `console` block is run, and must print the lines shown, in that order.
"""

import itertools
import re
import shlex
import sys
import textwrap
import types
import warnings
from pathlib import Path

import pytest

import fedtypes as ft
from fedtypes.cli import main
from fedtypes.core.errors import Code, MissingExtraError

pytestmark = pytest.mark.quotes_source

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^( *)```(?P<language>\w*)(?: title="(?P<file>.*)")?.*\n(?P<body>(?s:.*?))^\1```$', re.M)
CHECK = re.compile(r"^\$ fedtypes (check .*)\n((?:(?!\$ ).*\n)*)", re.M)
EXTRAS = {
    "distributed",
    "dp_accounting",
    "jax",
    "keras",
    "h5py",
    "matplotlib",
    "peft",
    "pyarrow",
    "torch",
    "transformers",
}


def run_python(code, first_line, page, namespace):
    # Padded, so that errors show the line of the page.
    compiled = compile("\n" * first_line + code, str(page), "exec", dont_inherit=True)
    if expected := re.match(r"# (error\[FT\d+\])", code):
        with pytest.raises(ft.FedtypesError, match=re.escape(expected[1])):
            exec(compiled, namespace)
    elif expected := re.match(r"# (warning\[FT\d+\])", code):
        with pytest.warns(ft.FedtypesWarning, match=re.escape(expected[1])):
            exec(compiled, namespace)
    else:
        with warnings.catch_warnings(action="error", category=ft.FedtypesWarning):
            exec(compiled, namespace)


def run_checks(session, capsys):
    for command, shown in CHECK.findall(session):
        capsys.readouterr()
        status = main(shlex.split(command))
        printed = "".join(capsys.readouterr())
        assert (status != 0) == ("error" in shown), printed
        remaining = iter(printed.splitlines())
        assert all(line in remaining for line in shown.splitlines() if line != "..."), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    text, module = page.read_text(encoding="utf-8"), types.ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    blocks = list(FENCE.finditer(text))
    assert 2 * len(blocks) == len(re.findall(r"^ *```", text, re.M)), "a block is not closed"
    checks_files = bool(CHECK.search(text)) and any(block["file"] for block in blocks)
    for block in blocks:
        body = textwrap.dedent(block["body"])
        if block["file"]:
            Path(block["file"]).write_text(body, encoding="utf-8")
        try:
            if block["language"] == "python" and not (block["file"] and checks_files):
                run_python(body, text.count("\n", 0, block.start("body")), page, vars(module))
            elif block["language"] == "console" and checks_files:
                run_checks(body, capsys)
        except (MissingExtraError, ModuleNotFoundError) as error:
            missing = getattr(error.__cause__ or error, "name", None) or ""
            if missing.partition(".")[0] not in EXTRAS:
                raise
            pytest.skip(f"{page.name} needs {missing}, which comes with an extra")


def test_the_architecture_shows_the_ir_that_is_printed(capsys):
    page, namespace = ROOT / "docs" / "architecture.md", {}
    blocks = list(FENCE.finditer(page.read_text(encoding="utf-8")))
    pairs = [(code, shown) for code, shown in itertools.pairwise(blocks) if code["language"] == "python"]
    assert len(pairs) == 3
    for code, shown in pairs:
        exec(code["body"], namespace)
        printed = map(str.strip, capsys.readouterr().out.splitlines())
        assert all(line.strip() in printed for line in shown["body"].splitlines() if line.strip() != "...")


def public_modules(module):
    yield module.__name__
    for name in module.__all__:
        if isinstance(member := getattr(module, name), types.ModuleType):
            yield from public_modules(member)


def test_the_api_reference_shows_each_public_module():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.M)) == sorted(public_modules(ft))


@pytest.mark.parametrize("code", Code, ids=lambda code: code.value)
def test_each_code_has_a_failing_and_a_mended_example(code):
    sections = re.split(r"\n###? ", (ROOT / "docs" / "errors.md").read_text(encoding="utf-8"))
    (section,) = [section for section in sections if section.startswith(code.value)]
    blocks = [block for block in FENCE.finditer(section) if not block["file"]]
    assert [f"[{code.value}]" in block["body"] for block in blocks] == [True, False]
