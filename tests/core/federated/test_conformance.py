"""The intrinsics' type rules and results, against the cases recorded from TensorFlow Federated."""

import numpy as np
import pytest

import fedtypes as ft
from tests.corpus import cases, to_type


def never_called(*args):
    raise AssertionError("typing a call must not run it")


def local_function(spec):
    parameter, result = map(to_type, spec)
    if parameter is None:
        return ft.python_computation(lambda: never_called(), returns=result)
    return ft.python_computation(lambda x: never_called(), parameter, returns=result)


def static_argument(arg):
    if "function" in arg:
        return local_function(arg["function"])
    return getattr(ft, arg["placement"]) if "placement" in arg else arg["constant"]


def intrinsic(name):
    if name == "broadcast_then_sum":
        return lambda x: ft.federated_sum(ft.federated_broadcast(x))
    return getattr(ft, name)


def traced(case):
    statics = {i: static_argument(arg) for i, arg in enumerate(case["args"]) if "type" not in arg}

    def call(values):
        remaining = iter(values)
        return intrinsic(case["op"])(
            *(statics[i] if i in statics else next(remaining) for i in range(len(case["args"])))
        )

    types = [to_type(arg["type"]) for arg in case["args"] if "type" in arg]
    return ft.federated_computation(call, ft.StructType(types))


@pytest.mark.parametrize("case", cases("intrinsics"))
def test_type_rule(case):
    if case["result"] is None:
        with pytest.raises(ft.FedtypesError) as caught:
            traced(case)
        assert isinstance(caught.value, TypeError)
    else:
        assert str(traced(case).type_signature.result) == case["result"]


def decoded(type_, value):
    if isinstance(type_, ft.FederatedType):
        return decoded(type_.member, value) if type_.all_equal else [decoded(type_.member, x) for x in value]
    if isinstance(type_, ft.StructType):
        return [decoded(field, x) for field, x in zip(type_, value, strict=True)]
    return np.array(value, type_.dtype)


@pytest.mark.parametrize("case", cases("execution"))
def test_result(case, backend):
    computation = traced(case)
    assert str(computation.type_signature.result) == case["result"]
    arguments = [decoded(to_type(arg["type"]), arg["value"]) for arg in case["args"]]
    with ft.LocalExecutor(backend=backend, num_clients=case["num_clients"]):
        found = ft.tree_leaves(computation(arguments))
    expected = ft.tree_leaves(decoded(computation.type_signature.result, case["value"]))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype.kind == theirs.dtype.kind == "U" or ours.dtype == theirs.dtype
        if case["op"] == "federated_mean":
            np.testing.assert_allclose(ours, theirs, rtol=8 * np.finfo(theirs.dtype).eps)
        else:
            np.testing.assert_array_equal(ours, theirs)
