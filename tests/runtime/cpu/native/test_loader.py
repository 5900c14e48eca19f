"""No machine code outlives an edit to what generated it, and no compiling process outlives its caller."""

import ctypes
import importlib.resources
import re
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import fedtypes as ft
from fedtypes.runtime import cache
from fedtypes.runtime.cpu.native import loader
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel

PACKAGE = Path(ft.__file__).parent


@attrs.frozen
class Empty:
    def source(self):
        return f"define void @{loader.ENTRY}() {{ ret void }}"


@attrs.frozen
class Constant:
    value: int

    def source(self):
        if self.value < 0:
            raise KeyboardInterrupt
        return f"define i64 @{loader.ENTRY}() {{ ret i64 {self.value} }}"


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


@pytest.fixture
def processes(tmp_path, monkeypatch):
    """Those that the loader starts, with an empty cache, for two kernels or more."""
    started, popen = [], subprocess.Popen
    loader._toolchain()  # Describing the machine may start a process too.
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "_KERNELS_FOR_A_PROCESS", 2)
    monkeypatch.setattr(loader, "count_cores", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    return started


def assert_constants_load(values):
    addresses = loader.load(map(Constant, values))
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(address)() for address in addresses] == values


def test_no_compiling_process_is_left_behind(processes):
    assert_constants_load([1, 2])
    with pytest.raises(KeyboardInterrupt):
        loader.load([Constant(-1), Constant(3)])
    assert [process.returncode is not None for process in processes] == [True, True]


def test_a_compiling_process_fills_the_cache(processes):
    kernels = [ScalarKernel("trampoline", "jump")] * 2
    with loader._compiling_from_the_end(kernels):
        assert processes[0].wait() == 0
    assert cache.read(loader._name(kernels[0]))


@pytest.mark.parametrize(("value", "fault"), [(10, "missing"), (20, "failing")])
def test_a_compiling_process_that_fails_costs_nothing(processes, monkeypatch, tmp_path, value, fault):
    if fault == "missing":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    else:
        monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    assert_constants_load([value, value + 1])
    assert len(processes) == (fault == "failing")


def test_the_import_path_may_hold_path_objects(processes, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert_constants_load([30, 31])
