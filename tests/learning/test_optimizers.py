import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import optimizers
from tests import corpus

BUILDERS = [getattr(optimizers, name) for name in optimizers.__all__ if name.startswith("build_")]


def arrays(values):
    return tuple(np.array(value, np.float32) for value in values)


def descend(optimizer, weights, gradients):
    state = optimizer.initialize(ft.type_from_tensors(weights))
    for gradient in gradients:
        state, weights = optimizer.next(state, weights, gradient)
    return weights


@pytest.mark.parametrize("case", corpus.cases("optimizers"))
@pytest.mark.parametrize("traced", [False, True])
def test_recorded_trajectories(case, traced):
    optimizer = getattr(optimizers, f"build_{case['name']}")(**case["params"])
    weights = arrays(case["initial"])
    state = optimizer.initialize(ft.type_from_tensors(weights))
    step = ft.numpy_computation(optimizer.next) if traced else optimizer.next
    for gradients, expected in zip(case["gradients"], case["weights_after_each_step"], strict=True):
        state, weights = step(state, weights, arrays(gradients))
        for found, wanted in zip(weights, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=3e-6)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_traced_or_numpy_rate_keeps_the_dtype(build, dtype):
    weights, gradients = {"w": np.array([1, 2], dtype)}, [{"w": np.array([0.5, -1], dtype)}] * 2
    expected = descend(build(np.float64(0.25)), weights, gradients)
    with ft.LocalExecutor(backend="numpy"):
        found = ft.numpy_computation(lambda rate: descend(build(rate), weights, gradients))(0.25)
    assert found["w"].dtype == expected["w"].dtype == dtype
    np.testing.assert_allclose(found["w"], expected["w"], rtol=4 * np.finfo(dtype).eps)
    assert weights["w"].tolist() == [1, 2]


def test_weight_decay_joins_the_gradient_before_the_momentum():
    # The directions are 1 + 0.5 * 2 = 2, and then 0.9 * 2 + 1 + 0.5 * 1.8 = 3.7.
    assert descend(optimizers.build_sgdm(0.1, 0.9, 0.5), 2.0, [1.0, 1.0]) == pytest.approx(1.43)


@pytest.mark.parametrize("build", BUILDERS[:-2] + BUILDERS[-1:])
def test_a_zero_gradient_without_epsilon_is_finite(build):
    assert np.isfinite(descend(build(0.1, epsilon=0), 2.0, [0.0]))


def test_adam_without_averages_steps_by_the_sign():
    assert descend(optimizers.build_adam(0.5, 0, 0), 0.0, [3.0, 7.0, -0.1]) == pytest.approx(-0.5, abs=1e-5)


def test_a_schedule_counts_steps_from_zero(backend):
    optimizer = optimizers.schedule_learning_rate(optimizers.build_sgdm(9, 0.5), lambda step: 1 / (1 + step))
    expected = pytest.approx(-1 - 1.5 / 2 - 1.75 / 3)
    assert descend(optimizer, 0.0, [1.0] * 3) == expected
    assert ft.numpy_computation(lambda w: descend(optimizer, w, [1.0] * 3))(0.0) == expected


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: optimizers.build_sgdm(-0.1), ValueError, "`learning_rate` must be"),
        (lambda: optimizers.build_sgdm(float("nan")), ValueError, "`learning_rate` must be"),
        (lambda: optimizers.build_sgdm("0.1"), TypeError, "`learning_rate` must be"),
        (lambda: optimizers.build_sgdm(0.1, 1.5), ValueError, "`momentum` must be"),
        (lambda: optimizers.build_adam(0.1, beta_2=1), ValueError, "`beta_2` must be"),
        (lambda: optimizers.build_adam(0.1).initialize("float32[?]"), TypeError, "known shape"),
        (lambda: optimizers.schedule_learning_rate(optimizers.build_sgdm(), 0.1), TypeError, "a function"),
        (
            lambda: descend(optimizers.build_sgdm(), np.ones(3), [np.ones(1)]),
            TypeError,
            "shape of its weight",
        ),
        (lambda: descend(optimizers.build_sgdm(), {"a": 1.0}, [{"b": 1.0}]), TypeError, "structs differ"),
        (lambda: descend(optimizers.build_sgdm(), 1, [1]), TypeError, "must be floats"),
    ],
)
def test_mistakes(mistake, kind, message):
    with pytest.raises(ft.FedtypesError, match=message) as raised:
        mistake()
    assert isinstance(raised.value, kind)


def test_nesterov_momentum_steps_ahead():
    optimizer = optimizers.build_sgdm(0.1, 0.9, 0.5, nesterov=True)
    state, found, expected, velocity = optimizer.initialize("float64"), np.float64(1), 1.0, 0.0
    for gradient in (1.0, -2.0, 0.5):
        state, found = optimizer.next(state, found, np.float64(gradient))
        gradient += 0.5 * expected
        velocity = 0.9 * velocity + gradient
        expected -= 0.1 * (gradient + 0.9 * velocity)
    assert found == pytest.approx(expected)
    with pytest.raises(ft.FedtypesError, match="needs a `momentum`"):
        optimizers.build_sgdm(0.1, nesterov=True)


@pytest.mark.parametrize("name", ["sgdm", "adagrad", "rmsprop", "adam", "adamw", "yogi"])
def test_gradients_are_clipped_by_their_joint_norm(name):
    def after(gradients, **options):
        optimizer, weights = getattr(optimizers, f"build_{name}")(1.0, **options), (np.float32(1),) * 2
        state = optimizer.initialize(ft.type_from_tensors(weights))
        for each in gradients:
            state, weights = optimizer.with_learning_rate(0.1).next(state, weights, each)
        return weights

    expected = after([(0.6, 0.8), (0.3, 0.0)])
    assert after([(3.0, 4.0), (0.3, 0.0)], clip_norm=1) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optimizers.cosine_schedule(1.0, 3, 0.2), [1, 0.8, 0.4, 0.2, 0.2]),
        (optimizers.step_schedule(1.0, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (optimizers.warmup_schedule(0.3, 3), [0.1, 0.2, 0.3, 0.3, 0.3]),
        (optimizers.warmup_schedule(optimizers.cosine_schedule(1.0, 2), 2), [0.5, 1, 1, 0.5, 0]),
    ],
)
def test_schedules_on_ordinary_and_traced_steps(schedule, rates):
    with ft.LocalExecutor(backend="numpy"):
        for function in (schedule, ft.numpy_computation(schedule, np.int32)):
            assert list(map(function, range(5))) == pytest.approx(rates, abs=1e-7)
