import asyncio
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedtypes as ft


def subtract(a, b):
    """The difference."""
    return a - b


@pytest.mark.parametrize(
    ("computation", "signature"),
    [
        (ft.numpy_computation(subtract, np.int32, "int32"), "(<a=int32,b=int32> -> int32)"),
        (ft.numpy_computation((np.int32, np.int32))(subtract), "(<a=int32,b=int32> -> int32)"),
        (ft.numpy_computation(subtract, "<b=int32,a=int32>"), "(<b=int32,a=int32> -> int32)"),
        (ft.numpy_computation(lambda pair: pair[0], "<int32,bool>"), "(<int32,bool> -> int32)"),
        (ft.numpy_computation(lambda *xs: xs, np.int32, bool), "(<int32,bool> -> <int32,bool>)"),
        (ft.numpy_computation(lambda x, rate=2: x * rate, np.float32), "(float32 -> float32)"),
        (ft.numpy_computation(functools.partial(subtract, b=1), np.int8), "(int8 -> int8)"),
        (ft.numpy_computation(lambda: (1, 2.0, "a", True)), "( -> <int32,float32,str,bool>)"),
        (ft.numpy_computation(returns="float64[?]")(lambda: [1, 2]), "( -> float64[?])"),
        (ft.numpy_computation(lambda x: x.sum() / x.shape[0], "float32[?]"), "(float32[?] -> float32)"),
        (ft.numpy_computation(lambda x: x.shape[0], "bool[?]"), "(bool[?] -> int32)"),
        (ft.federated_computation(lambda: (), None), "( -> <>)"),
        (
            ft.federated_computation(lambda x: (x, x), "int32@CLIENTS", returns="{<int32,int32>}@CLIENTS"),
            "(int32@CLIENTS -> {<int32,int32>}@CLIENTS)",
        ),
    ],
)
def test_signatures(computation, signature):
    assert str(computation.type_signature) == signature


@pytest.mark.parametrize("types", [(), (np.int32, np.int32), ("<b=int32,a=int32>",)])
def test_arguments_bind_as_in_python_or_as_one_struct(types):
    f = ft.numpy_computation(subtract, *types)
    assert (f.__name__, f.__doc__) == ("subtract", "The difference.")
    assert f(b=2, a=7) == f({"b": 2, "a": 7}) == ft.numpy_computation(lambda: f(b=2, a=7))() == 5
    if len(types) != 1:
        assert f(7, 2) == f(7, b=2) == f((7, 2)) == 5


def test_one_parameter_takes_a_struct_whole_or_by_its_fields():
    f = ft.numpy_computation(lambda pair: pair.a - pair.b, "<a=int32,b=int32>")
    assert f((7, 2)) == f(pair=(7, 2)) == f(7, 2) == f(b=2, a=7) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(), r"lacks \['a', 'b'\]"),
        (lambda f: f(1), r"lacks \['b'\]"),
        (lambda f: f(1, 2, 3), "gets 3"),
        (lambda f: f(1, a=2), "gets `a` twice"),
        (lambda f: f(1, c=2), "none named `c`"),
        (lambda f: ft.numpy_computation(lambda: 1)(2), "takes no arguments"),
        (lambda f: ft.numpy_computation(subtract)(1), "takes 2 arguments, and gets 1"),
        (lambda f: ft.numpy_computation(subtract).type_signature, "polymorphic"),
        (lambda f: ft.numpy_computation(subtract, "<b=int32,c=int32>"), "`b` would go to the parameter `a`"),
        (lambda f: ft.numpy_computation(lambda x, *, y: x, np.int32), "keyword-only"),
        (lambda f: ft.numpy_computation(np.int32)(3), "expected a function"),
        (lambda f: ft.numpy_computation(lambda: f), "found the computation"),
        (
            lambda f: ft.python_computation(f, f.type_signature, returns=bool),
            "cannot take or return a function",
        ),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(TypeError, match=message) as caught:
        call(ft.numpy_computation(subtract, np.int32, np.int32))
    assert isinstance(caught.value, ft.FedtypesError)


