import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from tests.corpus import cases, to_type

FACTORIES = {
    "sum": aggregators.SumFactory,
    "mean": aggregators.MeanFactory,
    "unweighted_mean": aggregators.UnweightedMeanFactory,
    "clipping": aggregators.clipping_factory,
    "zeroing": aggregators.zeroing_factory,
    "dp_gaussian_fixed": aggregators.DifferentiallyPrivateFactory.gaussian_fixed,
    "secure_sum": aggregators.SecureSumFactory,
}


def to_argument(name, value):
    if name == "inner":
        return FACTORIES[value]()
    return (
        aggregators.PrivateQuantileEstimationProcess.no_noise(**value) if isinstance(value, dict) else value
    )


@pytest.mark.parametrize("case", cases("aggregators"))
def test_aggregation_follows_tff(case, backend):
    factory = FACTORIES[case["name"]](**{k: to_argument(k, v) for k, v in case["params"].items()})
    is_weighted = "weights" in case["rounds"][0]
    process = factory.create(to_type(case["value_type"]), *[np.float32] * is_weighted)
    state = process.initialize()
    for step in case["rounds"]:
        state, result, measurements = process.next(
            state, step["values"], *[step.get("weights")] * is_weighted
        )
        for found, expected in zip(ft.tree_leaves(result), step["result"], strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
        for name, expected in step.get("measurements", {}).items():
            assert measurements[name] == pytest.approx(expected, rel=1e-5)
