"""The disk cache and Ctrl-C, as fresh processes meet them."""

import itertools
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.runtime import cache as kernel_cache
from tests.runtime.rounds import WEIGHTS, datasets, train

TRAIN = """
import json, sys
from tests.runtime.rounds import WEIGHTS, datasets, train
weights = train(WEIGHTS, {rate}, datasets({clients}, {batch_size}))
print(json.dumps({{"weights": weights.tolist(), "numba": "numba" in sys.modules}}))
"""
UNUSED_SIZES = itertools.count(7001)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[4],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        text=True,
    )


def start_training(cache, rate=0.1, clients=9, batch_size=4):
    """Gives a function that checks its result, and says whether it had to import Numba."""
    code = TRAIN.format(rate=rate, clients=clients, batch_size=batch_size)
    child = start(code, FEDTYPES_CACHE_DIR=cache)

    def finish():
        report = json.loads(child.communicate()[0])
        assert report["weights"] == train(WEIGHTS, rate, datasets(clients, batch_size)).tolist()
        return report["numba"]

    return finish


def entries(cache):
    """A file that is written again is another file."""
    return {path: path.stat().st_ino for path in cache.glob("*/*")}


@pytest.fixture(scope="module")
def filled_by_four(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    imported = [finish() for finish in [start_training(cache) for _ in range(4)]]
    assert any(imported)
    return cache


@pytest.fixture
def cache(filled_by_four, tmp_path):
    return shutil.copytree(filled_by_four, tmp_path / "cache")


def test_a_warm_run_never_imports_numba(cache):
    assert not start_training(cache)()


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="LLVM links elsewhere")
def test_a_warm_run_never_loads_llvm(cache):
    code = TRAIN.format(rate=0.1, clients=9, batch_size=4) + "print('llvmlite.binding' in sys.modules)"
    assert start(code, FEDTYPES_CACHE_DIR=cache).communicate()[0].endswith("}\nFalse\n")


def test_other_cohorts_batches_and_rates_compile_nothing(cache):
    before = entries(cache)
    start_training(cache, rate=0.03, clients=1013, batch_size=7)()
    assert entries(cache) == before


def test_a_damaged_cache_is_mended(cache):
    whole = {path: path.read_bytes() for path in entries(cache)}
    damages = [
        lambda code: b"",
        lambda code: code[: len(code) // 2],
        lambda code: code[:200] + bytes(100) + code[300:],
        lambda code: next(other for other in whole.values() if other != code),
    ]
    for i, (path, code) in enumerate(whole.items()):
        path.write_bytes(damages[i % len(damages)](code))
    assert start_training(cache)()
    assert not start_training(cache)()


def fresh_kernel():
    """Runs a kernel that this process has not loaded yet, and so looks for in the cache."""
    size = next(UNUSED_SIZES)
    x = np.arange(2 * size).reshape(2, size)  # One kernel would serve flat arrays of all sizes.
    add_rows = ft.numpy_computation(lambda x: x + x[::-1], ft.TensorType(np.int16, x.shape))
    np.testing.assert_array_equal(add_rows(x), x + x[::-1])


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache for this process, which has the driver loaded already."""
    fresh_kernel()
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_cache_that_cannot_be_made_is_done_without(own_cache):
    own_cache.write_text("a file is in the way")
    fresh_kernel()
    assert own_cache.read_text() == "a file is in the way"


@pytest.mark.parametrize("step", ["tempfile.mkstemp", "os.replace"])
def test_a_read_only_cache_is_left_as_it_is(own_cache, monkeypatch, step):
    def refuse(*args, **kwargs):  # Permissions would not stop root.
        raise PermissionError("read-only")

    fresh_kernel()
    before = entries(own_cache)
    monkeypatch.setattr(step, refuse)
    fresh_kernel()
    assert entries(own_cache) == before != {}


@posix_only
def test_code_is_not_read_from_a_folder_that_others_can_write_to(own_cache):
    kernel_cache.write("entry", b"code")
    assert kernel_cache.read("entry") == b"code"
    kernel_cache.folder().chmod(0o777)
    assert kernel_cache.read("entry") is None


def test_the_entries_used_longest_ago_make_room(own_cache, monkeypatch):
    fresh_kernel()
    (oldest,) = entries(own_cache)
    os.utime(oldest, (0, 0))
    limit = 2.5 * oldest.stat().st_size
    monkeypatch.setenv("FEDTYPES_CACHE_LIMIT_MB", str(limit / 2**20))
    for _ in range(4):
        fresh_kernel()
    assert not oldest.exists()
    assert 0 < sum(path.stat().st_size for path in entries(own_cache)) <= limit


@pytest.mark.parametrize("limit", ["large", "nan", "-1"])
def test_a_bad_limit_is_refused(own_cache, monkeypatch, limit):
    monkeypatch.setenv("FEDTYPES_CACHE_LIMIT_MB", limit)
    with pytest.raises(ft.FedtypesError, match="FEDTYPES_CACHE_LIMIT_MB"):
        fresh_kernel()


INTERRUPTED = """
import signal
import numpy as np
import fedtypes as ft
signal.signal(signal.SIGINT, signal.default_int_handler)

def spin(n):
    ft.ops.debug_print("spinning")
    return ft.ops.while_loop(lambda n: n > 0, lambda n: n % 7 + 1, n)

local = ft.numpy_computation(spin, "int32")
total = ft.federated_computation(lambda ns: ft.federated_sum(ft.federated_map(local, ns)), "{int32}@CLIENTS")

@ft.federated_computation("{int32}@CLIENTS")
def halves(ns):
    add = lambda total, n: total + n.astype("float16")
    return ft.federated_aggregate(ft.federated_map(local, ns), np.float16(0), add, add, lambda x: x)

with ft.LocalExecutor(devices=2):
    for call in (lambda: local(1), lambda: total([0, 1]), lambda: total([1] * 9), lambda: halves([1] * 9)):
        try:
            call()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    print("total", total([0, -3]))
"""


@posix_only
def test_ctrl_c_ends_loops_that_would_never_end():
    child = start(INTERRUPTED)
    try:
        for spinning in (1, 2, 2, 2):
            for _ in range(spinning):
                assert "spinning" in child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "interrupted\n"
        assert child.communicate(timeout=60)[0].endswith("total -3\n")  # No device is left spinning.
    finally:
        child.kill()
