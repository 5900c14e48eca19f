"""The workloads in fedtypes, through its public API."""

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers


def conv_block(filters, size, padding):
    return [layers.Conv2D(filters, size, padding=padding, activation="relu"), layers.MaxPool2D(2)]


def dense(activation, *widths):
    return [layers.Dense(width, activation=activation) for width in widths]


HIDDEN = {
    "mlp": dense("relu", 200, 200),
    "cnn": [*conv_block(32, 5, "same"), layers.Flatten()],
    "lstm": [layers.Embedding(90, 8), layers.LSTM(128, return_sequences=True)],
    "odd": dense("tanh", 151, 67),
    "rgb": [*conv_block(20, 3, "same"), *conv_block(40, 3, "valid"), layers.Flatten()],
    "gru": [layers.Embedding(70, 24), layers.GRU(100, return_sequences=True)],
    "lenet": [
        *conv_block(6, 5, "valid"),
        *conv_block(16, 5, "valid"),
        layers.Flatten(),
        *dense("relu", 120, 84),
    ],
}


def datasets(workload):
    examples = workload.client_examples()
    return [ft.Dataset.from_tensor_slices({"x": x, "y": y}).batch(workload.batch_size) for x, y in examples]


def model(workload, batch_type):
    stack = [*HIDDEN.get(workload.name, []), layers.Dense(workload.classes)]
    return ft.learning.from_layers(
        stack, batch_type, loss=losses.SparseCategoricalCrossentropy(from_logits=True)
    )


def client_optimizer(workload):
    return optimizers.build_sgdm(
        workload.learning_rate, workload.momentum or None, weight_decay=workload.weight_decay or None
    )


def first_state(process, workload):
    weights = ft.learning.ModelWeights(tuple(workload.initial_weights()), ())
    return process.set_model_weights(process.initialize(), weights)


def fed_avg(workload, clients):
    return ft.algorithms.build_weighted_fed_avg(
        model(workload, clients[0].element_type), client_optimizer(workload)
    )
