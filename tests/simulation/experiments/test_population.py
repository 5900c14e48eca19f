"""How a config divides its data among clients, and between training and test."""

import csv
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedtypes as ft

RUN = ("run", "small.toml", "--out", "run")


def training_sizes():
    with Path("run/clients.csv").open(newline="") as file:
        return [int(row["examples"]) for row in csv.DictReader(file)]


def count_tested(shell):
    return int(float(shell.rows("run")[-1]["test/num_examples"]))


def test_per_client_joins_both_parts_then_partitions_then_holds_out(shell):
    shell.ok(*RUN, set=["rounds=1", "test={per_client=true, fraction=0.25}", "partition.kind='dirichlet'"])
    labels = np.concatenate([part["y"] for part in ft.simulation.load_digits(test_fraction=0.9)])
    whole = [len(part) for part in ft.simulation.partition_dirichlet(labels, 4)]
    np.testing.assert_allclose(training_sizes(), np.multiply(whole, 0.75), atol=1)
    assert sum(training_sizes()) + count_tested(shell) == 1797


def test_personal_weights_on_a_partition_are_tested_on_their_own_clients_labels(shell):
    personal = ["algorithm.local_weights=['dense/kernel', 'dense/bias']", "rounds=1"]
    shell.ok(*RUN, set=[*personal, "partition={kind='by_labels', num_clients=10, labels_per_client=1}"])
    assert float(shell.rows("run")[-1]["test/accuracy"]) == 1
    said = shell.fails("run", "small.toml", set=[*personal, "test.per_client=false"])
    assert "test.per_client = true" in said


def test_a_table_is_scaled_by_the_rows_that_stay_for_training(shell):
    Path("rows.csv").write_text("v,y\n" + "".join(f"{v}.0,{v % 2}\n" for v in (1, 4, 900, 7, 8, 901)))
    data = "data={kind='csv', path='rows.csv', label='y', scaling='standard'}"
    test = "test={per_client=true, fraction=0.33, shuffle=false}"
    shell.ok(*RUN, set=["rounds=1", data, test, "partition={kind='by_sizes', sizes=[3, 3]}"])
    assert ft.simulation.TableSchema.from_json(Path("run/schema.json").read_text())["v"].center == 5


def test_a_trial_run_has_all_clients_and_classes_and_few_examples(shell):
    shell.ok(*RUN, set=["rounds=1", "max_examples=4"])
    assert (training_sizes(), count_tested(shell)) == ([1, 1, 1, 1], 4)
    assert load_file("run/weights.safetensors")["dense/bias"].shape == (10,)
    assert "max_examples: 3 examples are too few" in shell.fails("run", "small.toml", set=["max_examples=3"])


@pytest.fixture
def cifar(shell):
    """Gives the loss before any training, and the weights after a round, on six random images."""
    for i, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        Path(f"{name}.bin").write_bytes(bytes([i % 2]) + np.random.default_rng(i).bytes(3072))

    def run(out, *settings):
        data = ["data={kind='cifar10', path='.'}", "model.layers=['Flatten', 'Dense']", "rounds=1"]
        shell.ok("run", "small.toml", "--out", out, set=[*data, *settings])
        return float(shell.rows(out)[0]["test/loss"]), shell.weights(out)

    return run


def test_bytes_reach_a_configs_model_from_0_to_1_and_are_scaled_once(cifar):
    loss, weights = cifar("plain", "client_optimizer.learning_rate=0.0")
    kernel = load_file("plain/weights.safetensors")["dense/kernel"]
    logits = ft.simulation.load_cifar10(".")[1]["x"].ravel() / 255 @ kernel
    assert loss == pytest.approx(np.logaddexp(*logits) - logits[1], rel=1e-4)
    own = f"preprocessing.layers=[{{kind='Rescaling', scale={1 / 255}}}]"
    assert cifar("own", own, "client_optimizer.learning_rate=0.0") == (loss, weights)


def test_a_configs_augmentation_changes_training_alone(cifar):
    layers = "[{kind='ZeroPadding2D', padding=4}, {kind='RandomCrop', height=32, width=32}, 'RandomFlip']"
    plain, augmented = cifar("plain"), cifar("augmented", f"preprocessing.layers={layers}")
    assert plain[0] == augmented[0] and plain[1] != augmented[1]


def test_a_second_image_folder_has_the_classes_of_the_first(shell):
    image = pytest.importorskip("PIL.Image")
    for name, shade in {"a/cat/1": 0, "a/cat/2": 0, "a/dog/1": 255, "a/dog/2": 255, "b/dog/1": 255}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        image.new("L", (2, 2), shade).save(f"{name}.png")
    data = ["data={kind='image_folder', path='a'}", "test.path='b'", "model.layers=['Flatten', 'Dense']"]
    shell.ok(*RUN, set=[*data, "client_optimizer.learning_rate=3.0"])
    assert float(shell.rows("run")[-1]["test/accuracy"]) == 1
