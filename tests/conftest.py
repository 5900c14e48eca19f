import os

import pytest
from hypothesis import HealthCheck, settings

import fedtypes as ft
from fedtypes.core.spans import Span

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # JAX reads it when it is imported.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keeps the tests' kernels out of the user's cache. `pytest --cache-clear` deletes them."""
    os.environ["FEDTYPES_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "d" / "fedtypes")
    config.addinivalue_line("filterwarnings", "ignore:.*JAX found no accelerator")
    config.addinivalue_line("filterwarnings", "error:.*a check failed on the device")
    config.addinivalue_line("markers", "quotes_source: errors show their source line, as they do for users")


@pytest.fixture(params=["numpy", "numba", "xla"])
def backend(request):
    """Runs a test on each backend."""
    devices = None
    if request.param == "xla":  # Given as a list, a CPU brings no warning.
        devices = pytest.importorskip("jax", reason="needs the extra `jax`").local_devices()[:1]
    with ft.LocalExecutor(devices, backend=request.param):
        yield request.param


@pytest.fixture
def evaluator():
    """Runs a test on the NumPy evaluator, which compiles nothing."""
    with ft.LocalExecutor(backend="numpy"):
        yield


@pytest.fixture(autouse=True)
def unquoted_errors(request, monkeypatch):
    """An error quotes its source line, where `match=` would find a test's own words and never fail."""
    if request.node.get_closest_marker("quotes_source") is None:
        monkeypatch.setattr(Span, "source", "")
