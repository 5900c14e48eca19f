import numpy as np

import fedtypes as ft
from fedtypes.learning import losses


def test_a_model_without_layers_has_a_row_for_each_weight(capsys):
    weights = ft.learning.ModelWeights({"kernel": np.zeros((2000, 1))}, {"steps": np.int32(0)})

    def forward(weights, batch, *, training, key):
        return batch["x"] @ weights.trainable["kernel"]

    batch_type = {"x": "float64[?,2000]", "y": "float64[?,1]"}
    ft.learning.Model(weights, batch_type, forward, losses.MeanSquaredError()).summary()
    assert capsys.readouterr().out.splitlines() == [
        "Weight  Type             Trainable  Parameters",
        "----------------------------------------------",
        "kernel  float64[2000,1]  yes             2,000",
        "steps   int32            no                  1",
        "----------------------------------------------",
        "Total parameters: 2,001 (0.02 MB)",
        "Trainable parameters: 2,000 (0.02 MB)",
        "Non-trainable parameters: 1 (0.00 MB)",
    ]
