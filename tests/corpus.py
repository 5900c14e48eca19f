"""Reads the cases recorded from TensorFlow Federated. `conformance/FORMAT.md` describes them."""

import json
from pathlib import Path

import pytest

import fedtypes as ft


def cases(name, keep=lambda case: True):
    """The cases of one file, as parameters of a test."""
    lines = (Path(__file__).parent / "conformance" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines) if keep(case)]


def to_type(spec):
    if spec is None:
        return None
    if "tensor" in spec:
        return ft.TensorType(spec["tensor"], spec["shape"])
    if "struct" in spec:
        return ft.StructType([(name, to_type(field)) for name, field in spec["struct"]])
    if "sequence" in spec:
        return ft.SequenceType(to_type(spec["sequence"]))
    if "federated" in spec:
        return ft.FederatedType(to_type(spec["federated"]), getattr(ft, spec["placement"]), spec["all_equal"])
    return ft.FunctionType(*map(to_type, spec["function"]))
