"""Losses and metrics that do not fit a model's outputs, and the fields of a batch."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import ForwardOutput, Model, from_layers, layers, losses, metrics

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
SPARSE, BINARY, MSE = (
    losses.SparseCategoricalCrossentropy,
    losses.BinaryCrossentropy,
    losses.MeanSquaredError(),
)
X = np.float32([[1], [2], [3]])
IDENTITY = [layers.Dense(1, kernel_initializer="ones")]


def build(head, loss, *scores):
    y = (
        "float32[?,3]"
        if isinstance(loss, losses.CategoricalCrossentropy) and head[0].units == 3
        else "int32[?]"
    )
    return from_layers(head, {"x": "float32[?,2]", "y": y}, loss, scores)


def dense(units, activation=None, *more):
    return [layers.Dense(units, activation), *more]


def measure(model, batch):
    return model.finalize_metrics(model.evaluate(model.initial_weights, batch).metrics)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((dense(3), SPARSE()), "takes probabilities, and the model gives unbounded scores"),
        ((dense(3, "relu"), losses.CategoricalCrossentropy()), "unbounded scores"),
        ((dense(1, None, layers.BatchNormalization()), BINARY()), "unbounded scores"),
        ((dense(3, "log_softmax"), SPARSE()), "gives log-probabilities"),
        ((dense(3, "softmax"), SPARSE(from_logits=True)), "takes logits.*softmax"),
        (
            (dense(3, None, layers.Softmax(), layers.Dropout(0.1), layers.Flatten()), SPARSE(True)),
            "takes logits",
        ),
        ((dense(1, "sigmoid"), BINARY(from_logits=True)), "takes logits.*sigmoid"),
        ((dense(1, "softmax"), BINARY()), "always 1"),
        ((dense(1), losses.CategoricalCrossentropy(from_logits=True)), "one output"),
        ((dense(1, "sigmoid"), SPARSE()), "one output"),
        ((dense(1), BINARY(True), metrics.SparseCategoricalAccuracy()), "'accuracy' chooses among classes"),
        ((dense(1), BINARY(True), metrics.CategoricalAccuracy()), "one output"),
        ((dense(3), SPARSE(True), metrics.SparseTopKCategoricalAccuracy()), "best 5 of 3"),
        ((dense(1), BINARY(True), metrics.BinaryAccuracy()), "cuts logits at 0.5"),
        ((dense(1), BINARY(True), metrics.Recall()), "cuts logits"),
        ((dense(1), BINARY(True), metrics.F1Score()), "cuts logits"),
        ((dense(1, "sigmoid"), BINARY(), metrics.Precision(0)), "sigmoid at 0"),
        ((dense(1, "tanh"), BINARY(True), metrics.AUC()), "'auc' takes probabilities"),
    ],
)
def test_a_misfit_is_told_once_where_the_model_is_made(parts, message):
    with pytest.warns(ft.FedtypesWarning, match=f"FT404.*{message}") as told:
        model = build(*parts)
        ft.algorithms.build_centralized_evaluation(model)
    assert [warning.filename for warning in told] == [__file__]


@pytest.mark.parametrize(
    "parts",
    [
        (dense(3, "log_softmax"), SPARSE(True)),
        (dense(3, "sigmoid"), SPARSE()),
        (dense(3, lambda z: np.exp(z) / np.sum(np.exp(z), -1, keepdims=True)), SPARSE()),
        (dense(1, lambda z: 0.5 * (np.tanh(z) + 1)), BINARY(), metrics.BinaryAccuracy(), metrics.AUC()),
        (dense(1, lambda z: np.clip(z, 0, 1)), BINARY()),
        (dense(1), BINARY(True), metrics.BinaryAccuracy(threshold=0), metrics.AUC(from_logits=True)),
        (dense(1), MSE, metrics.BinaryAccuracy()),
        (dense(1), lambda y, p: (y - p[:, 0]) ** 2),
        (dense(1), lambda y, p: np.mean(ft.ops.relu((p.T - p) * (y[:, None] > y[None, :])))),
    ],
)
def test_what_fits_gives_no_warning(parts):
    assert np.isfinite(measure(build(*parts), {"x": np.eye(2, dtype="f4"), "y": [0, 1]})["loss"])


@pytest.mark.parametrize("loss", [SPARSE(), BINARY()])
def test_scores_that_only_the_data_shows_are_refused(loss, backend):
    model = build(dense(2 if isinstance(loss, SPARSE) else 1, lambda z: -np.exp(z)), loss)
    with pytest.raises(ft.FedtypesError, match="no probability"):
        ft.algorithms.build_fed_eval(model)(model.initial_weights, [[{"x": np.eye(2), "y": [0, 1]}]])


@pytest.mark.parametrize(
    ("y", "function"),
    [
        (X[:, 0], lambda y, p: (y - p) ** 2),
        (X[:, 0], lambda y, p: np.mean(np.abs(p - y))),
        (X, lambda y, p: y != p[:, 0]),
    ],
)
def test_labels_that_would_be_spread_are_lined_up(y, function):
    batch = {"x": X, "y": y}
    with pytest.warns(ft.FedtypesWarning, match="broadcasts labels") as told:
        model = from_layers(
            IDENTITY, ft.type_from_tensors(batch), function, [metrics.MeanMetricWrapper(function, "own")]
        )
    assert measure(model, batch) == {"loss": 0, "own": 0, "num_examples": 3} and len(told) == 2


@pytest.mark.parametrize(
    "batch",
    [
        {"target": 3 * X, "features": X},
        {"y": 3 * X, "pixels": X},
        {"Label": 3 * X, "x": X},
        {"a": X, "b": 3 * X},
        {"sample_weight": np.ones(3), "labels": 3 * X, "rows": X},
    ],
)
def test_labels_are_found_by_name(batch):
    model = from_layers([layers.Dense(1, kernel_initializer="zeros")], ft.type_from_tensors(batch), MSE)
    assert measure(model, batch)["loss"] == 42


def test_inputs_that_come_second_are_told():
    with pytest.warns(ft.FedtypesWarning, match="`x` is taken for the labels"):
        from_layers(IDENTITY, ft.type_from_tensors({"price": X, "x": X}), MSE)


def test_only_fields_that_nothing_reads_are_told():
    def forward(weights, batch, *, training, key):
        penalty = np.sum(batch["teacher"]) if training else None
        return ForwardOutput(batch["x"] * weights.trainable, batch["kept"][:, 0] > 0, penalty=penalty)

    batch = dict.fromkeys(["id", "x", "kept", "y", "teacher", "weight"], X)
    with pytest.warns(ft.FedtypesWarning, match="FT406.*reads the batch's `id`, `weight`\n"):
        Model(np.float32(1), ft.type_from_tensors(batch), forward, MSE)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_a_weight_counts_as_that_many_rows(shape, dtype):
    rng = np.random.default_rng(0)
    rows, weights = {"x": rng.normal(size=(9, 2)).astype("f4"), "y": np.arange(9) % 2}, np.arange(9) % 4
    scores = [
        metrics.BinaryAccuracy(),
        metrics.Precision(),
        metrics.Recall(),
        metrics.AUC(),
        metrics.F1Score("macro"),
    ]
    loss = BINARY(class_weight=[1, 3], reduction="mean_with_sample_weight")

    def results(batch):
        model = from_layers(
            dense(1, "sigmoid"), ft.type_from_tensors(batch), loss, [*scores, metrics.RootMeanSquaredError()]
        )
        gradients = model.loss_and_gradients(model.initial_weights, batch)[1]
        return measure(model, batch) | {"num_examples": 0, "gradients": gradients}

    ft.tree_map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5),
        results({**rows, "sample_weight": weights.reshape(shape).astype(dtype)}),
        results(ft.tree_map(lambda x: np.repeat(x, weights, axis=0), rows)),
    )


@pytest.mark.parametrize("loss", [MSE, lambda y, p: (y - p) ** 2])
def test_by_default_a_weighted_loss_divides_by_the_rows(loss, backend):
    batch = {"x": X, "y": np.float32([[0], [np.inf], [0]]), "sample_weight": np.float32([3, 0, 1])}
    model = from_layers(IDENTITY, ft.type_from_tensors(batch), loss, [metrics.MeanSquaredError()])
    evaluate = ft.algorithms.build_fed_eval(model)
    assert evaluate(model.initial_weights, [[batch]]) == {
        "loss": 4,
        "mean_squared_error": 3,
        "num_examples": 3,
    }
    with pytest.raises(ft.FedtypesError, match="`sample_weight` is negative"):
        evaluate(model.initial_weights, [[batch | {"sample_weight": np.float32([1, -1, 1])}]])


def test_what_cannot_be_weighed_is_told():
    class Rows(metrics.Metric):
        name = "rows"

        def sums(self, y_true, y_pred, mask=None):
            return np.sum(np.ones_like(y_true))

        def finalize(self, sums):
            return sums

    batch = {"x": X, "y": X + 1, "sample_weight": np.float32([1, 0, 0])}
    with pytest.warns(ft.FedtypesWarning, match="ignores `sample_weight`") as told:
        model = from_layers(IDENTITY, ft.type_from_tensors(batch), lambda y, p: np.mean(y - p), [Rows()])
    assert measure(model, batch) == {"loss": 1, "rows": 3, "num_examples": 3} and len(told) == 2


def test_predictions_may_be_any_object_that_the_loss_understands():
    def forward(weights, batch, *, training, key):
        return lambda y: (y - batch["x"] * weights.trainable) ** 2

    batch = {"x": X, "y": X + 2}
    assert (
        measure(Model(np.float32(1), ft.type_from_tensors(batch), forward, lambda y, p: p(y)), batch)["loss"]
        == 4
    )
