"""What is short enough for an emulator: the demo, a resumed run, and the tests of the kernels."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from fedtypes.cli import main

KERNEL_TESTS = [
    "codegen/test_elementwise.py::test_ufuncs",
    "codegen/test_large_ops.py::test_products",
    "codegen/test_large_ops.py::test_a_mesh_changes_no_bit[4]",
    "native/test_targets.py::test_every_c_function_that_a_kernel_can_name_resolves",
    "vm/test_devices.py::test_the_bits_are_the_same_on_any_number_of_devices",
]


def weights_after(folder: Path, *settings: str) -> dict[str, bytes]:
    assert main(["run", "--out", str(folder), *settings]) == 0
    return {name: array.tobytes() for name, array in load_file(folder / "weights.safetensors").items()}


with tempfile.TemporaryDirectory() as scratch:
    os.environ["FEDTYPES_CACHE_DIR"] = str(Path(scratch, "kernels"))
    whole = weights_after(Path(scratch, "whole"))
    assert weights_after(Path(scratch, "resumed"), "--set", "rounds=28") != whole
    assert weights_after(Path(scratch, "resumed")) == whole
sys.exit(pytest.main(["-q", "--durations=5", *(f"tests/runtime/cpu/{test}" for test in KERNEL_TESTS)]))
