"""Three models that were written after the compiler was tuned, to show whether its speed is general."""

import numpy as np
import torch
from paper_models import Task
from torch import nn
from torch.nn import functional as F


class UNet(nn.Module):
    """Labels each pixel, through two levels of pooling and transposed convolutions."""

    def __init__(self, widths=(24, 48, 96), classes=5):
        super().__init__()

        def block(inputs, outputs):
            layers = [
                (nn.Conv2d(n, outputs, 3, padding=1), nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU())
                for n in (inputs, outputs)
            ]
            return nn.Sequential(*(layer for unit in layers for layer in unit))

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Segmentation(Task):
    def client_examples(self):
        rng = np.random.default_rng(1)
        return [(x, rng.integers(self.classes, size=x[:, 0].shape)) for x, _ in super().client_examples()]


class Mixer(nn.Module):
    """An MLP-Mixer: dense layers across an image's patches, and across their channels."""

    def __init__(self, patches=49, width=192, depth=4):
        super().__init__()

        def mlp(size, hidden):
            return nn.Sequential(nn.Linear(size, hidden), nn.GELU(), nn.Linear(hidden, size))

        self.embed, self.head = nn.Conv2d(3, width, 8, 8), nn.Linear(width, 20)
        self.blocks = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(width), mlp(patches, 96), nn.LayerNorm(width), mlp(width, 600)])
            for _ in range(depth)
        )

    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        for first, across, second, within in self.blocks:
            x = x + across(first(x).transpose(1, 2)).transpose(1, 2)
            x = x + within(second(x))
        return self.head(x.mean(1))


class Signals(nn.Module):
    """Gated, dilated 1-D convolutions and a bidirectional GRU, as for wearable sensors."""

    def __init__(self, width=72):
        super().__init__()
        self.stem = nn.Conv1d(9, width, 7, 2, 3)
        self.gates = nn.ModuleList(
            nn.Conv1d(width, 2 * width, 3, padding=2**i, dilation=2**i) for i in range(5)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in self.gates)
        self.gru, self.head = nn.GRU(width, 100, batch_first=True, bidirectional=True), nn.Linear(200, 6)

    def forward(self, x):
        x = self.stem(x)
        for gate, norm in zip(self.gates, self.norms):
            x = x + F.glu(gate(norm(x)), 1)
        return self.head(self.gru(F.avg_pool1d(x, 5).transpose(1, 2))[0].mean(1))


UNSEEN = {
    "unet": Segmentation(UNet, (3, 48, 48), 5, 8, 2),
    "mixer": Task(Mixer, (3, 56, 56), 20, 24, 2),
    "signals": Task(Signals, (9, 500), 6, 24, 3),
}
