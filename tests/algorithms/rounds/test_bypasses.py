"""What goes around a secure or robust aggregator is never silent."""

import pytest

from fedtypes import algorithms
from fedtypes.algorithms import aggregators
from fedtypes.learning import layers, optimizers
from tests.algorithms.linear import MODEL, build_model

pytestmark = pytest.mark.filterwarnings("error")
SGD = optimizers.build_sgdm(0.1, momentum=0.9)
NORMALIZED = build_model(layers.BatchNormalization())
guarded = pytest.mark.parametrize(
    "aggregator",
    [
        aggregators.CoordinateMedianFactory(),
        aggregators.clipping_factory(1.0, aggregators.GeometricMedianFactory(1)),
        aggregators.clipping_factory(1.0, aggregators.MeanFactory(aggregators.SecureSumFactory(9.0))),
    ],
)


@guarded
def test_non_trainable_weights_warn_until_a_policy_is_chosen(aggregator):
    with pytest.warns(UserWarning, match="non-trainable weights bypass") as caught:
        algorithms.build_weighted_fed_avg(NORMALIZED, SGD, model_aggregator=aggregator)
    assert caught[0].filename == __file__
    algorithms.build_weighted_fed_avg(NORMALIZED, SGD, model_aggregator=aggregator, non_trainable="average")
    algorithms.build_weighted_fed_avg(MODEL, SGD, model_aggregator=aggregator)


@guarded
@pytest.mark.parametrize("build", [algorithms.build_scaffold, algorithms.build_weighted_mime_lite])
def test_side_reports_warn_until_their_sum_is_chosen(aggregator, build):
    with pytest.warns(UserWarning, match="beside their update"):
        build(MODEL, SGD, model_aggregator=aggregator)
    build(MODEL, SGD, model_aggregator=aggregator, metrics_aggregator=aggregators.SumFactory())


def test_a_plain_aggregator_has_nothing_to_guard():
    clipped = aggregators.clipping_factory(1.0, aggregators.MeanFactory())
    algorithms.build_scaffold(NORMALIZED, SGD, model_aggregator=clipped)
