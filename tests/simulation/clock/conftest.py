from tests.algorithms.conftest import numpy_unless_asked  # noqa: F401 (pytest finds the fixture here)
