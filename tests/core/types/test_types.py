import collections
import copy
import dataclasses
import pickle

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedtypes as ft
from tests import corpus

DTYPES = ["bool", "str", "int8", "uint16", "int32", "int64", "float16", "float32", "float64"]


def types():
    sizes, names = st.integers(0, 2**63 - 1), st.text(min_size=1, max_size=4)

    def structs(members):
        fields = st.lists(
            st.tuples(st.none() | names, members), max_size=3, unique_by=lambda f: f[0] or id(f)
        )
        return fields.map(ft.StructType)

    shapes = st.none() | st.lists(st.none() | sizes, max_size=2)
    tensors = st.builds(ft.TensorType, st.sampled_from(DTYPES), shapes)
    elements = st.recursive(tensors, structs, max_leaves=3)
    local = st.recursive(elements | elements.map(ft.SequenceType), structs, max_leaves=2)
    placed = local.map(ft.type_at_server) | st.builds(ft.type_at_clients, local, st.booleans())
    return st.recursive(
        local | placed, lambda t: structs(t) | st.builds(ft.FunctionType, st.none() | t, t), max_leaves=3
    )


def loosen(type_, flip, wider=True):
    """A type that is assignable from `type_`, or if not `wider` to it. `flip()` decides each change."""
    match type_:
        case ft.TensorType() if type_.shape is None:
            return ft.TensorType(type_.dtype, None if wider or flip() else [None])
        case ft.TensorType():
            shape = [
                (None if wider else size or 1) if flip() and wider == (size is not None) else size
                for size in type_.shape
            ]
            return ft.TensorType(type_.dtype, None if wider and flip() and flip() else shape)
        case ft.StructType():
            names = [
                (name or f"field{i}" if wider else None) if flip() else name
                for i, (name, _) in enumerate(type_.items())
            ]
            return ft.StructType([(name, loosen(t, flip, wider)) for name, t in zip(names, type_)])
        case ft.SequenceType():
            return ft.SequenceType(loosen(type_.element, flip, wider))
        case ft.FederatedType():
            all_equal = not wider if type_.placement is ft.CLIENTS and flip() else type_.all_equal
            return ft.FederatedType(loosen(type_.member, flip, wider), type_.placement, all_equal)
    parameter = None if type_.parameter is None else loosen(type_.parameter, flip, not wider)
    return ft.FunctionType(parameter, loosen(type_.result, flip, wider))


@pytest.mark.parametrize("case", corpus.cases("types"))
def test_recorded_types(case):
    if not case["valid"]:
        with pytest.raises(TypeError, match="FT001"):
            corpus.to_type(case["type"])
        return
    type_ = corpus.to_type(case["type"])
    assert str(type_) == case["text"]
    assert ft.parse_type(case["text"]) == type_


@pytest.mark.parametrize("case", corpus.cases("relations"))
def test_recorded_relations(case):
    a, b = corpus.to_type(case["a"]), corpus.to_type(case["b"])
    assert a.is_assignable_from(b) == case["assignable"]
    assert a.is_equivalent_to(b) == (a == b) == case["equivalent"]
    for check, holds in ((a.check_assignable_from, "assignable"), (a.check_equivalent_to, "equivalent")):
        if case[holds]:
            check(b)
        else:
            with pytest.raises(ft.FedtypesError, match=r"expected .*, found"):
                check(b)


@given(types())
def test_a_type_reads_back_from_its_text_and_is_assignable_from_that(type_):
    parsed = ft.parse_type(str(type_))
    assert parsed == type_ and hash(parsed) == hash(type_)
    assert type_.is_assignable_from(parsed)
    assert pickle.loads(pickle.dumps(type_)) == copy.deepcopy(type_) == type_


@given(types(), st.randoms(use_true_random=False))
def test_assignability_is_transitive_and_equivalence_is_both_ways(narrow, random):
    middle = loosen(narrow, lambda: random.random() < 0.3)
    wide = loosen(middle, lambda: random.random() < 0.3)
    assert middle.is_assignable_from(narrow) and wide.is_assignable_from(middle)
    assert wide.is_assignable_from(narrow)
    assert narrow.is_assignable_from(wide) == (narrow == wide)


TOKENS = [
    *'<>{}()[],=*@?"\\ -.',
    "->",
    "...",
    "int32",
    "str",
    "x",
    "7",
    "9" * 19,
    "SERVER",
    "CLIENTS",
    "é",
    "٣",
]


@given(types(), st.data())
def test_fuzzed_text_is_a_type_or_a_deliberate_error(type_, data):
    text = str(type_)
    start = data.draw(st.integers(0, len(text)))
    noise = data.draw(st.lists(st.sampled_from(TOKENS), max_size=8).map("".join) | st.text(max_size=8))
    for fuzzed in (noise, text[:start], text[:start] + noise + text[start + data.draw(st.integers(0, 3)) :]):
        try:
            parsed = ft.parse_type(fuzzed)
        except ft.FedtypesError as error:
            assert isinstance(error, TypeError)
        else:
            assert ft.parse_type(str(parsed)) == parsed


def nested(wrap, times, start=np.int32):
    for _ in range(times):
        start = wrap(start)
    return start


def cyclic():
    spec = []
    spec.append(("self", spec))
    return spec


