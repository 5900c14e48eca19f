import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses, metrics


def test_ignored_labels_count_in_neither_loss_nor_metrics_whatever_the_batch_size(backend):
    x, y = np.random.default_rng(0).standard_normal((7, 3), np.float32), np.int32([0, -1, -1, -1, 2, 1, 0])
    weights = np.array([0.1, 0.2, 0.4])
    loss = losses.SparseCategoricalCrossentropy(
        True, ignore_class=-1, class_weight=weights, reduction="mean_with_sample_weight"
    )
    clients = [ft.Dataset.from_tensor_slices({"x": x, "y": y}).batch(size) for size in (2, 5)]
    model = ft.learning.from_layers(
        [layers.Dense(3)], clients[0].element_type, loss, [metrics.SparseCategoricalAccuracy()]
    )
    found = ft.algorithms.build_fed_eval(model)(model.initial_weights, clients)

    logits, kept = model.predict(model.initial_weights, x[y >= 0]), y[y >= 0]
    each = np.log(np.exp(logits).sum(axis=1)) - logits[range(4), kept]
    assert found["loss"] == pytest.approx(np.average(each, weights=weights[kept]), rel=1e-5)
    assert found["accuracy"] == np.mean(logits.argmax(axis=1) == kept)
    assert found["num_examples"] == 14
