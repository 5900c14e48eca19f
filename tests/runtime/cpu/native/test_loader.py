"""No machine code outlives an edit to what generated it."""

import importlib.resources
import re
import shutil
from pathlib import Path

import attrs
import pytest

import fedtypes as ft
from fedtypes.runtime.cpu.native import cache, loader

PACKAGE = Path(ft.__file__).parent


@attrs.frozen
class Empty:
    def source(self):
        return f"define void @{loader.ENTRY}() {{ ret void }}"


def generators():
    """The CPU back end, and the modules of primitives from which its code generators take constants."""
    own = sorted((PACKAGE / "runtime/cpu").rglob("*.py"))
    text = "".join(path.read_text("utf-8") for path in own if path.parent.name in ("codegen", "scalar"))
    taken = re.findall(r"from fedtypes\.(core\.tensor\.[\w.]+) import", text)
    modules = [importlib.import_module(f"fedtypes.{name}") for name in sorted(set(taken))]
    return [path.relative_to(PACKAGE) for path in (*own, *(Path(module.__file__) for module in modules))]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package, which the loader takes for the one in use."""
    copy = shutil.copytree(PACKAGE, tmp_path / "fedtypes", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(importlib.resources, "files", lambda name: copy)
    yield copy
    loader._toolchain.cache_clear()


def test_an_edit_to_any_code_generator_makes_a_kernel_look_for_another_entry(package, monkeypatch):
    def entry():
        asked = []
        loader._toolchain.cache_clear()
        monkeypatch.setattr(loader, "_addresses", {})
        monkeypatch.setattr(loader, "_link", lambda code, name: 0)
        monkeypatch.setattr(cache, "read", lambda name: asked.append(name) or b"code")
        loader.load([Empty()])
        return asked[0]

    before = entry()
    assert entry() == before
    for path in generators():
        with (package / path).open("a") as file:
            file.write("EDITED = True\n")
        assert before != (before := entry()), path
