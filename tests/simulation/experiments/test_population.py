"""How a config divides its data among clients, and between training and test."""

import csv
from pathlib import Path

import numpy as np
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
