"""Class weights, smoothing and ignored labels, against their formulas in NumPy."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import losses, metrics
from tests.learning.test_losses_and_metrics import (
    CROSS_ENTROPY,
    LABELS,
    LOGITS,
    ONE_HOT,
    SIGMOID,
    SMOOTH,
    SOFTMAX,
    traced,
)

pytestmark = pytest.mark.usefixtures("evaluator")

WEIGHTS = np.array([0.01, 0.02, 1, 0.05])
EACH = WEIGHTS[LABELS]
SMOOTHED = -np.sum(SMOOTH * np.log(SOFTMAX), axis=1)
POSITIVE, NEGATIVE = -ONE_HOT * np.log(SIGMOID), -(1 - ONE_HOT) * np.log(1 - SIGMOID)
BY_WEIGHT = {"reduction": "mean_with_sample_weight"}
SPARSE, DENSE = losses.SparseCategoricalCrossentropy, losses.CategoricalCrossentropy
BINARY = losses.BinaryCrossentropy


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (SPARSE, {"class_weight": WEIGHTS}, np.mean(EACH * CROSS_ENTROPY)),
        (SPARSE, {"class_weight": {0: 0.01, "1": 0.02, 3: 0.05}}, np.mean(EACH * CROSS_ENTROPY)),
        (SPARSE, {"class_weight": WEIGHTS / 10, **BY_WEIGHT}, np.average(CROSS_ENTROPY, weights=EACH)),
        (SPARSE, {"label_smoothing": 0.2}, np.mean(SMOOTHED)),
        (SPARSE, {"ignore_class": 1}, np.mean(CROSS_ENTROPY[LABELS != 1])),
        (
            SPARSE,
            {"ignore_class": 3, "label_smoothing": 0.2, "class_weight": WEIGHTS, **BY_WEIGHT},
            np.average(SMOOTHED, weights=EACH * (LABELS != 3)),
        ),
        (DENSE, {"class_weight": WEIGHTS, "label_smoothing": 0.2}, np.mean(EACH * SMOOTHED)),
        (DENSE, {"class_weight": WEIGHTS, **BY_WEIGHT}, np.average(CROSS_ENTROPY, weights=EACH)),
        (BINARY, {"pos_weight": 3}, np.mean(3 * POSITIVE + NEGATIVE)),
        (BINARY, {"pos_weight": WEIGHTS}, np.mean(WEIGHTS * POSITIVE + NEGATIVE)),
        (BINARY, {"class_weight": {0: 0.5, 1: 4}}, np.mean(4 * POSITIVE + 0.5 * NEGATIVE)),
    ],
)
def test_a_loss_follows_its_formula(kind, options, expected, from_logits):
    loss, y = kind(from_logits, **options), LABELS if kind is SPARSE else ONE_HOT
    predictions = LOGITS if from_logits else SIGMOID if kind is BINARY else SOFTMAX
    for found in (loss(y, predictions), traced(loss)(y, predictions)):
        assert found.dtype == np.float32
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("loss", "y"), [(SPARSE(), LABELS), (DENSE(), ONE_HOT)])
def test_scores_that_do_not_sum_to_one_are_divided_by_their_sum(loss, y):
    expected = -np.log(SIGMOID[range(6), LABELS] / SIGMOID.sum(axis=1)).mean()
    assert loss(y, SIGMOID) == pytest.approx(expected, rel=1e-5)
    gradient = ft.grad(lambda logits: loss(y, ft.ops.sigmoid(logits)))(LOGITS)
    assert np.array_equal(gradient < 0, ONE_HOT == 1)  # The other classes are pushed down.


@pytest.mark.parametrize(("ignored", "dtype"), [(-100, np.int64), (255, np.uint8)])
def test_an_ignored_label_may_be_out_of_range_and_gives_no_gradient(ignored, dtype):
    loss, y = SPARSE(True, ignored), np.where(LABELS == 1, ignored, LABELS).astype(dtype)
    kept = (LABELS != 1) & (np.arange(6) > 0)
    gradient = ft.grad(lambda logits: loss(y, logits, np.arange(6) > 0))(LOGITS)
    np.testing.assert_allclose(gradient, (SOFTMAX - ONE_HOT) * kept[:, None] / kept.sum(), atol=1e-6)
    assert loss(np.full(6, ignored), LOGITS) == 0
    for metric in (metrics.SparseCategoricalAccuracy(), metrics.SparseTopKCategoricalAccuracy(2)):
        assert metric(y, LOGITS, kept) == metric(LABELS[kept], LOGITS[kept])
    with pytest.raises(ft.FedtypesError, match="out of range"):
        loss(y + 1, LOGITS[:, :3])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: SPARSE(class_weight="balanced"), "a number for each class"),
        (lambda: SPARSE(class_weight=[1, -1]), "not negative"),
        (lambda: SPARSE(class_weight={"cat": 2}), "class numbers"),
        (lambda: SPARSE(class_weight=[1, 2])(LABELS, SOFTMAX), "2 weights, for 4 classes"),
        (lambda: SPARSE(class_weight={4: 2})(LABELS, SOFTMAX), "names the class 4"),
        (lambda: SPARSE(ignore_class=0.5), "must be an integer"),
        (lambda: SPARSE(reduction="sum"), "no reduction 'sum'"),
        (lambda: BINARY(pos_weight=np.nan), "finite"),
        (lambda: BINARY(pos_weight=WEIGHTS)(ONE_HOT[0], SIGMOID[0]), "4 weights"),
    ],
)
def test_settings_that_do_not_fit_are_refused(use, message):
    with pytest.raises(ft.FedtypesError, match=message):
        use()
