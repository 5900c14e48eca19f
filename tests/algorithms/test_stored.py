"""What release 0.1.0 wrote for the programs of `released.py` opens whole, and goes on to the same values."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.saving.types import find_class, write_type
from tests.algorithms import released

STORED = Path(__file__).with_name("stored")
SAVED = sorted(STORED.rglob("*.ftc"))


def expected(name, what):
    return json.loads((STORED / name / "expected.json").read_text())[what]


def assert_close(found, wanted):
    np.testing.assert_allclose(released.numbers(found), wanted, rtol=1e-4, atol=1e-5)


def process_called(name):
    if "torch" in name:
        pytest.importorskip("torch")
    return released.PROCESSES[name]()


def classes_in(type_):
    """The module and the name of each struct's class, as a file would have them today."""
    return [tuple(each[1:]) for each in write_type(type_)["containers"] if isinstance(each, list)]


@pytest.mark.parametrize("path", SAVED, ids=lambda path: str(path.relative_to(STORED)))
def test_a_saved_computation_has_the_classes_of_the_library(path):
    written = re.findall(rb'"(?:class|namedtuple)","fedtypes\.[\w.]+","(\w+)"', path.read_bytes())
    found = classes_in(ft.load(path).type_signature)
    assert written and [name for _, name in found] == [name.decode() for name in written]
    assert set(found) <= set(PATHS)  # A stand-in would be of another module.


@pytest.mark.parametrize("name", [path.parent.name for path in SAVED if path.name == "next.ftc"])
def test_a_saved_round_gives_the_recorded_values(name):
    saved = (ft.load(STORED / name / f"{part}.ftc") for part in ("initialize", "next"))
    assert_close(released.first_round(process_called(name), *saved), expected(name, "first_round"))


@pytest.mark.parametrize("name", released.PROCESSES)
def test_a_checkpoint_resumes(name, tmp_path):
    process, folder = process_called(name), shutil.copytree(STORED / name, tmp_path / name)
    with pytest.raises(ft.FedtypesError, match="there is a checkpoint of round 2"):
        released.train(process, 1, folder)
    assert_close(released.weights_of(released.train(process, 4, folder)), expected(name, "weights_after_4"))


def test_a_weight_file_with_frozen_parameters_opens():
    pytest.importorskip("torch")
    weights = ft.simulation.load_weights(
        STORED / "torch/weights.safetensors", released.partly_frozen_module()
    )
    assert_close(weights, expected("torch", "weights_after_2"))


def test_the_files_of_a_float16_module_are_widened(tmp_path):
    pytest.importorskip("torch")
    folder = shutil.copytree(STORED / "float16_torch", tmp_path / "run")
    stored = ft.simulation.load_weights(folder / "weights.safetensors", released.float16_module())
    for weights in (stored, released.train_in_float16(2, folder)):
        assert weights.trainable[0].dtype == np.float32
        assert released.numbers(weights) == expected("float16_torch", "weights_after_2")
    resumed = released.numbers(released.train_in_float16(4, folder))
    np.testing.assert_allclose(resumed, expected("float16_torch", "weights_after_4"), atol=3e-3)


# Files name these by their modules. One that moves needs an entry in `FORMER_PATHS`, and stays listed here.
STORED_CLASSES = """
algorithms.aggregators.bounding NormClippedAggregationMetrics
algorithms.analytics.histogram Bin
algorithms.analytics.trie_hh Trie
algorithms.asynchronous.servers ServerState
algorithms.baselines.plateau ReduceLROnPlateau
algorithms.baselines.scaffold Control
algorithms.decentralized ObserverState
algorithms.learner Upload
algorithms.rounds.client_work ClientWorkState SteppingState
algorithms.rounds.composition LearningAlgorithmState
algorithms.rounds.local_weights PersonalWeights
algorithms.rounds.parts ClientResult
algorithms.rounds.process LearningProcessOutput StatefulLearningProcessOutput
algorithms.rounds.rules LocalResult
algorithms.rounds.settings ClientInput
algorithms.simple_fedavg BroadcastMessage ClientOutput ClientProgress ServerState
algorithms.templates.composition LearningAlgorithmState
algorithms.templates.parts ClientResult
algorithms.templates.process LearningProcessOutput StatefulLearningProcessOutput
algorithms.topologies Mixing
core.templates.processes MeasuredProcessOutput
learning.labels MeanSums
learning.layers.base LayerOutput
learning.model BatchOutput ForwardOutput
learning.weights ModelWeights
"""
PATHS = [
    (f"fedtypes.{module}", name)
    for module, *names in map(str.split, STORED_CLASSES.strip().splitlines())
    for name in names
]


@pytest.mark.parametrize(("module", "name"), PATHS)
def test_each_path_that_files_have_still_leads_to_its_class(module, name):
    assert getattr(find_class(module, name), "__name__", None) == name


def test_each_class_that_the_builders_write_is_listed():
    things = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "algorithms.py")).values()
    parts = [getattr(thing, part, None) for thing in things for part in ("next", "exchange", "work")]
    signatures = [part.type_signature for part in parts if isinstance(part, ft.Computation)]
    assert len(signatures) > 30
    assert {each for signature in signatures for each in classes_in(signature)} <= set(PATHS)
