"""Whatever a file holds, loading gives a sound computation or an `ft.FedtypesError`."""

import copy
import hashlib
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedtypes as ft

NAMES = ft.Dataset.from_tensor_slices(["a", "bc"])


@ft.federated_computation("{float32[?]*}@CLIENTS", "float32[?]")
def sample(data, offsets):
    def local(dataset):
        ft.ops.debug_print("{}", offsets)
        total = dataset.reduce(offsets, lambda state, x: state + np.sum(x[1:]))
        return np.sum(total) * 2

    return {
        "mean": ft.federated_mean(ft.federated_map(local, data)),
        "names": NAMES,
        "flag": np.array([True]),
    }


class File:
    """The parts of a saved file, which are written back with a checksum that fits."""

    def __init__(self, path):
        ft.save(sample, path)
        self.path, self.original = path, path.read_bytes()
        self.heading, _, text, self.arrays = self.original.split(b"\n", 3)
        self.description = json.loads(text)

    def load(self, description=None, text=None):
        body = (text or json.dumps(description or self.description).encode()) + b"\n" + self.arrays
        checksum = b"sha256 " + hashlib.sha256(body).hexdigest().encode()
        self.path.write_bytes(b"\n".join([self.heading, checksum, body]))
        return ft.load(self.path)

    def node(self, op):
        return next(
            value for _, _, value in places(self.description) if isinstance(value, list) and value[:1] == [op]
        )


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key, value
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.fixture
def file(tmp_path):
    return File(tmp_path / "sample.ftc")


@settings(max_examples=100)
@given(data=st.data())
def test_any_change_of_bytes_is_noticed(file, data):
    start = data.draw(st.integers(0, len(file.original)))
    stop = start + data.draw(st.sampled_from([0, 1, 7, len(file.original)]))
    content = file.original[:start] + data.draw(st.binary(max_size=8)) + file.original[stop:]
    if content != file.original:
        file.path.write_bytes(content)
        with pytest.raises(ft.FedtypesError, match="cannot load"):
            ft.load(file.path)


def test_a_changed_description_is_refused_or_sound(file):
    rng, loaded = random.Random(0), 0
    values = [value for _, _, value in places(file.description)] + [-1, 2**70, 0.5, None, "", "int8", {}]
    for _ in range(600):
        description = copy.deepcopy(file.description)
        parent, key, old = rng.choice(list(places(description)))
        parent[key] = rng.choice(rng.choice([values, [v for v in values if type(v) is type(old)]]))
        try:
            computation = file.load(description)
            loaded += 1
            with ft.LocalExecutor(backend="numpy"):
                computation(([[[1.0, 2.0], []], []], [1.0, 2.0, 3.0]))
        except ft.FedtypesError as error:
            assert error.__cause__ is None  # A client's error must not hide a crash.
    assert 50 < loaded < 500


def test_another_version_is_named(file):
    file.heading = b"fedtypes computation 2"
    with pytest.raises(ValueError, match=r"version 2 of the format.*reads version 1"):
        file.load()


def test_the_declared_type_is_checked(file):
    saved = file.description["type"]
    saved["text"] = saved["text"].replace("mean=float32", "mean=float64")
    with pytest.raises(ft.FedtypesError, match="does not return the declared type"):
        file.load()


@pytest.mark.parametrize(
    ("op", "param", "value", "message"),
    [
        ("federated_map", "placement", "SERVER", "expected a value at SERVER"),
        ("federated_aggregate", "kind", "federated_secret", "no aggregation"),
        ("federated_aggregate", "clients", False, "whole cohort"),
        ("reduce", "axes", [-1], "out of range"),
        ("reduce", "axes", [False], "expected int"),
        ("slice", "shape", [[[1, 9]]], "refers to number 9"),
        ("slice", "shape", [[[1, 0], [1]]] * 11, "terms in a shape"),
        ("debug_print", "template", "{0.__class__}", "plain numbered fields"),
        ("constant", "value", {"dtype": "float32", "shape": [2**20], "offset": 0}, "outside the file"),
        ("constant", "value", {"dtype": "object", "shape": [], "offset": 0}, "not a dtype"),
        ("sequence_constant", "type", "<int32>*", "does not have its declared type"),
    ],
)
def test_a_param_that_tracing_could_not_make_is_refused(file, op, param, value, message):
    file.node(op)[2][param] = value
    with pytest.raises(ft.FedtypesError, match=message):
        file.load()


def test_an_element_cannot_claim_the_size_of_another_array(file):
    state, _ = params = file.node("sequence_reduce")[2]["body"]["params"]
    params[1] = state
    body = file.node("sequence_reduce")[2]["body"]
    body["nodes"], body["outputs"] = [], [1]
    with pytest.raises(ft.FedtypesError, match="claims a size"):
        file.load()


@pytest.mark.parametrize(("op", "message"), [("opaque", "no op 'opaque'"), ("identity", "a placed value")])
def test_an_op_out_of_its_place_is_refused(file, op, message):
    file.description["graph"]["nodes"].insert(0, [op, [0], {}, None])
    with pytest.raises(ft.FedtypesError, match=message):
        file.load()


def test_nesting_and_size_are_limited(file, monkeypatch):
    graph = {"params": [], "nodes": [], "outputs": []}
    for _ in range(40):
        graph = {**graph, "nodes": [["while_loop", [], {"body": graph}, None]]}
    with pytest.raises(ft.FedtypesError, match="at most 32 levels"):
        file.load({**file.description, "graph": graph})
    with pytest.raises(ft.FedtypesError, match="malformed"):
        file.load(text=b"[" * 100_000)
    for limit, message in (
        ("reader.MAX_NODES", "at most 5 nodes"),
        ("files.MAX_FILE_BYTES", "at most 5 bytes"),
    ):
        monkeypatch.setattr(f"fedtypes.core.saving.{limit}", 5)
        with pytest.raises(ft.FedtypesError, match=message):
            file.load()


def test_loading_imports_nothing(file, tmp_path, monkeypatch):
    (tmp_path / "tripwire.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    file.description["type"]["containers"][-1] = ["class", "tripwire", "Result"]
    assert file.load().type_signature == sample.type_signature
