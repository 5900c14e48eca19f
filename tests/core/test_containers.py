import collections
import dataclasses
import gc
import types
import weakref

import attrs
import numpy as np
import pytest

import fedtypes as ft


@attrs.frozen
class Validated:
    a: int = attrs.field(validator=attrs.validators.instance_of(int | type))
    _b: object


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    a: object
    b: object


Pair = collections.namedtuple("Pair", "a b")
CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    lambda a, b: {"a": a, "b": b},
    lambda a, b: collections.OrderedDict(a=a, b=b),
    lambda a, b: collections.defaultdict(list, a=a, b=b),
    lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    lambda a, b: Slotted(a=a, b=b),
    Pair,
    Validated,
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_a_struct_comes_back_as_the_class_that_went_in(make, backend):
    def double(struct):
        assert type(struct) is type(make(0, 0))
        return ft.tree_map(lambda x: 2 * x, struct)

    declared = make(np.int32, [np.int32])
    at_clients = ft.federated_computation(lambda x: ft.federated_map(double, x), ft.type_at_clients(declared))
    value, expected = make(1, [2]), make(2, [4])
    results = ft.numpy_computation(double, declared)(value), ft.numpy_computation(double)(value)
    for result in (*results, *at_clients([value]), double(value)):
        assert type(result) is type(expected) and result == expected


def test_a_struct_without_a_class_is_read_in_every_way():
    struct = ft.numpy_computation(lambda x: x, "<a=int32,b=int32>")({"b": 2, "a": 1})
    a, b = struct
    assert "a" in struct and "c" not in struct
    assert (a, b) == (struct.a, struct["b"]) == (struct[0], struct[-1]) == (1, 2)
    assert struct == {"a": 1, "b": 2} and struct != {"a": 1, "c": 2} and struct[1:] == {"b": 2}


def test_none_is_an_empty_field():
    assert ft.numpy_computation(lambda x: x, {"a": np.int32, "b": None})({"a": 1, "b": None}) == {
        "a": 1,
        "b": None,
    }


def test_tree_map_matches_dicts_by_key():
    assert ft.tree_map(max, {"a": 1, "b": [4]}, {"b": (3,), "a": 2}) == {"a": 2, "b": [4]}
    with pytest.raises(TypeError, match="differ at b: a list of 1 items and a list of 2 items"):
        ft.tree_map(max, {"b": [4]}, {"b": [3, 5]})
    with pytest.raises(TypeError, match="must be strings"):
        ft.tree_leaves({0: 1})


def test_tree_map_builds_a_value_from_a_type():
    type_ = ft.to_type(Pair("float32[2]", {"c": np.int32}))
    assert ft.tree_map(lambda leaf: leaf.shape, type_) == Pair((2,), {"c": ()})
    assert list(map(str, ft.tree_leaves(type_))) == ["float32[2]", "int32"]


@pytest.mark.parametrize("make", CONTAINERS[2:])
def test_update_struct_copies(make):
    struct = make(1, 2)
    updated = ft.update_struct(struct, a=3)
    assert type(updated) is type(struct) and (struct, updated) == (make(1, 2), make(3, 2))
    with pytest.raises(TypeError, match="no field 'c'"):
        ft.update_struct(struct, c=3)


def test_type_from_tensors():
    value = {"x": np.ones((2, 3)), "rest": (1, 2.0, True, "text", np.uint8(1), ft.Dataset.range(1))}
    assert str(ft.type_from_tensors(value)) == "<x=float64[2,3],rest=<int32,float32,bool,str,uint8,int64*>>"
    with pytest.raises(TypeError, match="a set has no type"):
        ft.type_from_tensors({1})


def test_tree_map_keeps_nothing_alive():
    array = np.zeros(3)
    watch = weakref.ref(array)
    gc.disable()
    try:
        ft.tree_map(array.__add__, {"a": [1.0]})
        del array
        assert watch() is None
    finally:
        gc.enable()
