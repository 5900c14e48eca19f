import os

import pytest
from hypothesis import HealthCheck, settings

import fedtypes as ft

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keeps the tests' kernels out of the user's cache. `pytest --cache-clear` deletes them."""
    os.environ["FEDTYPES_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "d" / "fedtypes")


@pytest.fixture(params=["numpy", "numba"])
def backend(request):
    """Runs a test on each backend."""
    with ft.LocalExecutor(backend=request.param):
        yield request.param
