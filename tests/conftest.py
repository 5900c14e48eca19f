import pytest
from hypothesis import HealthCheck, settings

import fedtypes as ft

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["numpy", "numba"])
def backend(request):
    """Runs a test on each backend."""
    with ft.LocalExecutor(backend=request.param):
        yield request.param
