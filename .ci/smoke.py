"""What is short enough for an emulator: the demo, a resumed run, and the tests of the kernels."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from fedtypes.cli import main

KERNEL_TESTS = [
    "tests/runtime/cpu/codegen/test_elementwise.py::test_ufuncs",
    "tests/runtime/cpu/codegen/test_summation.py",
    "tests/runtime/cpu/vm/test_devices.py",
]


def weights_after(folder: Path, *settings: str) -> dict[str, bytes]:
    assert main(["run", "--out", str(folder), *settings]) == 0
    return {name: array.tobytes() for name, array in load_file(folder / "weights.safetensors").items()}


with tempfile.TemporaryDirectory() as scratch:
    os.environ["FEDTYPES_CACHE_DIR"] = str(Path(scratch, "kernels"))
    whole = weights_after(Path(scratch, "whole"))
    assert weights_after(Path(scratch, "resumed"), "--set", "rounds=28") != whole
    assert weights_after(Path(scratch, "resumed")) == whole
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *KERNEL_TESTS]))
