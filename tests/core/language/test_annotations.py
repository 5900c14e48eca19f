"""Annotations as the types of computations. Each test also runs with its annotations left as text."""

import __future__

import dataclasses
import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import attrs
import numpy as np
import pytest
from typing_extensions import TypeAliasType

import fedtypes as ft

if TYPE_CHECKING:
    from decimal import Decimal

T = TypeVar("T")
Scalar = Annotated[ft.Array, "float32"]
Vector = Annotated[ft.Array, "the examples", "float32[?]"]


class Pair(NamedTuple):
    low: Scalar
    high: "Scalar"


class Batch(TypedDict):
    x: Vector
    y: "np.int32"


class Sparse(TypedDict):
    x: NotRequired[Vector]


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@attrs.frozen
class Base:
    pair: Pair


@attrs.frozen
class State(Base):
    round_num: int


@dataclasses.dataclass
class Chain:
    rest: "Chain"


def also_as_text(test):
    """Runs the test as it is, and compiled under `from __future__ import annotations`."""

    def run(is_postponed):
        if not is_postponed:
            return test()
        source = (
            "\n" * test.__code__.co_firstlineno + textwrap.dedent(inspect.getsource(test)).split("\n", 1)[1]
        )
        module = compile(source, __file__, "exec", __future__.annotations.compiler_flag)
        code = next(each for each in module.co_consts if isinstance(each, types.CodeType))
        return types.FunctionType(code, vars(sys.modules[__name__]))()

    return pytest.mark.parametrize("is_postponed", [False, True])(run)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (Vector, "float32[?]"),
        (Annotated[ft.Array, ft.TensorType(np.int8, [2])], "int8[2]"),
        (ft.AtServer[float], "float32@SERVER"),
        (ft.AtClients[Annotated[np.ndarray, "bool[3]"]], "{bool[3]}@CLIENTS"),
        (Annotated[ft.AtClients, "int32@CLIENTS"], "int32@CLIENTS"),
        (ft.AtClients[ft.Dataset[Batch]], "{<x=float32[?],y=int32>*}@CLIENTS"),
        (ft.AtClients[Sequence[np.int64]], "{int64*}@CLIENTS"),
        (Annotated[ft.Dataset, "str*"], "str*"),
        (tuple[ft.AtServer[Scalar], bool], "<float32@SERVER,bool>"),
        (State, "<pair=<low=float32,high=float32>,round_num=int32>"),
        (Box[Box[Vector]], "<item=<item=float32[?]>>"),
        (NewType("Rate", np.float64), "float64"),
        (TypeAliasType("Twice", tuple[T, T], type_params=(T,))[Scalar], "<float32,float32>"),
        ({"state": ft.AtServer[Scalar]}, "<state=float32@SERVER>"),
    ],
)
def test_an_annotation_is_a_type(annotation, text):
    assert str(ft.to_type(annotation)) == text


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (ft.Array, "only a part of a type"),
        (ft.AtClients[Box[ft.Array]], r"only a part of a type: \{<item=Any>\}@CLIENTS"),
        (ft.AtServer[list[Scalar]], "only a part"),
        (ft.AtServer[tuple[Scalar, ...]], "only a part"),
        (ft.AtServer[Sparse], "only a part"),
        (Chain, "only a part"),
        (Annotated[ft.Array, "flaot32"], "did you mean 'float32'"),
        (Annotated[ft.AtServer, "{int32}@CLIENTS"], "does not fit"),
        (ft.AtServer[ft.AtClients[Scalar]], "cannot hold placed values"),
        (ft.AtServer["Decimal"], "cannot evaluate"),
        (dict, "is not a type"),
    ],
)
def test_an_annotation_that_is_no_type_is_refused(annotation, message):
    with pytest.raises(ft.FedtypesError, match=message):
        ft.to_type(annotation)


@also_as_text
def test_full_annotations_give_the_signature():
    @ft.federated_computation
    def mean(state: ft.AtServer[State], data: ft.AtClients[ft.Dataset[Batch]]) -> ft.AtServer[Box[Scalar]]:
        assert isinstance(state, ft.AtServer) and isinstance(data, ft.AtClients)
        sums = ft.sequence_sum(ft.sequence_map(lambda batch: np.sum(batch["x"]), data))
        return Box(ft.federated_map(np.add, (state.pair.high, ft.federated_mean(sums))))

    assert str(mean.type_signature.parameter.data) == "{<x=float32[?],y=int32>*}@CLIENTS"
    assert mean(State(Pair(0, 10), 0), [[{"x": [1, 2], "y": 0}], [{"x": [5], "y": 0}]]) == Box(14)


@also_as_text
def test_a_builder_may_make_its_own_aliases_and_classes():
    def build(size):
        row = Annotated[ft.Array, f"float32[{size}]"]

        class Layer(NamedTuple):
            bias: row

        def inner():
            @ft.numpy_computation()
            def bias(layer: Layer) -> row:
                return layer.bias

            return bias

        return inner()

    assert [str(build(n).type_signature) for n in (2, 3)] == [
        "(<bias=float32[2]> -> float32[2])",
        "(<bias=float32[3]> -> float32[3])",
    ]


