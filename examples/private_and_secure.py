"""FedAvg with differential privacy, in which the server sees nothing of a client but through secure sums.

`pyproject.toml` holds this file to the rule `secure-aggregation-only`. The epsilon needs the extra `privacy`.
"""

import numpy as np

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms.aggregators import DifferentiallyPrivateFactory, SecureSumFactory
from fedtypes.learning import layers, losses, metrics, optimizers

CLIENTS, EXAMPLES, FEATURES, CLASSES = 1000, 10, 8, 3
CLIENTS_PER_ROUND, ROUNDS = 50, 10

model = ft.learning.from_layers(
    [layers.Dense(CLASSES)],
    {"x": f"float32[?,{FEATURES}]", "y": "int32[?]"},
    loss=losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[metrics.SparseCategoricalAccuracy()],
)
secure_metrics = SecureSumFactory(1000.0)
process = algorithms.build_unweighted_fed_avg(
    model,
    optimizers.build_sgdm(0.5),
    model_aggregator=DifferentiallyPrivateFactory.gaussian_fixed(
        noise_multiplier=1.0, clients_per_round=CLIENTS_PER_ROUND, clip=0.5, sum_factory=SecureSumFactory(0.5)
    ),
    metrics_aggregator=secure_metrics,
)
evaluation = algorithms.build_fed_eval(model, metrics_aggregator=secure_metrics)


def main():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, FEATURES))

    def new_client():
        y = rng.integers(CLASSES, size=EXAMPLES)
        return [{"x": centres[y] + rng.normal(size=(EXAMPLES, FEATURES)), "y": y}]

    clients, held_out = [new_client() for _ in range(CLIENTS)], [new_client() for _ in range(50)]
    sampling = algorithms.PoissonSampling(CLIENTS_PER_ROUND / CLIENTS)
    state = process.initialize()
    for _ in range(ROUNDS):
        state, _ = process.next(state, [each for each in clients if rng.random() < sampling.probability])
    print(f"Held-out accuracy: {evaluation(process.get_model_weights(state), held_out)['accuracy']:.1%}")
    print(algorithms.privacy_spent(process, sampling, ROUNDS, delta=1e-4))


if __name__ == "__main__":
    main()
