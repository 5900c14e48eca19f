import functools

import pytest

import fedtypes as ft

STEPS = {
    "map": lambda data: data.map(lambda x: 2 - x),
    "filter": lambda data: data.filter(lambda x: x >= 0),
    "shuffle": lambda data: data.shuffle(0),
    "skip": lambda data: data.skip(0),
    "take": lambda data: data.take(5),
}


def pipeline(step, count):
    return functools.reduce(lambda data, _: STEPS[step](data), range(count), ft.Dataset.range(3).shuffle(0))


@pytest.mark.parametrize("step", STEPS)
def test_a_pipeline_of_200_steps_is_read(step):
    assert sorted(pipeline(step, 200)) == [0, 1, 2]


@pytest.mark.parametrize("step", STEPS)
def test_a_pipeline_that_would_overflow_the_stack_is_refused(step, backend):
    data = pipeline(step, 1000)
    for read in (list, len, ft.numpy_computation(lambda data: data.reduce(0, lambda n, _: n + 1), "int64*")):
        with pytest.raises(ft.FedtypesError, match="more steps than Python's recursion limit"):
            read(data)
