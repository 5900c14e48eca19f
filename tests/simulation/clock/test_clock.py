"""What happens when. The processes here compute next to nothing, and tell who was received."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.learning import optimizers
from fedtypes.simulation import GroupDelay, LogNormalDelay, ProportionalDelay, TraceDelay, VirtualClock
from tests.algorithms import linear, on_clock
from tests.algorithms.linear import CLIENTS, MODEL, SIZES, START
from tests.algorithms.on_clock import column, fixed, run

local, SGD = ft.numpy_computation, optimizers.build_sgdm(0.1)


def roll_call(count, size=None, sampler=None, **timing):
    """A process whose metric `seen` counts each client's uploads, and a selection of `count` clients."""
    data = simulation.ClientData.from_arrays(np.arange(count, dtype=np.int32), list(map(str, range(count))))
    counts = ft.TensorType(np.float32, [count])
    process = algorithms.AsynchronousProcess(
        local(lambda: np.zeros(count, np.float32)),
        local(lambda state: np.zeros(25, np.float32), counts),
        local(lambda message, data, key: ft.sequence_sum(data), "float32[25]", "int32*", "uint64"),
        local(lambda state, who, staleness: state + ft.ops.one_hot(who, count), counts, "int32", "int32"),
        local(lambda state: (state, {"seen": state}), counts),
        **timing or {"buffer_size": 1},
    )
    return process, simulation.ClientSelection(
        data, sampler or simulation.UniformSampler(count, size or count)
    )


def called(rounds, clock, *args, **options):
    process, selection = roll_call(*args, **options)
    return run(process, rounds, clock, selection)


def times(rows):
    return column(rows, "virtual_time_in_seconds")


def draws(delay, count, rounds=1, seed=0):
    """The delay of each visit, by client. Every client works once in each round."""
    found = np.zeros((count, rounds))

    def recording(visit):
        found[int(visit.client_id), visit.count] = delay(visit)
        return 1

    called(rounds, VirtualClock(recording, seed=seed), count, quorum=1)
    return found


def test_log_normal_delays_have_their_median_and_spread():
    fresh, lasting = (np.log(draws(LogNormalDelay(5, 0.5, per_client=x), 200, 2)) for x in (False, True))
    for logs in (fresh, lasting):
        assert (logs.mean(), logs.std()) == pytest.approx((np.log(5), 0.5), abs=0.06)
    assert abs(np.corrcoef(fresh.T)[0, 1]) < 0.2
    np.testing.assert_array_equal(*lasting.T)


def test_groups_are_lasting_of_exact_size_and_seeded():
    delay = GroupDelay([1, LogNormalDelay(100, 0.1, per_client=True)], shares=[3, 1])
    first, second = draws(delay, 20, 2).T
    np.testing.assert_array_equal(first, second)
    assert np.sum(first == 1) == 15 and np.median(first[first > 1]) == pytest.approx(100)
    assert np.any(draws(delay, 20, seed=1)[:, 0] != first)


def test_a_proportional_delay_follows_the_examples():
    _, rows = run(algorithms.build_weighted_fed_avg(MODEL, SGD), 1, VirtualClock(ProportionalDelay(2, 0.5)))
    assert times(rows) == [2 * max(SIZES) + 0.5]


@pytest.mark.parametrize(
    ("settings", "examples"), [({"epochs": 3}, 15), ({"steps": 1}, 2), ({"steps": 4}, 7)]
)
def test_a_proportional_delay_follows_a_client_s_own_amount_of_work(settings, examples):
    data = simulation.ClientData.from_arrays(linear.make_client(0, 5)[0])
    selection = simulation.ClientSelection(data, batch_size=2, settings=settings)
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, client_settings=selection.settings_type)
    with ft.LocalExecutor(backend="numpy"):
        _, rows = run(process, 1, VirtualClock(ProportionalDelay(1)), selection)
    assert times(rows) == [rows[0]["train"]["num_examples"]] == [examples]


def test_a_trace_is_read_and_starts_again(tmp_path):
    (tmp_path / "trace.csv").write_text("\ufeffseconds, client_id\r\n3, 0\r\n5,1\r\n\r\n4.5,0\r\n", "utf-8")
    assert draws(TraceDelay.from_csv(tmp_path / "trace.csv"), 2, 3).tolist() == [[3, 4.5, 3], [5, 5, 5]]