def test_a_polymorphic_computation_is_traced_once_for_each_identical_type():
    traced = []

    @ft.numpy_computation
    def identity(x):
        traced.append(str(ft.type_from_tensors(x)))
        return x

    for value in (1, 2, np.int32(3), 1.0, (1,), [1], (2,)):
        assert identity(value) == value
    ft.numpy_computation(lambda x: identity(x), np.float32)
    assert traced == ["int32", "float32", "<int32>", "<int32>"]


def test_a_polymorphic_computation_takes_placed_values_and_datasets(backend):
    total = ft.numpy_computation(lambda data: data.reduce(np.int64(0), lambda a, b: a + b))
    grand_total = ft.federated_computation(lambda data: ft.federated_sum(ft.federated_map(total, data)))
    assert total(ft.Dataset.range(4)) == 6
    assert ft.federated_computation(lambda x: grand_total(x), "{int64*}@CLIENTS")([[1, 2], [], [4]]) == 7


def test_closures_read_the_values_of_each_call(backend):
    @ft.federated_computation(np.float32, "{float32}@CLIENTS")
    def scaled(scale, values):
        times = ft.numpy_computation(lambda x: x * scale)
        twice = ft.numpy_computation(lambda x: times(times(x)), np.float32)
        return ft.federated_map(twice, values)

    @ft.federated_computation("{float32}@CLIENTS")
    def both(values):
        return scaled(2, values), scaled(3, values)

    assert both([1, 2]) == ([4, 8], [9, 18])


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.shape[0]])
def test_a_closure_cannot_outlive_its_function(read):
    kept = []

    @ft.numpy_computation("float32[?]")
    def outer(x):
        kept.append(ft.numpy_computation(lambda: read(x)))
        return x

    for call in (kept[0], lambda: ft.numpy_computation(lambda: kept[0]())()):
        with pytest.raises(TypeError, match="FT009"):
            call()


def test_a_leaked_value_is_no_argument():
    kept = []
    identity = ft.numpy_computation(lambda x: kept.append(x) or x, np.float32)
    with pytest.raises(TypeError, match="FT009"):
        identity(kept[0])


def test_a_nested_call_has_the_declared_type(backend):
    double = ft.numpy_computation(lambda x: 2 * x, "float32[?]")
    outer = ft.federated_computation(lambda x: double(x), "float32[3]")
    assert str(outer.type_signature) == "(float32[3] -> float32[?])"
    np.testing.assert_array_equal(outer([1, 2, 3]), [2, 4, 6])


def test_nested_calls_convert_constants_and_bind_traced_dicts_by_key(backend):
    @ft.numpy_computation({"x": np.float32, "y": np.float32}, "<x=float32,y=float32>*")
    def total(first, data):
        return data.reduce(first["x"] - first["y"], lambda total, row: total + row.x - row.y)

    constant = ft.Dataset.from_tensor_slices({"y": np.ones(2), "x": np.zeros(2)})

    @ft.numpy_computation(np.float32, ft.SequenceType({"y": np.float32, "x": np.float32}))
    def outer(x, data):
        return [total({"y": 1, "x": x}, each) for each in (data, constant, [{"x": 5, "y": 1}])]

    assert outer(10, [{"x": 3, "y": 1}]) == [11, 7, 13]


def test_augmented_assignment_rebinds():
    @ft.numpy_computation("float32[1]")
    def step(w):
        before = w
        w -= 1
        return before, w

    assert step([3]) == ([3], [2])


def test_strings_and_booleans(backend):
    @ft.federated_computation("{<word=str,flags=bool[?]>}@CLIENTS")
    def mark(rows):
        return ft.federated_map(lambda word, flags: (np.where(word == "é", "yes", word), ~flags), rows)

    found = mark([("é", [True]), (b"longer", [])])
    assert [(word, flags.tolist()) for word, flags in found] == [("yes", [False]), ("longer", [])]
    assert isinstance(found[0][0], str)


def test_a_computation_takes_a_computation(backend):
    @ft.federated_computation("(int32 -> int32)", "{int32}@CLIENTS")
    def twice(f, values):
        return ft.federated_map(f, ft.federated_map(f, values))

    assert str(twice.type_signature) == "(<f=(int32 -> int32),values={int32}@CLIENTS> -> {int32}@CLIENTS)"
    assert twice(ft.numpy_computation(lambda x: x * 3, np.int32), [1, 2]) == [9, 18]
    outer = ft.federated_computation(
        lambda n, x: twice(values=x, f=lambda v: v + n), np.int32, "{int32}@CLIENTS"
    )
    assert outer(10, [1]) == [21]
    with pytest.raises(TypeError, match="result: expected int32, found bool"):
        twice(ft.numpy_computation(lambda x: x > 0, np.int32), [1])
    with pytest.raises(TypeError, match=r"f: expected \(int32 -> int32\), found an int"):
        twice(1, [1])


