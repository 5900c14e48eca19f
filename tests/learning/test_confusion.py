"""`AUC` and `F1Score`, against their definitions."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses, metrics

RANDOM = np.random.default_rng(0)
CLASSES = RANDOM.integers(0, 3, 60)
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
# The middles of bins, with ties, so that the binned area is the exact one.
P = ((RANDOM.integers(0, 30, (60, 3)) * 4 + 60 * ONE_HOT + 0.5) / 199).astype(np.float32)


def share_of_ordered_pairs(y, p):
    return np.mean(np.sign(p[y == 1][:, None] - p[y == 0]) + 1) / 2


def test_the_area_is_the_share_of_pairs_in_order():
    each = [share_of_ordered_pairs(ONE_HOT[:, i], P[:, i]) for i in range(3)]
    assert metrics.AUC()(ONE_HOT[:, 0], P[:, :1]) == pytest.approx(each[0])
    assert metrics.AUC()(ONE_HOT[:, 0], P[:, 0]) == pytest.approx(each[0])
    assert metrics.AUC(from_logits=True)(ONE_HOT[:, 0], np.log(P / (1 - P))[:, 0]) == pytest.approx(each[0])
    assert metrics.AUC()(ONE_HOT, P) == pytest.approx(share_of_ordered_pairs(ONE_HOT, P))
    assert metrics.AUC(multi_label=True)(ONE_HOT, P) == pytest.approx(np.mean(each))
    assert metrics.AUC()(CLASSES, P) == pytest.approx(np.mean(each))
    assert metrics.AUC()(CLASSES, P, np.arange(60) < 20) == metrics.AUC()(CLASSES[:20], P[:20])


def test_one_class_has_no_area():
    assert np.isnan(metrics.AUC()([1, 1], [0.2, 0.7]))


@pytest.mark.parametrize("y", [[0, 0, 0, 1], [[1, 0, 0]] * 3 + [[0, 1, 0]]])
def test_f1_in_each_average(y):
    p, each = np.eye(3)[[0, 0, 1, 1]], [4 / 5, 2 / 3, 0]
    expected = {
        None: each,
        "micro": 3 / 4,
        "macro": np.mean(each),
        "weighted": np.average(each, weights=[3, 1, 0]),
    }
    for average, score in expected.items():
        np.testing.assert_allclose(metrics.F1Score(average)(y, p), score, rtol=1e-6)


def test_f1_of_one_output_cuts_at_a_threshold():
    y, p = [1, 1, 0, 0], [[0.9], [0.4], [0.3], [0.1]]
    assert metrics.F1Score("macro")(y, p) == pytest.approx(2 / 3)
    assert metrics.F1Score("macro", 0.35)(y, p) == 1


@pytest.mark.parametrize(
    "make", [lambda: metrics.AUC(curve="roc"), lambda: metrics.AUC(1), lambda: metrics.F1Score("mean")]
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ft.FedtypesError, match="must be"):
        make()


def test_they_count_over_all_clients_though_each_has_one_class(backend):
    scores = [metrics.AUC(), metrics.F1Score("macro")]
    clients = [
        ft.Dataset.from_tensor_slices({"x": P[c == CLASSES], "y": CLASSES[c == CLASSES]}).batch(7)
        for c in range(3)
    ]
    stack = [layers.Activation("linear")]
    model = ft.learning.from_layers(
        stack, clients[0].element_type, losses.SparseCategoricalCrossentropy(), scores
    )
    found = ft.algorithms.build_fed_eval(model)(model.initial_weights, clients)
    assert [found[score.name] for score in scores] == pytest.approx([score(CLASSES, P) for score in scores])
