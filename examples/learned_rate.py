"""FedAvg that learns the clients' rate while it trains.

Each round also gives the gradient of the new model's loss for the rate, through the clients' steps of SGD and
the mean of their weights. The server follows that gradient, so a rate that starts far too small soon works.
"""

from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.learning import ModelWeights, layers, losses, optimizers

CLIENTS, EXAMPLES, BATCH_SIZE, FEATURES, CLASSES = 100, 30, 8, 8, 3
CLIENTS_PER_ROUND, ROUNDS, FIRST_RATE = 10, 16, 1e-3

BATCH = {"x": f"float32[?,{FEATURES}]", "y": "int32[?]"}
model = ft.learning.from_layers(
    [layers.Dense(16, activation="tanh"), layers.Dense(CLASSES)],
    BATCH,
    loss=losses.SparseCategoricalCrossentropy(from_logits=True),
)
rate_optimizer = optimizers.build_adam(0.4)  # It moves the rate's logarithm, which keeps the rate positive.


class State(NamedTuple):
    trainable: Any
    log_rate: Any
    optimizer: Any


@ft.federated_computation
def initialize():
    log_rate, trainable = np.log(np.float32(FIRST_RATE)), model.initial_weights.trainable
    return ft.federated_value(State(trainable, log_rate, rate_optimizer.initialize("float32")), ft.SERVER)


def train(trainable, log_rate, dataset):
    def step(state, batch):
        trainable, examples = state
        output, gradients = model.loss_and_gradients(ModelWeights(trainable, ()), batch)
        trainable = ft.tree_map(lambda w, g: w - np.exp(log_rate) * g, trainable, gradients)
        return trainable, examples + output.num_examples

    return dataset.reduce((trainable, np.int64(0)), step)


def mean_loss(trainable, dataset):
    def add(sums, batch):
        metrics = model.evaluate(ModelWeights(trainable, ()), batch, training=False).metrics
        return ft.tree_map(np.add, sums, metrics)

    return model.finalize_metrics(dataset.reduce(model.zero_metrics(), add))["loss"]


def loss_after_round(log_rate, trainable, datasets):
    trained, examples = ft.federated_map(train, (*ft.federated_broadcast((trainable, log_rate)), datasets))
    averaged = ft.federated_mean(trained, examples)
    each = ft.federated_map(mean_loss, (ft.federated_broadcast(averaged), datasets))
    return ft.federated_mean(each, examples), averaged


@ft.federated_computation(initialize.type_signature.result, ft.type_at_clients(ft.SequenceType(BATCH)))
def next_round(state, datasets):
    differentiated = ft.value_and_grad(loss_after_round, has_aux=True)
    (loss, trainable), slope = differentiated(state.log_rate, state.trainable, datasets)
    optimizer, log_rate = ft.federated_map(rate_optimizer.next, (state.optimizer, state.log_rate, slope))
    return ft.federated_zip(State(trainable, log_rate, optimizer)), loss


process = ft.IterativeProcess(initialize, next_round)


def main():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, FEATURES))

    def new_client():
        y = rng.choice(CLASSES, EXAMPLES, p=rng.dirichlet(np.ones(CLASSES)))
        x = centres[y] + rng.normal(size=(EXAMPLES, FEATURES))
        return ft.Dataset.from_tensor_slices({"x": x, "y": y}).batch(BATCH_SIZE)

    clients, state, history = [new_client() for _ in range(CLIENTS)], process.initialize(), []
    for number in range(1, ROUNDS + 1):
        rate = np.exp(state.log_rate)
        state, loss = process.next(state, [clients[i] for i in rng.choice(CLIENTS, CLIENTS_PER_ROUND, False)])
        print(f"Round {number:2}: rate {rate:.4f}, loss {loss:.3f}")
        history.append((rate, loss))
    print(f"Each round costs a client {ft.analyze_traffic(next_round)}")
    return history


if __name__ == "__main__":
    main()
