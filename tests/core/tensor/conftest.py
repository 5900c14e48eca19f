import pytest

import fedtypes as ft


@pytest.fixture(autouse=True)
def evaluator():
    """These tests are of the language. Those of the runtime hold the compiler to the evaluator."""
    with ft.LocalExecutor(backend="numpy"):
        yield