@pytest.mark.parametrize(
    "make",
    [
        lambda: ft.parse_type("<" * 65 + "int32" + ">" * 65),
        lambda: ft.parse_type("(" * 500_000),
        lambda: ft.parse_type("<" + "int32," * 1_000_000 + "int32>"),
        lambda: ft.parse_type(f"int32[{'1,' * 64}1]"),
        lambda: ft.TensorType(np.int32, [2**63]),
        lambda: nested(lambda t: ft.StructType([t]), 65),
        lambda: nested(lambda t: ft.FunctionType(None, t), 65),
        lambda: nested(lambda t: ft.StructType([t, t]), 40),
        lambda: ft.to_type(nested(lambda t: {"a": t}, 5000)),
        lambda: ft.to_type(nested(lambda t: [t, t], 40)),
        lambda: ft.to_type(cyclic()),
        lambda: ft.type_from_tensors(nested(lambda t: [t], 5000, 1.0)),
    ],
)
def test_limits(make):
    with pytest.raises(TypeError, match="FT012"):
        make()


def test_the_deepest_type_works():
    deepest = nested(lambda t: ft.StructType([t]), 64)
    assert ft.parse_type(str(deepest)).is_identical_to(deepest)


@attrs.frozen
class State:
    model: object
    round_num: object


@dataclasses.dataclass
class Plain:
    model: object
    round_num: object


Pair = collections.namedtuple("Pair", "model round_num")


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (float, "float32"),
        (int, "int32"),
        (np.dtype(">f8"), "float64"),
        (np.dtype("U7"), "str"),
        ((np.float32, [None, 3]), "float32[?,3]"),
        (("float32", [3]), "float32[3]"),
        (ft.TensorType(np.float32, None), "float32[...]"),
        (["int32", ("float32[2]", "bool")], "<int32,<float32[2],bool>>"),
        ([("a", np.int32), (None, bool), np.int8], "<a=int32,bool,int8>"),
        ({"dense/kernel:0": "int32*", "a b": {}}, '<dense/kernel:0=int32*,"a b"=<>>'),
        (
            ft.FederatedType(State("float32[2]", np.int32), ft.SERVER),
            "<model=float32[2],round_num=int32>@SERVER",
        ),
        (ft.type_at_clients(np.int32, all_equal=True), "int32@CLIENTS"),
        (" { < a = int32 [ ? ] > * } @ CLIENTS ", "{<a=int32[?]>*}@CLIENTS"),
    ],
)
def test_shorthands(spec, text):
    assert str(ft.to_type(spec)) == text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ft.to_type(None), "None is not a type"),
        (lambda: ft.to_type(np.zeros(3)), "type_from_tensors"),
        (lambda: ft.to_type("flaot32"), "did you mean 'float32'"),
        (lambda: ft.to_type("{int32}"), "expected '@' at column 8"),
        (lambda: ft.TensorType(np.complex64), "not supported"),
        (lambda: ft.TensorType("a,,"), "not a dtype"),
        (lambda: ft.TensorType(np.int32, 3), "not a shape"),
        (lambda: ft.TensorType(np.int32, [-1]), "write None"),
        (lambda: ft.StructType([("a", np.int32), ("a", np.int32)]), "two fields named 'a'"),
        (lambda: ft.TensorType(ft.parse_type("int32[2]")), "not a dtype"),
        (lambda: ft.StructType([np.int32], "tuple"), "must be a class"),
        (lambda: ft.StructType(np.int32), "list of fields"),
        (lambda: ft.FederatedType(np.int32, "SERVER"), "use ft.SERVER"),
        (lambda: ft.type_at_server("int32@SERVER"), "cannot hold placed values"),
        (lambda: ft.SequenceType("int32*"), "must be tensors"),
    ],
)
def test_invalid_types(make, message):
    with pytest.raises(TypeError, match=message) as caught:
        make()
    assert caught.value.code.value == "FT001"


def test_the_class_of_a_struct_matters_to_identity_alone():
    kinds = (State, Plain, Pair, dict)
    first, *others = (ft.type_at_server(kind(model=np.float32, round_num=np.int32)) for kind in kinds)
    first.check_identical_to(ft.type_at_server(State("float32", "int32")))
    assert first.member.python_container is State
    for other in others:
        assert first == other and not first.is_identical_to(other)
        with pytest.raises(TypeError, match="different classes"):
            first.check_identical_to(other)


def test_struct_types_index_and_unpack():
    struct = ft.parse_type("<model=float32,bool>")
    model, flag = struct
    assert struct.model == struct["model"] == struct[0] == model == ft.TensorType(np.float32)
    assert struct[-1] == flag and str(struct[1:]) == "<bool>" and len(struct) == 2 and "model" in struct
    with pytest.raises(AttributeError, match="did you mean 'model'"):
        _ = struct.modle
    with pytest.raises(IndexError):
        struct[2]


def test_a_long_mismatch_is_abridged():
    with pytest.raises(TypeError, match="and 90 more"):
        ft.StructType([np.int32] * 100).check_assignable_from([np.int64] * 100)


def test_fields_keep_their_names_in_every_spelling():
    pair = collections.namedtuple("Pair", "a b")(np.int32, np.float32)
    assert str(ft.StructType(pair)) == "<a=int32,b=float32>"
    assert str(ft.StructType(attrs.make_class("Pair", ["a", "b"])(*pair))) == "<a=int32,b=float32>"
    for text in ("<int32>", "<int32,float32>", "<int32,b=float32>"):
        assert str(ft.to_type(ft.parse_type(text).items())) == text


def test_keywords_have_the_names_that_tff_gives_them():
    scalar = ft.to_type(obj=np.int32)
    assert scalar.is_assignable_from(source_type=ft.type_from_tensors(tensors=1))
    assert ft.type_at_server(type_spec=scalar).member == ft.type_at_clients(type_spec=scalar).member
    doubled = ft.Dataset.range(3).map(map_func=lambda x: 2 * x)
    assert doubled.reduce(initial_state=np.int64(0), reduce_func=np.add) == 6
