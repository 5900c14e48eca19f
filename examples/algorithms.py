"""Every built-in algorithm and aggregator, on a small model. What they send stands in `fedtypes.lock`.

fedtypes check examples/algorithms.py
fedtypes show examples/algorithms.py:scaffold
"""

import numpy as np

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import aggregators
from fedtypes.learning import layers, losses, metrics, optimizers

model = ft.learning.from_layers(
    [layers.Dense(10)],
    {"x": "float32[?,64]", "y": "int32[?]"},
    loss=losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[metrics.SparseCategoricalAccuracy()],
)
sgd = optimizers.build_sgdm(0.1)
plateau = algorithms.create_reduce_lr_on_plateau(0.1, window_size=5, patience=5)

fed_avg = algorithms.build_weighted_fed_avg(model, sgd)
unweighted_fed_avg = algorithms.build_unweighted_fed_avg(model, sgd)
fed_avg_m = algorithms.build_weighted_fed_avg(model, sgd, optimizers.build_sgdm(1.0, momentum=0.9))
fed_adam = algorithms.build_weighted_fed_avg(model, sgd, optimizers.build_adam(0.01, epsilon=1e-3))
fed_yogi = algorithms.build_weighted_fed_avg(model, sgd, optimizers.build_yogi(0.01))
fed_per = algorithms.build_weighted_fed_avg(model, sgd, local_weights=["dense/bias"])
scheduled_fed_avg = algorithms.build_weighted_fed_avg_with_optimizer_schedule(model, lambda n: 0.1 / (1 + n))
adaptive_fed_avg = algorithms.build_adaptive_fed_avg(model, plateau, plateau)
fed_prox = algorithms.build_weighted_fed_prox(model, 0.01, sgd)
fed_sgd = algorithms.build_fed_sgd(model)
mime_lite = algorithms.build_weighted_mime_lite(model, optimizers.build_sgdm(0.1, momentum=0.9))
fed_pa = algorithms.build_fed_pa(model, sgd, num_epochs=5, burn_in_epochs=1, burn_in_rounds=10)
scaffold = algorithms.build_scaffold(model, sgd, num_clients=100)
fed_nova = algorithms.build_fed_nova(model, sgd, client_settings={"epochs": np.int32})
fed_dyn = algorithms.build_fed_dyn(model, sgd, alpha=0.01, num_clients=100)
q_fed_avg = algorithms.build_q_fed_avg(model, 0.1, q=1.0)
moon = algorithms.build_moon(model, sgd)
fed_sam = algorithms.build_fed_sam(model, sgd)
fed_lc = algorithms.build_fed_lc(model, sgd)
top_k_fed_avg = algorithms.build_top_k_fed_avg(model, sgd, fraction=0.01)
hierarchical = algorithms.build_hierarchical_fed_avg(model, sgd, num_edges=5, edge_rounds=2)
fed_kmeans = algorithms.build_fed_kmeans(10, [64])
simple_fedavg = algorithms.simple_fedavg.build_federated_averaging_process(model)

ditto = algorithms.build_ditto(model, sgd, proximal_strength=0.1)
fed_rep = algorithms.build_fed_rep(model, sgd, head=["dense/bias"])
fed_recon = algorithms.build_fed_recon(model, sgd, head=["dense/bias"])
per_fed_avg = algorithms.build_per_fed_avg(model, sgd)
pfedme = algorithms.build_pfedme(model, sgd)
ifca = algorithms.build_ifca(model, sgd, num_clusters=2)
fine_tuning = algorithms.build_fed_avg_with_fine_tuning(model, sgd)
local_training = algorithms.build_local_training(model, sgd)

backdoored = algorithms.build_weighted_fed_avg(model, sgd, attack=algorithms.attacks.Backdoor(target=0))
colluded = algorithms.build_weighted_fed_avg(model, sgd, attack=algorithms.attacks.ALittleIsEnough())

fed_async = algorithms.build_fed_async(model, sgd)
fed_buff = algorithms.build_fed_buff(model, sgd)
semi_sync = algorithms.build_semi_sync(model, sgd)
decentralized_sgd = algorithms.build_decentralized_sgd(model, sgd, algorithms.topologies.ring(10))

fed_eval = algorithms.build_fed_eval(model)
personal_eval = algorithms.build_personal_eval(model, ditto)
centralized_evaluation = algorithms.build_centralized_evaluation(model)

private = aggregators.DifferentiallyPrivateFactory
dp_fed_avg = algorithms.build_unweighted_fed_avg(
    model, sgd, model_aggregator=private.gaussian_adaptive(1.0, 100)
)

value = "float32[1000]"
median_norm = aggregators.PrivateQuantileEstimationProcess.no_noise(
    1.0, target_quantile=0.5, learning_rate=0.2
)
four_bits = aggregators.StochasticQuantizationFactory(bits=4)

plain_sum = aggregators.SumFactory().create(value)
mean = aggregators.MeanFactory().create(value, np.float32)
unweighted_mean = aggregators.UnweightedMeanFactory().create(value)
masked_mean = aggregators.build_federated_mean_masked(value, np.float32)
clipping = aggregators.clipping_factory(median_norm, aggregators.SumFactory()).create(value)
zeroing = aggregators.zeroing_factory(10.0, aggregators.SumFactory()).create(value)
fixed_clip_mean = aggregators.build_fixed_clip_norm_mean_process(clip_norm=1.0, model_update_type=value)
secure_sum = aggregators.SecureSumFactory(1.0).create(value)
modular_sum = aggregators.ModularClippingSumFactory(-128, 128).create("int32[1000]")
gaussian = private.gaussian_fixed(noise_multiplier=1.0, clients_per_round=100, clip=1.0).create(value)
tree = private.tree_aggregation(noise_multiplier=1.0, clients_per_round=100, l2_norm_clip=1.0).create(value)
quantized = four_bits.create(value)
rotated = aggregators.HadamardTransformFactory(four_bits).create(value)
top_k = aggregators.TopKFactory(0.01).create(value)
median = aggregators.CoordinateMedianFactory().create(value)
trimmed_mean = aggregators.TrimmedMeanFactory(0.1).create(value)
krum = aggregators.KrumFactory(num_byzantine=2).create(value)
bulyan = aggregators.BulyanFactory(num_byzantine=2).create(value)
geometric_median = aggregators.GeometricMedianFactory().create(value)
centered_clipping = aggregators.CenteredClippingFactory(1.0).create(value)
mixed_median = aggregators.NearestNeighborMixingFactory(2, aggregators.CoordinateMedianFactory()).create(
    value
)

histogram = algorithms.analytics.build_histogram("str", epsilon=1.0, delta=1e-5)
trie_hh = algorithms.analytics.build_trie_hh(10, epsilon=4.0, delta=2.3e-12, population=10**6)
