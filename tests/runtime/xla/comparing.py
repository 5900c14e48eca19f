"""Runs one computation on the evaluator and through XLA."""

import warnings

import jax
import pytest

import fedtypes as ft
from tests.core.tensor.cases import assert_same

EVALUATOR = ft.LocalExecutor(backend="numpy")


def xla(devices=1, **options):
    if len(jax.local_devices()) < devices:
        pytest.skip(f"needs {devices} devices")
    return ft.LocalExecutor(jax.local_devices()[:devices], backend="xla", **options)


def assert_on_device(computation):
    assert "on the CPU back end" not in ft.explain(computation)


def assert_agrees(computation, *args, devices=1, slack=10.0, **options):
    """Both give the same results, up to `slack` times the rounding, or raise the same error."""
    try:
        with EVALUATOR, warnings.catch_warnings(action="ignore"):
            expected = computation(*args)
    except ft.FedtypesError as error:
        with xla(devices, **options), pytest.raises(type(error)) as raised:
            computation(*args)
        assert (raised.value.message, raised.value.client) == (error.message, error.client)
        return False
    with xla(devices, **options):
        assert_same(computation(*args), expected, slack)
        assert_on_device(computation)
    return True


def at_clients(computation):
    """From a list of each client's arguments to the list of their results."""
    member = computation.type_signature.parameter
    return ft.federated_computation(lambda xs: ft.federated_map(computation, xs), ft.type_at_clients(member))


def assert_agrees_in_lockstep(computation, cohort, devices, slack=10.0):
    """The clients differ in size, and share one program. If one raises, the rest are run without it."""
    mapped, cohort = at_clients(computation), [args[0] if len(args) == 1 else args for args in cohort]
    if not assert_agrees(mapped, cohort, devices=devices, slack=slack, clients_per_step=2):
        sound = [args for args in cohort if _is_sound(mapped, args)]
        assert assert_agrees(mapped, sound, devices=devices, slack=slack, clients_per_step=2)


def _is_sound(mapped, args):
    try:
        with EVALUATOR:
            mapped([args])
    except ft.FedtypesError:
        return False
    return True
