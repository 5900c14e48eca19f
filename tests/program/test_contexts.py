import asyncio
import gc
import threading
import traceback
import weakref

import attrs
import numpy as np
import pytest

import fedtypes as ft
from fedtypes.program import (
    AsyncExecutionContext,
    AwaitableValueReference,
    FederatedContext,
    MaterializableValueReference,
    NativeFederatedContext,
    check_in_federated_context,
    contains_only_server_placed_data,
    materialize_value,
)


class Watched(ft.LocalExecutor):
    """Notes the thread of each call, and can be held up."""

    def __init__(self):
        super().__init__(backend="numpy")
        self.threads, self.entered, self.gate = [], threading.Event(), threading.Event()
        self.gate.set()

    def invoke(self, computation, argument=None):
        self.threads.append(threading.get_ident())
        self.entered.set()
        assert self.gate.wait(30)
        return super().invoke(computation, argument)


@pytest.fixture
def executor():
    watched = Watched()
    with NativeFederatedContext(AsyncExecutionContext(watched)):
        yield watched


@attrs.frozen
class Output:
    state: object
    metrics: object


@ft.federated_computation("float32[2]@SERVER", "{float32}@CLIENTS")
def step(state, values):
    total = ft.federated_sum(values)
    new = ft.federated_map(ft.numpy_computation(lambda s, t: s + t), (state, total))
    return Output(new, ft.federated_zip({"total": total, "both": (total, total)}))


@ft.numpy_computation("float32[2]")
def increment(x):
    return x + 1, x[0]


def fetch(value):
    return asyncio.run(materialize_value(value))


def test_a_call_gives_its_containers_with_references_and_does_no_work(executor):
    output = step([0, 1], [1.0, 2.0])
    assert type(output) is Output and type(output.metrics) is dict and type(output.metrics["both"]) is tuple
    assert isinstance(output.state, MaterializableValueReference)
    assert output.state.type_signature == ft.TensorType(np.float32, [2])
    assert executor.threads == []
    values = fetch(output)
    assert values.state.tolist() == [3, 4] and values.metrics == {"total": 3, "both": (3, 3)}


def test_work_runs_once_and_off_the_event_loop(executor):
    output = step([0, 1], [1.0])

    async def main():
        return await asyncio.gather(*(leaf.get_value() for leaf in ft.tree_leaves(output) * 2))

    asyncio.run(main())
    assert fetch(output.metrics["total"]) == 1
    assert len(executor.threads) == 1 and executor.threads[0] != threading.get_ident()


def test_a_waiter_who_gives_up_cancels_nothing(executor):
    executor.gate.clear()
    state, _ = increment([0, 0])

    async def main():
        impatient, patient = asyncio.create_task(state.get_value()), asyncio.create_task(state.get_value())
        await asyncio.to_thread(executor.entered.wait)
        impatient.cancel()
        executor.gate.set()
        return await patient

    assert asyncio.run(main()).tolist() == [1, 1]


def test_work_survives_the_end_of_the_loop_that_started_it(executor):
    executor.gate.clear()
    state, _ = increment([0, 0])

    async def start_and_leave():
        task = asyncio.create_task(state.get_value())
        await asyncio.to_thread(executor.entered.wait)
        task.add_done_callback(lambda _: executor.gate.set())

    asyncio.run(start_and_leave())
    assert fetch(state).tolist() == [1, 1] and len(executor.threads) == 1


def test_a_failure_reaches_every_waiter_and_every_later_call(executor):
    state, first = increment("not numbers")
    for _ in range(300):
        state, last = increment(state)

    async def main():
        return await asyncio.gather(*(x.get_value() for x in (last, first, state)), return_exceptions=True)

    errors = asyncio.run(main())
    assert isinstance(errors[0], ft.FedtypesError) and errors[0] is errors[1] is errors[2]
    assert len(traceback.extract_tb(errors[0].__traceback__)) < 50
    assert len(executor.threads) == 1


def test_a_chain_of_10000_rounds_keeps_no_old_state(executor):
    state, metric = increment([0, 0])
    old, metrics = weakref.ref(fetch(state)), [metric]
    for _ in range(9999):
        state, metric = increment(state)
        metrics.append(metric)
    assert fetch(state).tolist() == [10000, 10000]
    gc.collect()
    assert old() is None
    assert fetch(metrics[::1000]) == list(range(0, 10000, 1000)) and len(executor.threads) == 10000


def test_the_caller_may_reuse_its_lists(executor):
    values = [1.0]
    output = step([0, 0], values)
    values.append(5.0)
    assert fetch(output.metrics["total"]) == 1


def test_sequences_and_invoke():
    context = NativeFederatedContext(AsyncExecutionContext(ft.LocalExecutor(backend="numpy")))
    numbers = context.invoke(ft.numpy_computation(lambda n: ft.Dataset.range(n), np.int64), 3)
    assert str(numbers.type_signature) == "int64*" and list(fetch(numbers)) == [0, 1, 2]
    with pytest.raises(TypeError, match="expected a computation"):
        context.invoke(lambda: 1, None)


def test_a_client_placed_result_is_refused_at_once(executor):
    with pytest.raises(ValueError, match="only what is at the server"):
        ft.federated_computation(ft.federated_broadcast, "int32@SERVER")(1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<a=int32,b=<float32*,str@SERVER>>", True),
        ("<>", True),
        ("<int32@SERVER,<{int32}@CLIENTS>>", False),
        ("int32@CLIENTS", False),
        ("(int32 -> int32)", False),
    ],
)
def test_contains_only_server_placed_data(text, expected):
    assert contains_only_server_placed_data(ft.parse_type(text)) is expected


def test_the_context_is_installed_for_its_block():
    with NativeFederatedContext(AsyncExecutionContext(ft.LocalExecutor())) as context:
        assert isinstance(context, FederatedContext)
        check_in_federated_context()
    with pytest.raises(ValueError, match="federated context"):
        check_in_federated_context()
    with pytest.raises(TypeError, match="AsyncExecutionContext"):
        NativeFederatedContext(ft.LocalExecutor())
    with pytest.raises(TypeError, match="expected an executor"):
        AsyncExecutionContext(context)


def test_an_async_context_alone_gives_coroutines():
    with AsyncExecutionContext(ft.LocalExecutor(backend="numpy")):
        assert asyncio.run(increment([1, 2]))[1] == 1


async def one():
    return 1


@pytest.mark.parametrize(
    ("fn", "type_"),
    [(None, "int32"), (1, "int32"), (one, None), (one, 1), (one, "a"), (one, []), (one, "int32@SERVER")],
)
def test_a_reference_checks_its_arguments(fn, type_):
    with pytest.raises(TypeError):
        AwaitableValueReference(fn, type_)


def test_references_compare_by_their_arguments_and_call_once():
    calls = []

    async def counted():
        calls.append(1)
        await asyncio.sleep(0)
        return 7

    reference = AwaitableValueReference(counted, np.int32)
    assert len({reference, AwaitableValueReference(counted, "int32")}) == 1
    assert reference != AwaitableValueReference(one, "int32")
    assert reference != AwaitableValueReference(counted, "int64")
    assert fetch({"a": [reference, reference], "b": 2}) == {"a": [7, 7], "b": 2}
    assert fetch(reference) == 7 and calls == [1]