@also_as_text
def test_a_local_name_does_not_reach_into_a_class_of_the_module():
    Scalar = np.int8

    @ft.numpy_computation
    def first(x: Scalar, pair: Pair) -> Scalar:
        return x

    assert str(first.type_signature.parameter) == "<x=int8,pair=<low=float32,high=float32>>"


@also_as_text
def test_the_result_is_held_to_its_annotation():
    def shape(x: Vector) -> Scalar:
        return x

    def dtype(x: Scalar) -> np.int32:
        return x

    def placement(x: ft.AtClients[Scalar]) -> ft.AtServer[Any]:
        return x

    def field() -> tuple[ft.AtServer, ft.AtClients]:
        return ft.federated_value(1, ft.SERVER), ft.federated_value(1, ft.SERVER)

    for function in (shape, dtype, placement, field):
        with pytest.raises(ft.FedtypesError, match=f"`{function.__name__}` does not return the"):
            ft.federated_computation(function)
    with pytest.raises(ft.FedtypesError, match="does not return the annotated type"):
        ft.numpy_computation(shape, "float32[?]", returns="float32[?]")


@also_as_text
def test_an_untraced_function_gets_its_result_type_from_its_annotation():
    @ft.python_computation
    def positive(x: Vector) -> Vector:
        return x[x > 0]

    assert positive([1, -2, 3]).tolist() == [1, 3]


@also_as_text
def test_declared_types_must_agree_with_the_annotations():
    def total(scale: "Decimal", x: ft.AtClients[float]) -> ft.AtServer[float]:
        return ft.federated_sum(x)

    assert ft.federated_computation(total, "int8", "{float64}@CLIENTS")(1, [1, 2]).dtype == np.float64
    with pytest.raises(ft.FedtypesError, match=r"x: expected \{Any\}@CLIENTS, found float64@SERVER"):
        ft.federated_computation(total, "int8", "float64@SERVER")
    with pytest.raises(ft.FedtypesError, match=r"cannot evaluate the annotation `.?Decimal"):
        ft.federated_computation(total)


@also_as_text
def test_partial_annotations_leave_it_polymorphic_and_are_checked():
    @ft.federated_computation
    def total(x: ft.AtClients[ft.Array]) -> ft.AtServer[ft.Array]:
        return ft.federated_sum(x)

    assert ft.federated_computation(lambda x: total((x, x)), ft.AtClients[int])([1, 2]) == (3, 3)
    with pytest.raises(ft.FedtypesError, match="not as annotated"):
        ft.federated_computation(lambda x: total(x), ft.AtServer[int])


@also_as_text
def test_annotations_without_a_class_of_fedtypes_change_nothing():
    def numbers(x: float, y: np.float32) -> int:
        return x + y

    def arrays(x: Annotated[np.ndarray, "float32"], y: Annotated[float, "metres"]) -> None:
        return x + y

    def others(x: "Decimal", y: Sequence[Sequence[float]]) -> Chain:
        return x + y

    for function in (numbers, arrays, others):
        assert ft.numpy_computation(function)(np.ones(2), np.ones(2)).tolist() == [2, 2]
        assert ft.numpy_computation(function, "int64", "int64")(1, 2) == 3


def test_a_bare_dataset_changes_nothing():
    def total(data: ft.Dataset) -> np.float32:
        return ft.sequence_sum(data)

    assert ft.federated_computation(total, "{int32*}@CLIENTS")([[1, 2], [3]]) == [3, 3]


def test_a_partial_annotation_admits_what_a_static_checker_does():
    class Step(TypedDict):
        a: ft.Array
        b: tuple[ft.Array, float]

    @ft.numpy_computation
    def step(x: ft.Array, rate: float) -> Step:
        return {"b": Pair(x, rate), "a": x}

    assert step(1, np.float64(0.5)) == {"a": 1, "b": (1, 0.5)}


def test_a_wrapper_is_not_held_to_the_annotations_that_it_copies():
    def loss(w: Vector, power: np.int32) -> Scalar:
        return np.sum(w**power).astype(np.float32)

    assert ft.numpy_computation(ft.grad(loss), "float32[2]", "int32")([1, 2], 2).tolist() == [2, 4]
    squares = ft.numpy_computation(functools.partial(loss, power=2))
    assert str(squares.type_signature) == "(float32[?] -> float32)"


def test_arrays_of_both_kinds_are_arrays():
    assert ft.numpy_computation(lambda x: isinstance(x, ft.Array), "int32")(1)
    assert isinstance(np.ones(2), ft.Array) and not isinstance([1], ft.Array)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier versions evaluate annotations at once")
def test_an_annotation_may_name_what_only_type_checkers_import():
    def double(x: Decimal) -> Decimal:
        return 2 * x

    assert ft.numpy_computation(double, "int32")(2) == 4
