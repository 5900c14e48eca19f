import dataclasses
import pickle

import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses, metrics, optimizers

DATA = ft.Dataset.range(3)
BATCH = {"x": "float32[?,1]", "y": "float32[?,1]"}


def model():
    return ft.learning.from_layers([layers.Dense(1)], BATCH, losses.MeanSquaredError())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: layers.Conv2D(2, 3, input_shape=[4, 4, 1]),
            "`Conv2D` has no argument `input_shape`.*input_type",
        ),
        (lambda: layers.Dense(2, kernel_regularizer="l2"), "weight_decay"),
        (lambda: layers.Dense(2, activaton="relu"), "did you mean 'activation'"),
        (lambda: layers.LSTM(2, go_sideways=True), "it takes `units`"),
        (lambda: layers.Dense(), "`Dense`: missing a required argument: 'units'"),
        (lambda: layers.Dense(2)([[1.0]]), "it takes `weights`, `x`"),
        (lambda: losses.MeanSquaredError(name="mse"), "reports its loss as `loss`"),
        (lambda: metrics.AUC(dtype="float32"), "follows that of the predictions"),
        (lambda: optimizers.build_adam(lr=0.1), "did you mean 'learning_rate'"),
        (lambda: optimizers.build_adam(0.1, clipnorm=1.0), "write `clip_norm`"),
        (lambda: ft.learning.from_keras_model(None, input_spec=BATCH), "write `input_type`"),
        (lambda: DATA.map(abs, num_parallel_calls=4), "`Dataset.map` has no argument.*leave it out"),
        (lambda: DATA.shuffle(9, seed=0, reshuffle_each_iteration=True), "always reshuffles"),
        (lambda: ft.Dataset.range(3, output_type="int32"), "astype"),
    ],
)
def test_an_absent_argument_gets_a_hint(call, message):
    with pytest.raises(TypeError, match=f"(?s){message}") as caught:
        call()
    assert isinstance(caught.value, ft.FedtypesError) and caught.value.span.file == __file__


@pytest.mark.parametrize(
    ("owner", "name", "hint"),
    [
        (lambda: DATA, "element_spec", "element_type"),
        (lambda: DATA, "prefetch", "leave it out"),
        (lambda: ft.Dataset, "from_generator", "from_tensor_slices"),
        (lambda: layers.Dense(1), "trainable_weights", "initial_weights"),
        (model, "fit", "build_weighted_fed_avg"),
        (metrics.AUC, "update_state", "`sums`"),
        (optimizers.build_sgdm, "apply_gradients", "optimizer.next"),
        (lambda: layers, "InputLayer", "input_type"),
        (lambda: layers, "Dence", "did you mean 'Dense'"),
        (lambda: optimizers, "SGD", "build_sgdm"),
    ],
)
def test_an_absent_attribute_gets_a_hint_and_stays_absent(owner, name, hint):
    with pytest.raises(ft.FedtypesError, match=f"(?s)has no attribute `{name}`.*{hint}"):
        getattr(owner(), name)
    assert not hasattr(owner(), name)
    assert isinstance(owner(), type) or name not in dir(owner())


def test_an_error_inside_a_call_is_left_alone():
    with pytest.raises(TypeError, match="has no len") as caught:
        DATA.map(lambda _: len(5))
    assert not isinstance(caught.value, ft.FedtypesError)


def test_a_subclass_may_use_an_absent_name():
    @dataclasses.dataclass
    class Scaled(layers.Layer):
        weights: float

    assert Scaled(2.0).weights == 2
    assert pickle.loads(pickle.dumps(ft.learning.from_layers)) is ft.learning.from_layers
