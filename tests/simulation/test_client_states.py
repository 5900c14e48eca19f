import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import ClientStateStore


def state_of(n):
    return {"vector": np.full(5000, n, "f4"), "visits": np.int32(n), "note": f"visit {n}"}


@pytest.fixture
def initialize():
    with ft.LocalExecutor(backend="numpy"):
        yield ft.numpy_computation(lambda: state_of(0))


def assert_states(found, numbers):
    ft.tree_map(np.testing.assert_array_equal, list(found), [state_of(n) for n in numbers])


@pytest.mark.parametrize("limit", [0, 50_000, 2**30])
def test_states_are_made_on_first_use_and_kept_by_id(initialize, limit, tmp_path):
    with ClientStateStore(initialize, limit, tmp_path / "spill") as store:
        assert_states(store.get(["a", "b"]), [0, 0])
        store.update(["b", "../7", "7", 7], map(state_of, [1, 2, 3, 4]))
        store.update(["b"], [state_of(5)])
        assert_states(store.get(["7", "a", np.int64(7), "b", "../7"]), [3, 0, 4, 5, 2])
        assert [(id_, state["visits"]) for id_, state in store.items()] == [
            (7, 4),
            ("../7", 2),
            ("7", 3),
            ("b", 5),
        ]
        assert (len(store), "b" in store, "a" in store) == (4, True, False)
        assert store.memory_used <= limit
        assert any(tmp_path.rglob("*.sqlite")) == (limit < 2**30)
    assert not any(tmp_path.glob("spill/*"))
    assert_states(store.get(["b"]), [0])


def test_memory_stays_bounded(initialize):
    with ClientStateStore(initialize, 100_000) as store:
        tracemalloc.start()
        for n in range(300):
            store.update([n], [state_of(n)])
        total = sum(state["vector"][-1] for _, state in store.items())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert total == sum(range(300))
    assert peak < 1_500_000  # All states together take 6 MB.


def test_stored_states_cannot_be_changed_from_outside():
    store, state = ClientStateStore(lambda: state_of(0)), state_of(1)
    store.update(["a"], [state])
    state["vector"][0] = 9
    assert_states(store.get(["a"]), [1])
    with pytest.raises(ValueError, match="read-only"):
        store.get(["new"])[0]["vector"][0] = 9


def test_bad_input_stores_nothing(initialize):
    store = ClientStateStore(initialize)
    with pytest.raises(TypeError, match="client 'b'"):
        store.update(["a", "b"], [state_of(1), {**state_of(1), "vector": np.zeros(3, "f4")}])
    with pytest.raises(ValueError, match="2 client ids for 1 states"):
        store.update(["a", "b"], [state_of(1)])
    with pytest.raises(TypeError, match="a list of client ids"):
        store.get("ab")
    with pytest.raises(TypeError, match="stateful clients"):
        ClientStateStore(None)
    assert len(store) == 0


def test_a_disk_that_fails_loses_nothing(initialize, tmp_path):
    (tmp_path / "file").touch()
    store = ClientStateStore(initialize, 0, tmp_path / "file")
    with pytest.raises(ft.FedtypesError, match="cannot keep client states on disk"):
        store.update(["a", "b"], [state_of(1), state_of(2)])
    assert_states(store.get(["a", "b"]), [1, 2])