def test_a_trace_may_come_from_a_spreadsheet(tmp_path):
    (tmp_path / "trace.csv").write_text("Times;\n;\nClient ID;SECONDS\n0 ;4,500\n;\n1;5\n", "utf-16")
    assert draws(TraceDelay.from_csv(tmp_path / "trace.csv"), 2, 1).tolist() == [[4.5], [5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: it needs the columns client_id and seconds"),
        ("client_id,seconds\n0,1\n0,soon\n", "line 3: could not convert"),
        ("client_id,seconds\n0\n", "line 2: could not convert"),
        ("client_id,seconds\n0,nan\n", "line 2: nan is no number of seconds"),
        ("client_id,seconds\n,1\n", "line 2: the client id is missing"),
        ("client_id,seconds\n0,1,5\n", "line 2: expected 2 cells, found 3"),
        ("client_id;seconds\n0;1,5\n1;1.500\n", "line 3: '1.500' is ambiguous"),
        ("client_id\tseconds\n0\t1,500\n", "line 2: '1,500' is ambiguous"),
        ("client_id,seconds\n0,1\n", "no times for the client '1'"),
    ],
)
def test_a_bad_trace(tmp_path, text, message):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        called(1, VirtualClock(TraceDelay.from_csv(tmp_path / "trace.csv")), 2)


@pytest.mark.parametrize(
    ("rates", "seconds"),
    [
        ({}, 0),
        ({"bandwidth": 4}, 26),
        ({"bandwidth": 50, "upload_bandwidth": 1}, 6),
        ({"upload_bandwidth": 2}, 2),
    ],
)
def test_transfers_take_their_bytes_over_the_bandwidth(rates, seconds):
    assert times(called(2, VirtualClock(3, **rates), 1)[1]) == [3 + seconds, 6 + 2 * seconds]


def test_a_bandwidth_needs_messages_of_a_known_size():
    echo = ft.IterativeProcess(
        ft.federated_computation(lambda: ft.federated_value(0.0, ft.SERVER)),
        ft.federated_computation(
            lambda state, data: (state, ft.federated_collect(data)), "float32@SERVER", "{float32[?]}@CLIENTS"
        ),
    )
    with pytest.raises(ValueError, match="do not tell the size"):
        run(echo, 1, VirtualClock(1, bandwidth=1))


def test_a_set_number_is_in_flight_and_all_get_turns():
    seen, rows = called(300, VirtualClock(LogNormalDelay(1, 0.3)), 12, 5)
    assert set(column(rows, "clients_training")) == {4}  # The one who ended the round is not yet replaced.
    assert np.mean(column(rows, "staleness")) == pytest.approx(4, abs=0.1)
    assert times(rows)[-1] == pytest.approx(300 / 5 * np.exp(0.3**2 / 2), rel=0.06)
    assert seen.min() > 12


def test_a_busy_client_is_not_started_again():
    visits = []
    called(40, VirtualClock(lambda v: visits.append(v.client_id) or (1e6 if v.client_id == "0" else 1)), 4, 3)
    assert visits.count("0") == 1


def test_clients_drop_out_at_their_rate_and_half_way():
    _, [row] = called(1, VirtualClock(1, dropout_rate=0.25), 1, buffer_size=600)
    assert row["lost"]["dropped"] == pytest.approx(200, abs=40)
    assert times([row])[0] - 600 == pytest.approx(row["lost"]["dropped"] / 2, rel=0.1)


def test_a_time_out_frees_the_place():
    seen, rows = called(5, fixed(2, 100, timeout=4.5), 2)
    assert seen.tolist() == [5, 0]
    assert [row["lost"]["timed_out"] for row in rows] == [0, 0, 1, 1, 2]


def test_a_round_that_cannot_end_is_an_error():
    with pytest.raises(ValueError, match="in a row were lost"):
        called(1, VirtualClock(2, timeout=1), 3)


def test_a_quorum_that_cannot_be_reached_ends_with_the_last_loss():
    _, rows = called(1, fixed(1, 9, 9, timeout=5), 3, quorum=1)
    assert (times(rows), column(rows, "seen")) == ([5], [[1, 0, 0]])
    assert column(called(1, VirtualClock(9, timeout=5), 3, quorum=1)[1], "staleness") == [[]]


def test_a_quorum_is_not_raised_by_rounding():
    assert called(1, fixed(*range(1, 26)), 25, quorum=0.28)[0].sum() == 7


def test_a_round_whose_cohort_is_all_busy_waits_for_a_reply():
    class Shrinking:
        def sample(self, round_num):
            return np.array([0, 1] if round_num == 1 else [1])

    _, rows = called(2, fixed(1, 9), 2, sampler=Shrinking(), quorum=0.5)
    assert (times(rows), column(rows, "staleness")) == ([1, 9], [[0], [1]])