def test_a_function_parameter_is_checked_when_it_is_defined():
    aggregate = "({int32}@CLIENTS -> int32@SERVER)"
    apply = ft.federated_computation(lambda f, x: f(x), aggregate, "{int32}@CLIENTS")
    assert apply(ft.federated_max, [1, 5]) == 5
    with pytest.raises(TypeError, match="expected int32, found float32"):
        ft.federated_computation(lambda f, x: f(x), aggregate, "{float32}@CLIENTS")


def test_nesting_has_a_limit():
    def nest(inner):
        return ft.numpy_computation(lambda x: ft.ops.cond(x > 0, lambda: inner(x), lambda: x), np.int32)

    deepest = functools.reduce(lambda f, _: nest(f), range(32), lambda x: x + 1)
    with ft.LocalExecutor(backend="numpy"):
        assert deepest(1) == 2
    with pytest.raises(TypeError, match="nest at most 32 deep"):
        nest(deepest)


def test_endless_recursion_is_an_error_of_ours():
    forever = ft.numpy_computation(lambda x: forever(x + 1))
    with pytest.raises(TypeError, match="FT012"):
        forever(1)


def test_calls_work_in_an_event_loop_and_from_threads(backend):
    shift = ft.numpy_computation(subtract)

    def define_and_call(n):
        return ft.numpy_computation(lambda x: shift(x, n), np.int32)(100)

    async def inside_loop():
        return define_and_call(1)

    assert asyncio.run(inside_loop()) == 99
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(define_and_call, range(16))) == [100 - n for n in range(16)]


def test_a_call_without_client_arguments_needs_num_clients():
    ones = ft.federated_computation(lambda: ft.federated_sum(ft.federated_value(1, ft.CLIENTS)))
    with pytest.raises(ValueError, match="num_clients"):
        ones()
    with ft.LocalExecutor(num_clients=3):
        with ft.LocalExecutor(num_clients=5):
            assert ones() == 5
        assert ones() == 3


@pytest.mark.parametrize("opaque", [ft.python_computation, ft.numba_computation])
def test_opaque_code_runs_in_a_loop_and_changes_no_input(opaque, backend):
    @opaque("float32[2]", np.float32, returns="float32[2]")
    def step(state, x):
        for i in range(len(state)):
            if x > i:
                state[i] += x
        return state

    @ft.federated_computation("float32[2]", "{float32*}@CLIENTS")
    def run(first, data):
        return ft.federated_map(lambda own: own.reduce(first, step), data)

    first = np.zeros(2, np.float32)
    np.testing.assert_array_equal(run(first, [[1, 2], [3]]), [[3, 2], [3, 3]])
    assert not first.any()


@pytest.mark.parametrize("opaque", [ft.python_computation, ft.numba_computation])
def test_an_opaque_result_is_checked(opaque, backend):
    head = opaque(lambda x, n: x[:n], "float32[3]", np.int32, returns="float32[2]")
    np.testing.assert_array_equal(head([1, 2, 3], 2), [1, 2])
    with pytest.raises(ft.FedtypesError, match=r"float32\[2\]"):
        head([1, 2, 3], 1)


@pytest.mark.parametrize("opaque", [ft.python_computation, ft.numba_computation])
def test_opaque_code_cannot_read_out_of_bounds(opaque, backend):
    read = opaque(lambda x, i: x[i], "float32[3]", np.int32, returns=np.float32)
    run = ft.federated_computation(lambda x: ft.federated_map(read, x), "{<float32[3],int32>}@CLIENTS")
    with pytest.raises(ft.FedtypesError, match="client 1"):
        run([([1, 2, 3], 2), ([1, 2, 3], 3)])


