"""The kinds of part that a config can name. A part's other keys are the keyword arguments of its maker."""

import fnmatch
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from fedtypes import algorithms, learning
from fedtypes.algorithms import aggregators, attacks, topologies
from fedtypes.learning import layers, losses, metrics, models, optimizers
from fedtypes.simulation.clock import delays
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.data import partitioners, samplers, sized_partitioners
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.loaders import cifar, emnist, hugging_face, image_folders, mnist, tff
from fedtypes.simulation.experiments.config.torch_model import torch_model

Kinds = Mapping[str, Callable[..., Any]]


def _prefixed(module: ModuleType, prefix: str) -> Kinds:
    names = getattr(module, "__all__", dir(module))
    return {name.removeprefix(prefix): getattr(module, name) for name in names if name.startswith(prefix)}


def _subclasses(module: ModuleType, base: type) -> Kinds:
    found = {name: getattr(module, name) for name in module.__all__}
    return {
        name: x for name, x in found.items() if inspect.isclass(x) and issubclass(x, base) and x is not base
    }


# These hold their images as uint8.
DATA_OF_BYTES: Kinds = {
    "cifar10": cifar.load_cifar10,
    "cifar100": cifar.load_cifar100,
    "emnist": emnist.load_emnist,
    "federated_cifar100": tff.load_federated_cifar100,
    "federated_emnist": tff.load_federated_emnist,
    "hugging_face": hugging_face.load_hugging_face,
    "image_folder": image_folders.load_image_folder,
}
DATA: Kinds = {
    "digits": mnist.load_digits,
    "mnist": mnist.load_mnist,
    "fashion_mnist": mnist.load_fashion_mnist,
    **DATA_OF_BYTES,
    "federated_shakespeare": tff.load_federated_shakespeare,
    "csv": ClientData.from_csv,
    "parquet": ClientData.from_parquet,
    "npz": ClientData.from_npz,
    "hdf5": ClientData.from_hdf5,
    "leaf": ClientData.from_leaf,
    "play": ClientData.from_play,
}
SAMPLERS: Kinds = {
    "uniform": samplers.UniformSampler,
    "poisson": samplers.PoissonSampler,
    "epoch": samplers.EpochSampler,
}
ALGORITHMS: Kinds = {
    "weighted_fed_avg": algorithms.build_weighted_fed_avg,
    "unweighted_fed_avg": algorithms.build_unweighted_fed_avg,
    "weighted_fed_avg_with_optimizer_schedule": algorithms.build_weighted_fed_avg_with_optimizer_schedule,
    "weighted_fed_prox": algorithms.build_weighted_fed_prox,
    "fed_sgd": algorithms.build_fed_sgd,
    "weighted_mime_lite": algorithms.build_weighted_mime_lite,
    "adaptive_fed_avg": algorithms.build_adaptive_fed_avg,
    "fed_pa": algorithms.build_fed_pa,
    "scaffold": algorithms.build_scaffold,
    "fed_avg_with_fine_tuning": algorithms.build_fed_avg_with_fine_tuning,
    "local_training": algorithms.build_local_training,
    "ditto": algorithms.build_ditto,
    "fed_dyn": algorithms.build_fed_dyn,
    "fed_nova": algorithms.build_fed_nova,
    "fed_recon": algorithms.build_fed_recon,
    "fed_rep": algorithms.build_fed_rep,
    "ifca": algorithms.build_ifca,
    "moon": algorithms.build_moon,
    "per_fed_avg": algorithms.build_per_fed_avg,
    "pfedme": algorithms.build_pfedme,
    "q_fed_avg": algorithms.build_q_fed_avg,
    "fed_sam": algorithms.build_fed_sam,
    "fed_lc": algorithms.build_fed_lc,
    "top_k_fed_avg": algorithms.build_top_k_fed_avg,
    "hierarchical_fed_avg": algorithms.build_hierarchical_fed_avg,
    "fed_async": algorithms.build_fed_async,
    "fed_buff": algorithms.build_fed_buff,
    "semi_sync": algorithms.build_semi_sync,
    "decentralized_sgd": algorithms.build_decentralized_sgd,
}
# Those whose clients have personal models. On a partition, each client then holds out its own test part.
PERSONAL_ALGORITHMS = frozenset(
    [
        "fed_avg_with_fine_tuning",
        "local_training",
        "ditto",
        "fed_recon",
        "fed_rep",
        "ifca",
        "per_fed_avg",
        "pfedme",
    ]
)
_DISCOUNTS: Kinds = {
    "constant": algorithms.ConstantDiscount,
    "polynomial": algorithms.PolynomialDiscount,
    "hinge": algorithms.HingeDiscount,
}
_TOPOLOGIES: Kinds = {
    "ring": topologies.ring,
    "torus": topologies.torus,
    "complete": topologies.complete,
    "random_regular": topologies.random_regular,
    "small_world": topologies.small_world,
    "edges": topologies.from_edges,
}
_DELAYS: Kinds = {
    "log_normal": delays.LogNormalDelay,
    "proportional": delays.ProportionalDelay,
    "groups": delays.GroupDelay,
    "trace": delays.TraceDelay.from_csv,
}
PRIVATE_AGGREGATORS: Kinds = {
    "gaussian_fixed": aggregators.DifferentiallyPrivateFactory.gaussian_fixed,
    "gaussian_adaptive": aggregators.DifferentiallyPrivateFactory.gaussian_adaptive,
    "tree_aggregation": aggregators.DifferentiallyPrivateFactory.tree_aggregation,
}
AGGREGATORS: Kinds = {
    "mean": aggregators.MeanFactory,
    "unweighted_mean": aggregators.UnweightedMeanFactory,
    "sum": aggregators.SumFactory,
    "clipping": aggregators.clipping_factory,
    "zeroing": aggregators.zeroing_factory,
    "secure_sum": aggregators.SecureSumFactory,
    "modular_clipping_sum": aggregators.ModularClippingSumFactory,
    "stochastic_quantization": aggregators.StochasticQuantizationFactory,
    "hadamard_transform": aggregators.HadamardTransformFactory,
    "top_k": aggregators.TopKFactory,
    "coordinate_median": aggregators.CoordinateMedianFactory,
    "trimmed_mean": aggregators.TrimmedMeanFactory,
    "krum": aggregators.KrumFactory,
    "bulyan": aggregators.BulyanFactory,
    "geometric_median": aggregators.GeometricMedianFactory,
    "centered_clipping": aggregators.CenteredClippingFactory,
    "nearest_neighbor_mixing": aggregators.NearestNeighborMixingFactory,
    "masked_mean": aggregators.MaskedMeanFactory,
    **PRIVATE_AGGREGATORS,
}
_ATTACKS: Kinds = {
    "label_flip": attacks.LabelFlip,
    "sign_flip": attacks.SignFlip,
    "gaussian_noise": attacks.GaussianNoise,
    "a_little_is_enough": attacks.ALittleIsEnough,
    "inner_product_manipulation": attacks.InnerProductManipulation,
    "backdoor": attacks.Backdoor,
    "model_replacement": attacks.ModelReplacement,
}
OPTIMIZERS: Kinds = {**_prefixed(optimizers, "build_"), "schedule": optimizers.schedule_learning_rate}
_SCHEDULES: Kinds = {
    "cosine": optimizers.cosine_schedule,
    "step": optimizers.step_schedule,
    "warmup": optimizers.warmup_schedule,
}
_CLOCKS: Kinds = {"virtual": VirtualClock}
_MODELS: Kinds = {"layers": learning.from_layers, **_prefixed(models, ""), "torch": torch_model}
_LAYERS: Kinds = {
    name: x for name, x in _subclasses(layers, layers.Layer).items() if x is not layers.Composite
}
_BOUNDS: Kinds = {"quantile": aggregators.PrivateQuantileEstimationProcess.no_noise}

