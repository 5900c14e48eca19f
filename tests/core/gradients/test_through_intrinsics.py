"""Gradients of federated functions: their values, what they send, and what they refuse."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.analysis.rules import Rules
from fedtypes.runtime.planner.schedule import plan_of
from fedtypes.runtime.planner.stages import ServerStage
from tests.core.gradients.differences import assert_gradient, with_gradient

W = np.array([0.3, -0.2])
ROWS = np.random.default_rng(0).normal(size=(9, 2))
DATA = [[ROWS[:3], ROWS[3:4], ROWS[4:6]], [ROWS[6:]], [ROWS[1:3], ROWS[7:]]]
TYPES = "float64[2]@SERVER", "{float64[?,2]*}@CLIENTS"
ZERO = np.float64(0)


def loss(w, batch):
    return np.mean(np.tanh(batch @ w - 1) ** 2)


def total_loss(w, data):
    return data.reduce(ZERO, lambda total, batch: total + loss(w, batch))


def train(w, data, rate):
    return data.reduce(w, lambda v, batch: v - rate * ft.grad(loss)(v, batch))


def count(data):
    return data.reduce(0, lambda n, batch: n + batch.shape[0].astype(np.int32))


def losses(w, data):
    return ft.federated_map(total_loss, (ft.federated_broadcast(w), data))


def mean_loss(w, data):
    return ft.federated_mean(losses(w, data))


def rounds(w, data):
    rate = ft.federated_broadcast(ft.federated_map(lambda w: np.exp(w[1]) / 2, w))
    for _ in range(2):
        trained = ft.federated_map(train, (ft.federated_broadcast(w), data, rate))
        w = ft.federated_mean(trained, ft.federated_map(count, data))
    return mean_loss(w, data)


def learned_weights(w, data):
    each = losses(w, data)
    return ft.federated_mean(each, ft.federated_map(np.exp, each))


def client_state(w, data):
    own = ft.federated_map(lambda w, x: train(w, x, 0.5), (ft.federated_broadcast(w), data))
    centre = ft.federated_broadcast(ft.federated_mean(own))
    return ft.federated_sum(ft.federated_map(lambda a, b: np.sum(np.abs(a - b)), (own, centre)))


def ratio_of_sums(w, data):
    sent = ft.federated_broadcast(w)
    return ft.federated_map(
        lambda a, b: a / (1 + b @ b), (ft.federated_sum(losses(w, data)), ft.federated_sum(sent))
    )


def sequences(w, data):
    scaled = ft.federated_map(lambda w, x: x.map(lambda batch: batch * w), (ft.federated_broadcast(w), data))
    means = ft.sequence_map(lambda batch: np.mean(np.sin(batch)), scaled)
    first = ft.sequence_sum(means)
    return ft.federated_mean(ft.sequence_reduce(means, first, lambda state, x: np.cos(state) * x))


def server_sequence(w, data):
    public = ft.federated_map(lambda w: ft.Dataset.from_tensor_slices(ROWS).map(lambda x: x @ w), w)
    return ft.sequence_reduce(public, mean_loss(w, data), lambda state, x: np.sin(state + x))


def selected(w, data):
    table = ft.federated_map(lambda w: np.sin(ROWS * w), w)
    keys = ft.federated_map(lambda x: np.stack([count(x), 3, 3]).astype(np.int32), data)
    slices = ft.federated_select(
        keys, ft.federated_value(8, ft.SERVER), table, lambda t, k: (t[k] ** 2 * t[0], k)
    )
    return ft.federated_mean(
        ft.sequence_reduce(slices, ZERO, lambda state, x: np.sin(state) + x[0][0] * x[0][1] * x[1])
    )


def with_keys(w, data):
    keys = ft.federated_split_key(ft.federated_value(ft.ops.random.key(0), ft.SERVER))
    noisy = ft.federated_map(
        lambda w, key: w * ft.ops.random.normal(key, [2]), (ft.federated_broadcast(w), keys)
    )
    return ft.federated_mean(ft.federated_map(total_loss, (noisy, data)))


def second_derivative(w, data):
    return ft.federated_map(lambda g: np.sum(g**2), ft.grad(learned_weights)(w, data))


PROGRAMS = [
    mean_loss,
    rounds,
    learned_weights,
    client_state,
    ratio_of_sums,
    sequences,
    server_sequence,
    selected,
    with_keys,
    second_derivative,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_against_finite_differences_after_saving(program, tmp_path):
    plain, both = with_gradient(program, *TYPES)
    ft.save(both, tmp_path / "gradient.ftc")
    with ft.LocalExecutor(backend="numpy"):
        assert np.all(assert_gradient((plain, ft.load(tmp_path / "gradient.ftc")), W, DATA))


@pytest.mark.parametrize("program", [rounds, selected])
def test_each_back_end(program, backend):
    assert_gradient(with_gradient(program, *TYPES), W, [*DATA, []])


def squares(w, x):
    return ft.federated_map(lambda w, x: np.sum((w - x) ** 2), (ft.federated_broadcast(w), x))


def slope_of(function, *types, **options):
    types = types or ("float32@SERVER", "{float32}@CLIENTS")
    return ft.federated_computation(lambda *args: ft.grad(function, **options)(*args), *types)


def test_unknown_shapes(backend):
    slope = slope_of(
        lambda w, x: ft.federated_mean(squares(w, x)), "float32[?]@SERVER", "{float32[?]}@CLIENTS"
    )
    np.testing.assert_allclose(slope([1, 1, 1], [[0, 1, 2], [2, 3, 4]]), [0, -2, -4])


def test_argnums_may_repeat_or_be_numpy_integers():
    assert ft.grad(np.multiply, (0, 1, -2))(2.0, 3.0) == (3, 2, 3)
    assert ft.grad(np.multiply, np.int64(1))(2.0, 3.0) == 2
    for arguments in ([3], [np.multiply, "x"], [np.multiply, None]):
        with pytest.raises(ft.FedtypesError, match=r"needs a function|`argnums` must be"):
            ft.grad(*arguments)


def test_structs_argnums_and_aux():
    @ft.federated_computation(
        "<w=float32,steps=int32,idle=float32[2]>@SERVER", "float32@SERVER", "{float32}@CLIENTS"
    )
    def run(state, scale, x):
        def function(state, x, scale):
            each = squares(state.w, x)
            value = ft.federated_map(np.multiply, (ft.federated_sum(each), scale))
            return value, {"each": each, "worst": ft.federated_max(each), "text": "note"}

        return ft.value_and_grad(function, (0, 2), has_aux=True)(state, x, scale)

    (value, aux), (by_state, by_scale) = run({"w": 0, "steps": 5, "idle": [1, 1]}, 2, [1, 3])
    assert (value, aux, by_scale) == (20, {"each": [1, 9], "worst": 9, "text": "note"}, 10)
    assert (by_state.w, by_state.steps, by_state.idle.tolist()) == (-16, 0, [0, 0])


def test_a_value_that_is_also_captured_is_held_constant_there():
    @ft.federated_computation("float32@SERVER")
    def slope(w):
        return ft.grad(lambda v: ft.federated_map(np.multiply, (v, w)))(w)

    assert slope(3) == 3


def test_an_unplaced_argument_gets_its_gradient_at_the_server():
    def function(log_rate, x):
        rate = np.exp(log_rate)
        placed = ft.federated_value(rate, ft.CLIENTS)
        return ft.federated_sum(ft.federated_map(lambda r, x: r * rate * x, (placed, x)))

    slope = slope_of(function, "float32", "{float32}@CLIENTS")
    assert str(slope.type_signature.result) == "float32@SERVER"
    assert slope(0, [1, 3]) == 8


def test_a_weight_of_zero_has_a_gradient():
    def function(w, x):
        return ft.federated_mean(
            x, ft.federated_map(lambda w, x: np.where(x > 2, w, 1), (ft.federated_broadcast(w), x))
        )

    assert slope_of(function)(0, [1, 3]) == 2  # That of (1 + 3w) / (1 + w).


def test_a_client_of_weight_zero_adds_nothing_even_if_it_is_not_finite(backend):
    assert slope_of(finite_mean)(0, [1, np.nan, 3, np.inf]) == -4


def finite_mean(w, x):
    return ft.federated_mean(squares(w, x), ft.federated_map(lambda x: np.isfinite(x) * 1.0, x))


def beside_a_sum(w, x):
    sent = ft.federated_broadcast(w)
    return ft.federated_map(np.add, (finite_mean(w, x), ft.federated_sum(sent)))


def beside_another_mean(w, x):
    other = ft.federated_mean(ft.federated_broadcast(w), ft.federated_value(2.0, ft.CLIENTS))
    return ft.federated_map(np.add, (finite_mean(w, x), other))


def by_a_factory(w, x):
    process = ft.algorithms.aggregators.MeanFactory().create("float32", "float32")
    weight = ft.federated_map(lambda x: np.isfinite(x).astype(np.float32), x)
    return process.next(process.initialize(), squares(w, x), weight).result


def masked_by_hand(w, x):
    return ft.federated_sum(ft.federated_map(lambda y: np.where(~np.isfinite(y), 0, y), squares(w, x)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (beside_a_sum, -4 + 4),
        (beside_another_mean, -4 + 1),
        (by_a_factory, -4),
        (masked_by_hand, -8),
        (ft.grad(lambda w, x: finite_mean(ft.federated_map(np.exp, w), x)), 0),  # 4e^2w - 4e^w.
    ],
)
def test_a_client_that_one_sum_leaves_out_cannot_spoil_the_gradient(function, expected):
    with ft.LocalExecutor(backend="numpy"):
        assert slope_of(function)(0, [1, np.nan, 3, np.inf]) == expected


def test_a_client_that_counts_still_makes_the_gradient_nan():
    def function(w, x):
        return ft.federated_map(np.add, (finite_mean(w, x), ft.federated_sum(squares(w, x))))

    with ft.LocalExecutor(backend="numpy"):
        assert np.isnan(slope_of(function)(0, [1, np.nan, 3]))


def private_mean(value):
    factory = ft.algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 2, 100.0)
    process = factory.create("float32")
    return process.next(process.initialize(), value).result


def test_a_gradient_through_a_private_aggregator_warns_that_it_has_no_noise(tmp_path):
    plain = ft.federated_computation(
        lambda w, x: private_mean(squares(w, x)), "float32@SERVER", "{float32}@CLIENTS"
    )
    ft.save(plain, tmp_path / "private.ftc")
    for function in (plain, ft.load(tmp_path / "private.ftc")):
        with pytest.warns(ft.FedtypesWarning, match="FT402.*has no noise") as caught:
            slope = slope_of(function)
        assert caught[0].filename == __file__
    with ft.LocalExecutor(backend="numpy"):
        assert slope(0, [1, 3]) == -4


@pytest.mark.filterwarnings("error")
def test_a_gradient_that_only_uses_a_private_result_does_not_warn():
    slope_of(lambda w, x: ft.federated_map(np.multiply, (w, private_mean(x))))


def test_without_clients():
    assert slope_of(lambda w, x: ft.federated_sum(squares(w, x)))(1, []) == 0


@pytest.mark.filterwarnings("error")
def test_opaque_code_in_a_map_of_its_own_runs_once():
    draws = iter(range(1, 100))
    draw = ft.python_computation(lambda x: next(draws), "float32", returns="float32")
    slope = slope_of(lambda w, x: ft.federated_mean(squares(w, ft.federated_map(draw, x))))
    with ft.LocalExecutor(1):
        assert slope(0, [0, 0, 0]) == -4


@pytest.mark.parametrize(
    "work",
    [
        lambda w, x, draw: w * draw(x),
        lambda w, x, draw: ft.Dataset.range(2).reduce(w, lambda v, _: v * draw(x)),
    ],
    ids=["in a map", "in a step"],
)
def test_opaque_code_that_runs_again_is_named(work):
    @ft.python_computation("float32", returns="float32")
    def draw(x):
        return x

    def function(w, x):
        return ft.federated_sum(
            ft.federated_map(lambda w, x: work(w, x, draw), (ft.federated_broadcast(w), x))
        )

    with pytest.warns(ft.FedtypesWarning, match="calls `draw` again"):
        assert slope_of(function)(5, [1, 0, 1]) == 2


def test_the_backward_pass_has_its_traffic_counted():
    slope = slope_of(
        lambda w, x: ft.federated_mean(squares(w, x)), "float32[10]@SERVER", "{float32[10]}@CLIENTS"
    )
    assert [(x.intrinsic, x.bytes, x.trip) for x in ft.analyze_traffic(slope).transfers] == [
        ("federated_broadcast", 40, 1),
        ("federated_mean", 4, 1),
        ("federated_broadcast", 4, 2),
        ("federated_sum", 40, 2),
    ]


def test_a_selects_backward_pass_sends_only_the_slices():
    def function(table, keys):
        slices = ft.federated_select(keys, ft.federated_value(999, ft.SERVER), table, lambda t, k: t[k])
        return ft.federated_sum(ft.federated_map(lambda x: np.sum(x**2), ft.sequence_sum(slices)))

    slope = slope_of(function, "float32[1000,5]@SERVER", "{int32[2]}@CLIENTS")
    assert ft.analyze_traffic(slope).transfers[-1].bytes == 2 * 4 + 2 * 5 * 4
    assert ft.analyze_flow(slope)[-1].route == "plain"


def test_the_privacy_rules_see_the_backward_pass():
    slope = slope_of(lambda w, x: ft.federated_sum(squares(w, x)))  # Nothing reads the sum itself.
    (flow,) = ft.analyze_flow(slope)
    assert (flow.through, flow.destination, flow.route) == ("federated_sum", "server", "plain")
    assert len(Rules.from_table({"secure-aggregation-only": True}).violations(slope)) == 1


@pytest.mark.parametrize("program", [rounds, client_state, with_keys, second_derivative])
def test_no_value_is_kept_for_all_clients(program):
    def function(w, data):
        prepared = ft.sequence_map(np.tanh, data)  # Outside the gradient.
        return ft.value_and_grad(lambda w: program(w, prepared))(w)

    plan = plan_of(ft.federated_computation(function, *TYPES)._graph)
    stages = [stage for stage in plan.stages if not isinstance(stage, ServerStage)]
    assert len(stages) > 1
    assert all(stage.totals and not stage.kept for stage in stages)


def integers(x):
    return ft.federated_map(lambda x: np.rint(100 * x).astype(np.int32), x)


OTHERS = {
    "federated_max": ft.federated_max,
    "federated_min": ft.federated_min,
    "federated_aggregate": lambda x: ft.federated_aggregate(x, 1.0, np.multiply, np.multiply, lambda x: x),
    "federated_collect": lambda x: ft.sequence_sum(ft.federated_collect(x)),
    "federated_secure_sum_bitwidth": lambda x: ft.federated_map(
        lambda total: total.astype(np.float32) / 100, ft.federated_secure_sum_bitwidth(integers(x), 20)
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_intrinsics_are_refused_by_name(name):
    with pytest.raises(ft.FedtypesError, match=f"FT010.*`{name}` has no gradient"):
        slope_of(lambda w, x: OTHERS[name](squares(w, x)))


@pytest.mark.parametrize("name", OTHERS)
def test_other_intrinsics_may_stand_beside_the_gradient(name):
    def function(w, x):
        each, same = ft.federated_map(lambda w, x: ((w - x) ** 2, x), (ft.federated_broadcast(w), x))
        held = ft.federated_map(ft.ops.stop_gradient, OTHERS[name](each))
        return ft.federated_map(
            lambda a, b, c: a + b + c, (ft.federated_mean(each), OTHERS[name](same), held)
        )

    with ft.LocalExecutor(backend="numpy"):
        assert slope_of(function)(0, [1, 3]) == -4


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (squares, {}, "found {float32}@CLIENTS"),
        (lambda w, x: ft.federated_mean(x), {"argnums": 1}, "floats at the server"),
        (lambda w, x: ft.federated_sum(integers(x)), {}, "found int32@SERVER"),
        (lambda w, x: w, {"has_aux": True}, "must return a pair"),
    ],
)
def test_mistakes(function, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        slope_of(function, **options)


def test_outside_a_computation():
    with pytest.raises(ft.FedtypesError, match="only inside a federated computation"):
        ft.grad(ft.federated_computation(mean_loss, *TYPES))(W, DATA)
