"""What an aggregation reveals, which fields hold client data, and `assert_policy`."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.nodes import OPS, Op
from fedtypes.core.language.placed import Placed

INTS = "{int32}@CLIENTS"
ROW = np.zeros(4, np.int32)


def each(function):
    return lambda a, b: ft.tree_map(function, a, b)


FOLDS = {
    "plain": [
        (0, lambda s, v: s + v * v, np.add),
        (0, lambda s, v: (v + s) % 7, lambda a, b: (a + b) % 7),
        (0, lambda s, v: np.where(v > 0, s + v, s), np.add),
        (0, np.maximum, np.maximum),
        (0, lambda s, v: np.where(v < s, v, s), np.minimum),
        ((0, 0), lambda s, v: (s[0] + v, s[1] + 1), each(np.add)),
        (ROW, lambda s, v: ft.ops.scatter_add(s, v, 1), np.add),
    ],
    "collected": [
        (0, lambda s, v: v, np.add),
        (ROW, lambda s, v: np.concatenate([v[None], s[:-1]]), np.add),
        (ROW, lambda s, v: np.sort(np.append(s, v))[1:], np.add),
        (ROW, lambda s, v: ft.ops.index_update(s, v % 4, v), np.add),
        ((ROW, 0), lambda s, v: (ft.ops.index_update(s[0], s[1], v), s[1] + 1), each(np.add)),
        ((0, 0), lambda s, v: (np.maximum(s[0], v % 9), np.where(v % 9 > s[0], v, s[1])), each(np.maximum)),
        (ROW, np.add, lambda a, b: np.concatenate([a[:2], b[:2]])),
    ],
    "unverified": [
        (0, lambda s, v: 10 * s + v, np.add),
        (0, lambda s, v: v - s, np.add),
        (ROW, lambda s, v: np.roll(s, 1) + np.int32([1, 0, 0, 0]) * v, np.add),
        ((ROW, 0), lambda s, v: (ft.ops.scatter_add(s[0], s[1], v), s[1] + 1), each(np.add)),
        ((0, 0), lambda s, v: (s[0] + v, s[0]), each(np.add)),
        (0, ft.python_computation(lambda s, v: s + v, "int32", "int32", returns="int32"), np.add),
    ],
}


@pytest.mark.parametrize(("route", "fold"), [(route, fold) for route in FOLDS for fold in FOLDS[route]])
def test_an_aggregate_is_a_total_only_if_that_can_be_shown(route, fold):
    total = ft.federated_computation(lambda x: ft.federated_aggregate(x, *fold, lambda state: state), INTS)
    assert [flow.route for flow in ft.analyze_flow(total)] == [route]
    if route == "plain":
        ft.testing.assert_policy(total, no_collect=True)
    else:
        with pytest.raises(AssertionError, match="unverified" if route == "unverified" else "single clients"):
            ft.testing.assert_policy(total, no_collect=True)


@pytest.mark.parametrize(
    "process",
    [
        aggregators.StochasticQuantizationFactory(4).create("float32[5]"),
        aggregators.TopKFactory(0.5).create("float32[5]"),
        aggregators.ModularClippingSumFactory(-4, 4).create("int32[5]"),
        aggregators.build_fixed_clip_norm_mean_process(clip_norm=1.0, model_update_type="float32[5]"),
    ],
)
def test_the_librarys_own_aggregates_are_totals(process):
    assert {flow.route for flow in ft.analyze_flow(process.next)} == {"plain"}


def test_an_intrinsic_without_a_rule_is_refused(monkeypatch):
    monkeypatch.setattr("fedtypes.core.graph.nodes.OPS", dict(OPS))
    whisper = Op("federated_whisper", lambda x: ft.type_at_server(x.member), lambda x: x)
    step = ft.federated_computation(
        lambda x: Placed(ft.to_type("int32@SERVER"), emit(whisper, x._variables)), INTS
    )
    for analyze in (ft.analyze_flow, ft.analyze_traffic):
        with pytest.raises(ft.FedtypesError, match="nothing says what `federated_whisper` sends"):
            analyze(step)


READ = ft.python_computation(lambda: 1, returns="int32")


@pytest.mark.parametrize(
    ("field", "sources"),
    [
        (lambda n, x, data: 1, []),
        (lambda n, x, data: n + 1, []),
        (lambda n, x, data: x[0], [("own.x",)]),
        (lambda n, x, data: x.shape[0], [("own.x",)]),
        (lambda n, x, data: np.sum(ft.ops.ones(x.shape)), [("own.x",)]),
        (
            lambda n, x, data: ft.ops.cond(n > 0, lambda: ft.ops.asarray(x.size, np.int32), lambda: n),
            [("own.x",)],
        ),
        (lambda n, x, data: ft.ops.cond(x[0] > 0, lambda: 1, lambda: 2), [("own.x",)]),
        (lambda n, x, data: data.reduce(0, lambda count, _: count + 1), [("own.data",)]),
        (lambda n, x, data: ft.sequence_sum(data) + x[0], [("own",)]),
        (lambda n, x, data: READ(), [("opaque code",)]),
    ],
)
def test_data_is_followed_field_by_field_and_through_sizes(field, sources):
    @ft.federated_computation("int32@SERVER", "{<x=int32[?],data=int32*>}@CLIENTS")
    def step(n, own):
        both = ft.federated_map(lambda n, own: (field(n, *own), own.x[0]), (ft.federated_broadcast(n), own))
        return ft.federated_sum(both[0]), ft.federated_secure_sum(both[1], 9)

    assert [flow.sources for flow in ft.analyze_flow(step) if not flow.is_secure] == sources


def test_client_states_may_lie_inside_the_state():
    @ft.federated_computation({"total": "int32@SERVER", "client_states": INTS}, INTS)
    def step(state, x):
        return {"state": {"client_states": ft.federated_map(np.add, (state["client_states"], x)), "own": x}}

    found = [(flow.destination, flow.through) for flow in ft.analyze_flow(step)]
    assert found == [("client", "state.client_states"), ("caller", "state")]


def test_a_policy_takes_each_rule_and_refuses_to_check_nothing():
    total = ft.federated_computation(ft.federated_sum, "{int32[300]}@CLIENTS")
    ft.testing.assert_policy(total, max_upload="2 kB", max_round_trips=1, secure_aggregation_only=False)
    with pytest.raises(AssertionError, match=r"(?s)1,200 bytes.*`secure-aggregation-only`"):
        ft.testing.assert_policy(total, max_upload="1 kB", secure_aggregation_only=True)
    with pytest.raises(TypeError, match="did you mean 'no_collect'"):
        ft.testing.assert_policy(total, no_colect=True)
    with pytest.raises(ValueError, match="no rule"):
        ft.testing.assert_policy(total)
    with pytest.raises(TypeError, match=r"process\.next"):
        ft.testing.assert_policy(aggregators.SumFactory().create("int32"), no_collect=True)
