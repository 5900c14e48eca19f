"""One network in native layers, in plain NumPy and as a PyTorch module. All should run at one speed."""

import numpy as np
import torch
from timing import alternate
from torch import nn

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers

WIDTHS, GROUPS, HIDDEN, CLASSES, SIDE = (32, 64, 128), 4, 512, 10, 32
LOSS = losses.SparseCategoricalCrossentropy(from_logits=True)
FEATURES = (SIDE >> len(WIDTHS)) ** 2 * WIDTHS[-1]


def native(batch_type):
    def stage(width):
        convolution = layers.Conv2D(width, 3, padding="same", use_bias=False)
        return [
            convolution,
            layers.GroupNormalization(GROUPS),
            layers.Activation("relu"),
            layers.MaxPool2D(2),
        ]

    head = [layers.Flatten(), layers.Dense(HIDDEN, activation="relu"), layers.Dense(CLASSES)]
    return ft.learning.from_layers([*(x for width in WIDTHS for x in stage(width)), *head], batch_type, LOSS)


def plain(batch_type):
    def forward(weights, batch, *, training, key):
        x, (*stages, w, b, head, head_bias) = batch["x"], weights.trainable
        for kernel, scale, shift in stages:
            x = ft.ops.conv2d(x, kernel, padding="same")
            groups = x.reshape(*x.shape[:3], GROUPS, x.shape[3] // GROUPS)
            mean, variance = (f(groups, (1, 2, 4), keepdims=True) for f in (np.mean, np.var))
            x = ((groups - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape)
            x = ft.ops.max_pool2d(np.maximum(x * scale + shift, 0))
        return np.maximum(x.reshape(-1, FEATURES) @ w + b, 0) @ head + head_bias

    def normal(*shape):
        return (
            np.random.default_rng(0).standard_normal(shape, np.float32) * float(np.prod(shape[:-1])) ** -0.5
        )

    stages = [(normal(3, 3, a, b), np.ones(b, "f"), np.zeros(b, "f")) for a, b in zip((3, *WIDTHS), WIDTHS)]
    head = normal(FEATURES, HIDDEN), np.zeros(HIDDEN, "f"), normal(HIDDEN, CLASSES), np.zeros(CLASSES, "f")
    return ft.learning.Model((*stages, *head), batch_type, forward, LOSS)


def converted(batch_type):
    def stage(a, b):
        return [
            nn.Conv2d(a, b, 3, padding=1, bias=False),
            nn.GroupNorm(GROUPS, b),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = [nn.Flatten(), nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES)]
    module = nn.Sequential(*(x for pair in zip((3, *WIDTHS), WIDTHS) for x in stage(*pair)), *head)
    return ft.learning.from_torch_module(module, batch_type, torch.nn.CrossEntropyLoss())


def one_round(build, image):
    rng = np.random.default_rng(0)
    examples = [
        {"x": rng.standard_normal((150, *image), "f"), "y": rng.integers(CLASSES, size=150)} for _ in range(4)
    ]
    clients = [ft.Dataset.from_tensor_slices(each).batch(32) for each in examples]
    process = ft.algorithms.build_weighted_fed_avg(
        build(clients[0].element_type), optimizers.build_sgdm(0.01, 0.9)
    )
    state = process.initialize()
    return lambda: process.next(state, clients)


rounds = {
    "native layers": one_round(native, (SIDE, SIDE, 3)),
    "plain NumPy": one_round(plain, (SIDE, SIDE, 3)),
    "PyTorch": one_round(converted, (3, SIDE, SIDE)),
}
seconds = alternate(rounds, calls=2)
print("| spelling | round | over the fastest |\n|---|---|---|")
for name, each in seconds.items():
    print(f"| {name} | {1e3 * each:.0f} ms | {each / min(seconds.values()):.2f} |")
