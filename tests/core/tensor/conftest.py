import pytest


@pytest.fixture(autouse=True)
def evaluator(evaluator):
    """These tests are of the language, so they run on the evaluator unless they ask for each `backend`."""