def test_a_synchronous_run_on_the_clock_has_the_same_bits_and_waits_for_the_slowest():
    process, selection = algorithms.build_scaffold(MODEL, SGD), on_clock.select(size=2, shuffle=True)
    state, rows = run(process, 4, fixed(2, 3, 7), selection)
    linear.assert_same(state, run(process, 4, None, selection)[0])
    slowest = [max([2, 3, 7][i] for i in selection.sampler.sample(n)) for n in range(1, 5)]
    assert times(rows) == np.cumsum(slowest).tolist()


@pytest.mark.parametrize(
    ("options", "seconds", "lost"),
    [({"over_selection": 0.5}, 3, "discarded"), ({"timeout": 4}, 4, "timed_out")],
)
def test_a_synchronous_round_leaves_out_the_straggler(options, seconds, lost):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD)
    state, [row] = run(process, 1, fixed(2, 7, 3, **options))
    linear.assert_weights(process, state, linear.fed_avg_round(START, 0.1, SIZES[::2], CLIENTS[::2]))
    assert (times([row]), row["lost"][lost], row["uploads"]) == ([seconds], 1, 2)
    assert row["clients_training"] == (lost == "discarded")


def test_a_synchronous_round_that_loses_everyone_is_skipped():
    _, [row] = run(algorithms.build_weighted_fed_avg(MODEL, SGD), 1, VirtualClock(2, timeout=1))
    assert row["finalizer"]["skipped"] == 1


def test_no_client_loses_every_tie():
    _, rows = run(algorithms.build_weighted_fed_avg(MODEL, SGD), 12, VirtualClock(1, over_selection=0.5))
    assert {sum(SIZES) - row["train"]["num_examples"] for row in rows} == set(SIZES)


def test_no_epsilon_holds_if_the_clock_loses_clients():
    noise = algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    process = algorithms.build_unweighted_fed_avg(MODEL, SGD, model_aggregator=noise)
    with pytest.raises(ValueError, match="this clock loses some of their clients"):
        run(process, 1, VirtualClock(1, over_selection=0.5), delta=1e-5)


FED_BUFF = algorithms.build_fed_buff(MODEL, SGD)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: VirtualClock(-1), "`delay` must be"),
        (lambda: VirtualClock(LogNormalDelay), "`delay` must be a delay"),
        (lambda: VirtualClock(1, dropout_rate=1), "`dropout_rate` must be"),
        (lambda: VirtualClock(1, bandwidth=0), "`bandwidth` must be"),
        (lambda: GroupDelay([1, 2], [1]), "2 delays and 1 shares"),
        (lambda: GroupDelay([]), "`delays` must not be empty"),
        (lambda: TraceDelay({"0": 3}), "must be a list"),
        (lambda: TraceDelay.from_csv("no/such.csv"), "such.csv"),
        (lambda: called(1, VirtualClock(lambda visit: np.nan), 2), "`delay` must be"),
        (lambda: called(1, VirtualClock(1, over_selection=0.3), 2), "is for synchronous algorithms"),
        (lambda: called(1, None, 4, sampler=simulation.PoissonSampler(4, 0.5)), "has no `size`"),
        (lambda: called(1, 1.0, 2), "`clock` must be a VirtualClock"),
        (lambda: run(FED_BUFF, 1, None, lambda n: CLIENTS), "must know who the clients are"),
        (lambda: run(FED_BUFF, 1, delta=1e-5), "priva"),
    ],
)
def test_bad_arguments(act, message):
    with pytest.raises(ft.FedtypesError) as caught:
        act()
    assert message in caught.value.message


def test_a_delay_may_be_computed_by_numpy():
    clock = VirtualClock(lambda visit: np.where(visit.count == 0, 2.5, 1))
    _, rows = run(algorithms.build_weighted_fed_avg(MODEL, SGD), 2, clock)
    assert column(rows, "virtual_time_in_seconds") == [2.5, 3.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VirtualClock(lambda: 1.0), "`delay` must be a function of a `Visit`"),
        (lambda: GroupDelay([1, lambda a, b: 1.0]), "`delays` must be a function of a `Visit`"),
        (lambda: GroupDelay({1: 0.9, 50: 0.1}), "`delays` must be a list, found a dict"),
        (lambda: GroupDelay({1, 50}, [0.9, 0.1]), "`delays` must be a list, found a set"),
        (lambda: LogNormalDelay(per_client="no"), "`per_client` must be a bool"),
    ],
)
def test_a_delay_that_would_be_misread_is_refused(make, message):
    with pytest.raises(ft.FedtypesError, match=message):
        make()