# The kinds that a key may name, by a pattern of the key.
_KINDS_BY_KEY: Mapping[str, Kinds] = {
    "data": DATA,
    "partition": {**_prefixed(partitioners, "partition_"), **_prefixed(sized_partitioners, "partition_")},
    "sampler": SAMPLERS,
    "model": _MODELS,
    "layers": _LAYERS,
    "shortcut": _LAYERS,
    "loss": _subclasses(losses, losses.Loss),
    "metrics": _subclasses(metrics, metrics.Metric),
    "algorithm": ALGORITHMS,
    "attack": _ATTACKS,
    "discount": _DISCOUNTS,
    "topology": _TOPOLOGIES,
    "clock": _CLOCKS,
    "delay": _DELAYS,
    "delays": _DELAYS,
    "*optimizer": OPTIMIZERS,
    "*learning_rate_fn": _SCHEDULES,
    "schedule_fn": _SCHEDULES,
    "*aggregator": AGGREGATORS,
    "*_factory": AGGREGATORS,
    "inner": AGGREGATORS,
    "*ing_norm": _BOUNDS,
    "*_bound_threshold": _BOUNDS,
    "*_lr_callback": {"reduce_lr_on_plateau": algorithms.create_reduce_lr_on_plateau},
}
# Under these keys, the text `module:name` stands for that function itself, and not for its result.
_FUNCTION_KEYS = (
    "fn",
    "*_fn",
    "*activation",
    "*_initializer",
    "client_weighting",
    "loss",
    "discount",
    "delay*",
)


def kinds_for(key: str) -> Kinds:
    return next((kinds for pattern, kinds in _KINDS_BY_KEY.items() if fnmatch.fnmatchcase(key, pattern)), {})


def takes_function(key: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in _FUNCTION_KEYS)
