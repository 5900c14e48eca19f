import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import losses, metrics

pytestmark = pytest.mark.usefixtures("evaluator")

RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal((6, 4), np.float32)
SOFTMAX, SIGMOID = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True), 1 / (1 + np.exp(-LOGITS))
LABELS = np.array([0, 3, 1, 1, 2, 0])
ONE_HOT = np.eye(4)[LABELS]
SMOOTH, CROSS_ENTROPY = 0.8 * ONE_HOT + 0.05, -np.log(SOFTMAX[range(6), LABELS])
SPARSE = [
    losses.SparseCategoricalCrossentropy(),
    losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics.SparseCategoricalAccuracy(),
    metrics.SparseTopKCategoricalAccuracy(2),
]
ELEMENTWISE = [
    losses.MeanSquaredError(),
    losses.BinaryCrossentropy(),
    metrics.BinaryAccuracy(),
    metrics.Recall(),
]


def binary_cross_entropy(y):
    return -y * np.log(SIGMOID) - (1 - y) * np.log(1 - SIGMOID)


def traced(measure):
    return ft.numpy_computation(lambda y, predictions: measure(y, predictions))


@pytest.mark.parametrize(
    ("measure", "y", "predictions", "values"),
    [
        (losses.SparseCategoricalCrossentropy(), LABELS, SOFTMAX, CROSS_ENTROPY),
        (losses.SparseCategoricalCrossentropy(from_logits=True), LABELS, LOGITS + 50, CROSS_ENTROPY),
        (losses.CategoricalCrossentropy(), ONE_HOT, SOFTMAX, CROSS_ENTROPY),
        (losses.CategoricalCrossentropy(True, 0.2), ONE_HOT, LOGITS, -(SMOOTH * np.log(SOFTMAX)).sum(1)),
        (losses.BinaryCrossentropy(), ONE_HOT.astype(bool), SIGMOID, binary_cross_entropy(ONE_HOT)),
        (losses.BinaryCrossentropy(True, 0.2), ONE_HOT, LOGITS, binary_cross_entropy(0.8 * ONE_HOT + 0.1)),
        (losses.MeanSquaredError(), ONE_HOT, LOGITS, (LOGITS - ONE_HOT) ** 2),
        (losses.MeanAbsoluteError(), ONE_HOT, LOGITS, abs(LOGITS - ONE_HOT)),
        (metrics.MeanSquaredError(), ONE_HOT, LOGITS, (LOGITS - ONE_HOT) ** 2),
        (metrics.MeanAbsoluteError(), ONE_HOT, LOGITS, abs(LOGITS - ONE_HOT)),
        (metrics.SparseCategoricalAccuracy(), LABELS, LOGITS, LOGITS.argmax(1) == LABELS),
        (metrics.CategoricalAccuracy(), ONE_HOT, LOGITS, LOGITS.argmax(1) == LABELS),
        (
            metrics.SparseTopKCategoricalAccuracy(2),
            LABELS,
            LOGITS,
            (LOGITS.argsort()[:, 2:].T == LABELS).any(0),
        ),
        (metrics.BinaryAccuracy(threshold=0), ONE_HOT, LOGITS, (LOGITS > 0) == ONE_HOT),
        (metrics.MeanMetricWrapper(lambda y, p: p.max(1)), LABELS, LOGITS, LOGITS.max(1)),
    ],
)
def test_means_with_and_without_a_mask(measure, y, predictions, values):
    mask = np.array([True, False, True, True, False, False])
    for found in (measure(y, predictions), traced(measure)(y, predictions)):
        assert found == pytest.approx(values.mean(), rel=1e-5)
        assert found.dtype == np.float32
    spoiled = np.where(mask[:, None], predictions, np.nan)
    assert measure(y, spoiled, mask) == pytest.approx(values[mask].mean(), rel=1e-5)
    assert measure(y, predictions, np.zeros(6, bool)) == measure(y[:0], predictions[:0]) == 0


