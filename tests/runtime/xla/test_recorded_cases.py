"""The recorded cases once more, so that each runs both on one device and on eight."""

import jax
import pytest

from tests.algorithms.aggregators.test_recorded import test_aggregation_follows_tff  # noqa: F401
from tests.algorithms.test_recorded_learning import test_training_follows_tff  # noqa: F401
from tests.core.federated.test_conformance import test_result
from tests.runtime.xla.comparing import xla


@pytest.fixture
def backend(request, monkeypatch):
    if request.function is test_result:  # It makes an executor of its own, which takes all devices.
        monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        yield "xla"
        return
    with xla(8):
        yield "xla"
