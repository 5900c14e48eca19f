"""The back end on Dask workers, and the frozen weights that stay there."""

import numpy as np
import pytest

import fedtypes as ft
from tests.algorithms.rounds.test_frozen import BUILDERS, MODEL, TABLE, train
from tests.runtime.distributed.test_dask import local_cluster, sent  # noqa: F401 (a fixture)
from tests.runtime.xla.comparing import EVALUATOR


@pytest.fixture(scope="module")
def client():
    with local_cluster(1) as client:
        yield client


@pytest.mark.parametrize("backend_name", ["xla", "numba"])
def test_frozen_weights_travel_once(backend_name, client, sent):  # noqa: F811
    process = BUILDERS["fed_avg"](MODEL)
    with ft.DaskExecutor(client, backend=backend_name):
        found = train(process, 3)
    assert TABLE.nbytes <= sum(sent) < 1.5 * TABLE.nbytes
    with EVALUATOR:
        np.testing.assert_allclose(found.trainable["head"], train(process, 3).trainable["head"], rtol=1e-5)