def test_metrics_that_are_no_plain_means():
    y, predictions = [1, 1, 1, 0, 0], [0.9, 0.6, 0.1, 0.7, 0.8]
    assert metrics.Precision()(y, predictions) == 0.5
    assert metrics.Precision(0.75)(y, predictions, [True, True, True, True, False]) == 1
    assert metrics.Recall()(y, predictions) == pytest.approx(2 / 3)
    assert metrics.RootMeanSquaredError()([0, 0], [1.0, 7.0]) == 5


@pytest.mark.parametrize("measure", SPARSE)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_class_labels_may_be_a_column_of_any_integer_type(measure, dtype):
    assert traced(measure)(LABELS[:, None].astype(dtype), SOFTMAX) == pytest.approx(measure(LABELS, SOFTMAX))


@pytest.mark.parametrize("measure", ELEMENTWISE)
def test_a_column_and_a_vector_are_never_broadcast(measure):
    y, predictions = ONE_HOT[:, 0], SIGMOID[:, 0]
    assert measure(y[:, None], predictions) == measure(y, predictions[:, None]) == measure(y, predictions)


@pytest.mark.parametrize(
    ("measure", "y"),
    [
        *(
            (measure, y)
            for measure in SPARSE
            for y in (LABELS[:1], ONE_HOT.astype(int), LABELS.astype(float))
        ),
        *((measure, y) for measure in ELEMENTWISE for y in (ONE_HOT[:1], ONE_HOT[:, :1], ONE_HOT[0])),
    ],
)
def test_other_labels_are_type_errors(measure, y):
    for function in (measure, traced(measure)):
        with pytest.raises(ft.FedtypesError) as raised:
            function(y, SOFTMAX)
        assert isinstance(raised.value, TypeError)


def test_an_unknown_number_of_labels_is_checked_when_the_data_arrives():
    loss = ft.numpy_computation(lambda y, p: losses.MeanSquaredError()(y, p), "float32[?]", "float32[?,1]")
    with pytest.raises(ft.FedtypesError):
        loss([1.0], [[1.0], [2.0]])


@pytest.mark.parametrize("label", [-1, 4, 2**32])
@pytest.mark.parametrize("measure", SPARSE)
def test_a_class_out_of_range_raises(measure, label):
    with pytest.raises(ft.FedtypesError, match=f"{label} is out of range"):
        traced(measure)(np.array([0, label]), SOFTMAX[:2])


@pytest.mark.parametrize("label", [-1, 2])
def test_a_binary_label_out_of_range_raises(label):
    with pytest.raises(ft.FedtypesError, match="out of range"):
        losses.BinaryCrossentropy()([0, label], [0.5, 0.5])


@pytest.mark.parametrize(
    ("loss", "y", "activation", "gap"),
    [
        (losses.SparseCategoricalCrossentropy(), [1], ft.ops.softmax, 1000),
        (losses.CategoricalCrossentropy(), [[0, 1]], ft.ops.softmax, 1000),
        (losses.SparseCategoricalCrossentropy(), [1], lambda z: np.exp(z) / np.exp(z).sum(), 40),
    ],
)
def test_a_saturated_softmax_keeps_its_gradient(loss, y, activation, gap):
    value, gradient = ft.value_and_grad(lambda z: loss(y, activation(z)))(np.array([[gap, 0]], np.float32))
    assert value == pytest.approx(gap)
    np.testing.assert_allclose(gradient, [[1, -1]], rtol=1e-5)


def test_binary_cross_entropy_has_its_slope_at_zero_and_when_saturated():
    logits = np.array([0, 1000, -1000, 1000], np.float32)
    gradient = ft.grad(lambda z: 4 * losses.BinaryCrossentropy()([1, 0, 1, 1], ft.ops.sigmoid(z)))(logits)
    np.testing.assert_allclose(gradient, [-0.5, 1, -1, 0])


def test_a_probability_of_zero_gives_a_finite_loss():
    assert 60 < losses.SparseCategoricalCrossentropy()([0], [[0.0, 1.0]]) < np.inf
    assert losses.BinaryCrossentropy()([0, 1], [0.0, 1.0]) == 0
