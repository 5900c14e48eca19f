"""Ways to combine the clients' values. A factory's `create` gives an `AggregationProcess`, and they nest."""

from fedtypes.algorithms.aggregators.bounding import (
    NormClippedAggregationMetrics,
    build_fixed_clip_norm_mean_process,
    clipping_factory,
    zeroing_factory,
)
from fedtypes.algorithms.aggregators.centers import CenteredClippingFactory, GeometricMedianFactory
from fedtypes.algorithms.aggregators.compression import (
    HadamardTransformFactory,
    StochasticQuantizationFactory,
    TopKFactory,
)
from fedtypes.algorithms.aggregators.factory import UnweightedAggregationFactory, WeightedAggregationFactory
from fedtypes.algorithms.aggregators.means import (
    MaskedMeanFactory,
    MeanFactory,
    SumFactory,
    UnweightedMeanFactory,
    build_federated_mean_masked,
)
from fedtypes.algorithms.aggregators.neighbors import BulyanFactory, KrumFactory, NearestNeighborMixingFactory
from fedtypes.algorithms.aggregators.private import DifferentiallyPrivateFactory
from fedtypes.algorithms.aggregators.quantile import PrivateQuantileEstimationProcess
from fedtypes.algorithms.aggregators.robust import CoordinateMedianFactory, TrimmedMeanFactory
from fedtypes.algorithms.aggregators.secure import ModularClippingSumFactory, SecureSumFactory

__all__ = [
    "BulyanFactory",
    "CenteredClippingFactory",
    "CoordinateMedianFactory",
    "DifferentiallyPrivateFactory",
    "GeometricMedianFactory",
    "HadamardTransformFactory",
    "KrumFactory",
    "MaskedMeanFactory",
    "MeanFactory",
    "ModularClippingSumFactory",
    "NearestNeighborMixingFactory",
    "NormClippedAggregationMetrics",
    "PrivateQuantileEstimationProcess",
    "SecureSumFactory",
    "StochasticQuantizationFactory",
    "SumFactory",
    "TopKFactory",
    "TrimmedMeanFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "WeightedAggregationFactory",
    "build_federated_mean_masked",
    "build_fixed_clip_norm_mean_process",
    "clipping_factory",
    "zeroing_factory",
]
