import random

import pytest

import fedtypes as ft


def random_type(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return ft.TensorType("float32", [rng.choice([None, 784]) for _ in range(rng.randrange(3))])
    names = [rng.choice([None, f"field_{i}", f"a, {i}>"]) for i in range(rng.randrange(6))]
    return ft.StructType([(name, random_type(rng, depth - 1)) for name in names])


@pytest.mark.parametrize("seed", range(20))
def test_a_folded_type_fits_120_columns_and_parses_back(seed):
    rng = random.Random(seed)
    state, data = ft.type_at_server(random_type(rng, 4)), ft.SequenceType(random_type(rng, 3))
    step = ft.FunctionType({"state": state, "data": ft.type_at_clients(data)}, (state, data))
    for type_ in (state, data, step, ft.FunctionType(None, step), ft.FunctionType(step, state)):
        text = type_.formatted_representation()
        assert ft.parse_type(text) == type_ and max(map(len, text.splitlines())) <= 120
        assert (text == str(type_)) == (len(str(type_)) <= 120)


def test_an_error_folds_long_types():
    wide = ft.to_type({f"layer_{i}": "float32[784,10]" for i in range(100)})
    with pytest.raises(ft.FedtypesError) as caught:
        wide.check_assignable_from("int32")
    lines = str(caught.value).splitlines()
    assert "  layer_1=float32[784,10]," in lines and len(lines) < 30
