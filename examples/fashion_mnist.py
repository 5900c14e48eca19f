"""FedAvg on Fashion-MNIST with a 784-200-200-10 network: 100 IID clients, 10 a round, batches of 10.

Usage: fashion_mnist.py [FOLDER], where FOLDER holds the four IDX files. Without it they are taken from
Debian's package dataset-fashion-mnist, or else downloaded once.
"""

import sys

import fedtypes as ft
from fedtypes import simulation
from fedtypes.learning import layers, losses, metrics, optimizers

model = ft.learning.from_layers(
    [layers.Dense(200, activation="relu"), layers.Dense(200, activation="relu"), layers.Dense(10)],
    {"x": "float32[?,784]", "y": "int32[?]"},
    loss=losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[metrics.SparseCategoricalAccuracy()],
)
process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.05))
evaluation = ft.algorithms.build_centralized_evaluation(model)


def main(folder=None):
    train, test = simulation.load_fashion_mnist(folder)
    clients = simulation.ClientData.from_partition(train, simulation.partition_iid(train["y"], 100))
    sampler = simulation.UniformSampler(100, 10)
    selection = simulation.ClientSelection(clients, sampler, batch_size=10, shuffle=True)
    test_batches = ft.Dataset.from_tensor_slices(test).batch(500)

    def evaluate(state):
        return evaluation(process.get_model_weights(state), test_batches)

    state = simulation.run_training_process(
        process, selection, total_rounds=100, evaluation_fn=evaluate, rounds_per_evaluation=10, progress=True
    )
    print(f"Test accuracy: {evaluate(state)['accuracy']:.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