def test_python_code_takes_and_returns_datasets_and_runs_at_each_call(backend):
    calls = itertools.count()

    @ft.python_computation("str*", returns={"words": "str*", "call": np.int32})
    def split(lines):
        return {"call": next(calls), "words": [word for line in lines for word in line.split()]}

    assert list(split(["a b", "c"])["words"]) == ["a", "b", "c"]
    assert split([])["call"] == 1


@pytest.mark.quotes_source
def test_a_clients_error_has_its_position_and_traceback(backend):
    @ft.python_computation(np.int32, returns=np.float32)
    def invert(x):
        return 1 / int(x)

    run = ft.federated_computation(
        lambda x: ft.federated_mean(ft.federated_map(invert, x)), "{int32}@CLIENTS"
    )
    with pytest.raises(ft.FedtypesError, match=r"(?s)client 2: ZeroDivisionError.*return 1 / int") as caught:
        run([1, 2, 0])
    assert caught.value.__cause__.__traceback__ is not None
    assert run([1, 2]) == 0.75


def test_a_struct_without_a_class_equals_a_dict_in_any_order():
    result = ft.numpy_computation(lambda x: x, "<a=int32,b=int32>")((1, 2))
    assert result == {"b": 2, "a": 1}
    assert result != {"b": 1, "a": 2}
    assert result != {"a": 1}


def test_a_placed_struct_is_sliced():
    @ft.federated_computation("{<a=int32,b=<int32,int32>,c=float32>}@CLIENTS")
    def ends(value):
        assert "b" in value and "z" not in value
        return value[::-2], value[1:2]

    assert str(ends.type_signature.result) == "<{<c=float32,a=int32>}@CLIENTS,{<b=<int32,int32>>}@CLIENTS>"
    assert ends([(1, (2, 3), 4.0)]) == ([{"c": 4.0, "a": 1}], [{"b": (2, 3)}])


def test_reading_a_field_of_a_placed_struct_builds_no_other(monkeypatch):
    built, build = [], ft.FederatedType.__init__

    def read(value):
        monkeypatch.setattr(ft.FederatedType, "__init__", lambda *a, **k: built.append(build(*a, **k)))
        field = value["w7"]
        monkeypatch.undo()
        return field

    ft.federated_computation(read, ft.type_at_server({f"w{i}": np.float32 for i in range(50)}))
    assert len(built) == 1


MEAN = ft.federated_computation(lambda x: ft.federated_mean(x), "{float32}@CLIENTS")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ft.federated_map(MEAN, x.a), "needs a function of unplaced values"),
        (lambda x: ft.federated_eval(lambda y: y, ft.SERVER), "must take no arguments"),
        (lambda x: ft.Dataset.range(2).reduce(0, lambda state: state), "must take two arguments"),
        (lambda x: ft.update_struct(x, a=x.a), r"(?s)<a=float32>}@CLIENTS.*`federated_map`"),
        (lambda x: ~x.a & x.a, "is placed"),
        (lambda x: x.__setitem__("a", x.a), "is placed"),
        (lambda x: ft.numpy_computation(lambda a, b=1, c=2: a)(0, c=3), r"lacks \['b'\]"),
    ],
)
def test_a_misused_function_or_placed_value_is_explained(mistake, message):
    with pytest.raises(ft.FedtypesError, match=message):
        ft.federated_computation(mistake, "{<a=float32>}@CLIENTS")


@pytest.mark.quotes_source
def test_an_index_outside_an_array_in_a_numba_function_is_our_error_and_pythons():
    pick = ft.numba_computation(lambda x, i: x[i], "float32[?]", "int32", returns="float32")
    with ft.LocalExecutor(backend="numpy"), pytest.raises(IndexError, match=r"FT102.*index 9") as raised:
        pick([1.0], 9)
    assert isinstance(raised.value, ft.FedtypesError)
    assert "x[i]" in str(raised.value)


@pytest.mark.parametrize("types", [(), ("int32",)])
def test_a_parameter_may_be_named_self(types):
    assert ft.numpy_computation(lambda self: self, *types)(self=3) == 3


def test_a_ufunc_takes_its_operands_from_a_struct():
    add = ft.federated_computation(lambda x: ft.federated_map(np.add, (x, x)), "{int32}@CLIENTS")
    assert add([1, 2]) == [2, 4]
    assert (
        str(ft.numpy_computation(np.add, "int32", "int32").type_signature.parameter) == "<x1=int32,x2=int32>"
    )
