import pytest

import fedtypes as ft
from fedtypes.core.analysis import Rules

pytestmark = pytest.mark.quotes_source

COUNTS = "{int32}@CLIENTS"


def flows(function, *types):
    found = ft.analyze_flow(ft.federated_computation(function, *types))
    return [(flow.destination, flow.through, flow.is_secure) for flow in found]


@ft.federated_computation(COUNTS)
def leaky(counts):
    doubled = ft.federated_map(lambda n: 2 * n, counts)
    hidden = ft.federated_secure_sum(counts, 100)
    seen = ft.federated_collect(doubled)
    return {"hidden": hidden, "seen": seen, "own": doubled}


def test_each_way_out_is_found():
    assert flows(leaky, COUNTS) == [
        ("server", "federated_secure_sum", True),
        ("server", "federated_collect", False),
        ("caller", "own", False),
    ]


def test_a_path_leads_from_the_argument_through_each_line():
    path = ft.analyze_flow(leaky)[1].path
    assert path[0].action == "`counts` is client data"
    assert [step.span.source.split()[0] for step in path[1:]] == ["doubled", "seen"]


def test_what_holds_no_client_data_is_no_flow():
    def count_and_tell(counts, model):
        return ft.federated_sum(ft.federated_value(1, ft.CLIENTS)), ft.federated_broadcast(model)

    assert flows(count_and_tell, COUNTS, "float32@SERVER") == []


def test_opaque_code_at_the_clients_may_read_their_data():
    read = ft.python_computation(lambda: 1, returns="int32")
    assert flows(lambda: ft.federated_sum(ft.federated_eval(read, ft.CLIENTS))) == [
        ("server", "federated_sum", False)
    ]


def test_a_weight_is_sent_as_much_as_a_value():
    assert flows(lambda n: ft.federated_mean(ft.federated_value(1.0, ft.CLIENTS), n), COUNTS) == [
        ("server", "federated_mean", False)
    ]


@pytest.mark.parametrize("name", ["federated_select", "federated_secure_select"])
def test_keys_reach_the_server_and_their_slices_tell_of_them(name):
    def select(keys, last):
        return getattr(ft, name)(keys, last, last, lambda _, key: key)

    assert flows(select, "{int32[2]}@CLIENTS", "int32@SERVER") == [
        ("server", name, "secure" in name),
        ("caller", "result", False),
    ]


def test_gossip_reaches_peers_and_client_states_stay():
    def step(client_states, neighbors, weights):
        return {"client_states": ft.federated_gossip(client_states, neighbors, weights)}

    assert flows(step, "{float32}@CLIENTS", "{int32[?]}@CLIENTS", "{float32[?]}@CLIENTS") == [
        ("peers", "federated_gossip", False),
        ("client", "client_states", False),
    ]


def test_client_states_may_be_a_field_of_the_one_parameter():
    found = flows(lambda arguments: arguments, {"state": "int32@SERVER", "client_states": COUNTS})
    assert found == [("client", "client_states", False)]


def test_a_result_is_a_client_state_only_if_the_next_call_takes_it():
    assert flows(lambda data: {"client_states": data}, COUNTS) == [("caller", "client_states", False)]


def violations(table, computation=leaky):
    return [str(error) for error in Rules.from_table(table).violations(computation)]


@pytest.mark.parametrize(
    ("table", "count"),
    [
        ({}, 0),
        ({"secure-aggregation-only": False, "no-peer-sharing": True}, 0),
        ({"secure-aggregation-only": True}, 2),
        ({"no-collect": True}, 1),
        ({"no-client-results": True}, 1),
        ({"secure-aggregation-only": True, "no-collect": True, "no-client-results": True}, 2),
        ({"max-upload": 8, "max-download": 0, "max-per-neighbor": 0, "max-round-trips": 1}, 0),
        ({"max-upload": "0.007 kB", "max-round-trips": 0}, 2),
    ],
)
def test_each_rule_finds_what_it_forbids_once(table, count):
    assert len(violations(table)) == count


def test_a_violation_shows_its_path_by_source_lines():
    (text,) = violations({"no-collect": True})
    assert "against the rule `no-collect`" in text
    assert text.index("`counts` is client data") < text.index("doubled = ") < text.rindex("seen = ")


def test_an_unknown_size_exceeds_every_budget():
    names = ft.federated_computation(ft.federated_collect, "{str}@CLIENTS")
    (text,) = violations({"max-upload": "1 GiB"}, names)
    assert "unknown size" in text and "1,073,741,824" in text


@pytest.mark.parametrize(
    "table",
    [
        {"max-upload": -1},
        {"max-upload": "2 miles"},
        {"max-upload": True},
        {"max-round-trips": "1 kB"},
        {"no-collect": 1},
    ],
)
def test_a_senseless_rule_is_refused(table):
    with pytest.raises(ft.FedtypesError, match=next(iter(table))):
        Rules.from_table(table)


def test_a_long_chain_needs_no_recursion():
    def chain(counts):
        for _ in range(2000):
            counts = ft.federated_map(lambda n: n, counts)
        return counts

    (flow,) = ft.analyze_flow(ft.federated_computation(chain, COUNTS))
    assert len(flow.path) == 2002
