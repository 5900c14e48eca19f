import pytest

import fedtypes as ft


@pytest.fixture(autouse=True)
def evaluator():
    """These tests are of the language, so they run on the evaluator unless they ask for each `backend`."""
    with ft.LocalExecutor(backend="numpy"):
        yield
