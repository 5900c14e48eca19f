"""A well-typed program runs, returns a value of its type, and does so wherever it runs."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fedtypes as ft
from tests.core.federated.programs import arguments, arrays_in, bits, programs


def assert_has_type(value, type_, clients):
    if isinstance(type_, ft.FederatedType):
        members = [value] if type_.all_equal else value
        assert len(members) == (1 if type_.all_equal else clients)
        for member in members:
            assert_has_type(member, type_.member, clients)
    elif isinstance(type_, ft.StructType):
        for item, field in zip(value, type_, strict=True):
            assert_has_type(item, field, clients)
    elif isinstance(type_, ft.SequenceType):
        assert isinstance(value, ft.Dataset)
        for element in value:
            assert_has_type(element, type_.element, clients)
    else:
        assert isinstance(value, np.ndarray | np.generic)
        ft.testing.assert_type_assignable_from(type_, ft.TensorType(value.dtype, value.shape))


def run(computation, clients, **executor):
    with ft.LocalExecutor(**executor):
        return computation(arguments(clients))


@settings(max_examples=150)
@given(programs, st.sampled_from([1, 2, 5]))
def test_a_program_returns_a_value_of_its_declared_type(program, clients):
    computation = program.computation()
    assert_has_type(run(computation, clients, backend="numpy"), computation.type_signature.result, clients)


@settings(max_examples=25)
@given(programs, st.sampled_from([1, 7, 67]))
def test_the_backends_agree_and_the_bits_do_not_depend_on_the_devices(program, clients):
    computation = program.computation()
    first, *others = (run(computation, clients, backend="numba", devices=count) for count in (1, 2, 8))
    assert_has_type(first, computation.type_signature.result, clients)
    assert all(bits(other) == bits(first) for other in others)
    expected = arrays_in(run(computation, clients, backend="numpy"))
    for found, wanted in zip(arrays_in(first), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4 * (wanted.dtype.kind == "f"), atol=1e-3)
