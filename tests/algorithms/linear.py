"""A linear model with squared error, and its training in plain NumPy on one flat vector of weights."""

import numpy as np

import fedtypes as ft
from fedtypes.learning import Model, ModelWeights, layers, losses

BATCH = ft.to_type({"x": "float32[?,3]", "y": "float32[?,2]"})


def build_model(*hidden, **options):
    return ft.learning.from_layers([*hidden, layers.Dense(2)], BATCH, losses.MeanSquaredError(), **options)


def counting_model():
    def forward(weights, batch, *, training, key):
        kept = weights.non_trainable
        new = ft.update_struct(kept, batches=kept["batches"] + 1, last=batch["x"][0].astype(np.float16))
        return ft.learning.ForwardOutput(batch["x"] @ weights.trainable["w"], non_trainable=new)

    kept = {
        "batches": np.int64(2**40),
        "last": np.zeros(3, "f2"),
        "mask": np.float32(-np.inf),
        "flag": np.True_,
    }
    return Model(ModelWeights({"w": np.ones((3, 2), "f4")}, kept), BATCH, forward, losses.MeanSquaredError())


def make_client(seed, *batch_sizes):
    rng = np.random.default_rng(seed)
    return [
        {"x": rng.normal(size=(n, 3)).astype("f4"), "y": rng.normal(seed, size=(n, 2)).astype("f4")}
        for n in batch_sizes
    ]


def flat(tree):
    return np.concatenate([np.ravel(x) for x in ft.tree_leaves(tree)]).astype(np.float64)


MODEL = build_model()
START = flat(MODEL.initial_weights)
CLIENTS = [make_client(0, 4, 4, 1), make_client(1, 3), make_client(2, 4, 2)]
SIZES = [9, 3, 6]
DIVERGING = [{"x": np.full((2, 3), np.nan, "f4"), "y": np.zeros((2, 2), "f4")}]


def errors(w, batch):
    return batch["x"] @ w[:6].reshape(3, 2) + w[6:] - batch["y"]


def gradient(w, batch):
    slope = errors(w, batch) / len(batch["x"])
    return np.concatenate([(batch["x"].T @ slope).ravel(), slope.sum(0)])


def iterates(w, batches, rate, correction=lambda w: 0):
    found = []
    for batch in batches:
        w = w - rate * (gradient(w, batch) + correction(w))
        found.append(w)
    return found


def fed_avg_round(w, rate, weights=SIZES, clients=CLIENTS):
    return np.average([iterates(w, batches, rate)[-1] for batches in clients], 0, weights)


def run(process, *cohorts):
    """The last state and metrics."""
    state = process.initialize()
    for cohort in cohorts:
        state, metrics = process.next(state, cohort)
    return state, metrics


def assert_weights(process, state, expected):
    np.testing.assert_allclose(
        flat(process.get_model_weights(state).trainable), expected, rtol=2e-5, atol=2e-6
    )


def assert_same(found, expected):
    ft.tree_map(np.testing.assert_array_equal, found, expected)
