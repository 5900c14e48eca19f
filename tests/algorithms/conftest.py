import pytest

import fedtypes as ft


@pytest.fixture(autouse=True)
def numpy_unless_asked(request):
    """Tests of logic compile nothing. Those that take the `backend` fixture also run on kernels."""
    if "backend" in request.fixturenames:
        yield
        return
    with ft.LocalExecutor(backend="numpy"):
        yield
