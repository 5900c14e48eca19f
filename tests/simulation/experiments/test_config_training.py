"""The keys that change how clients train, on a problem whose steps can be worked by hand."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedtypes as ft
from fedtypes.simulation import run_experiment


def two_towns():
    """The loss is (w - 1)² in lima and (w - 3)² in oslo, so a step at the rate r goes 2r of the way."""
    rows = {"x": np.ones((2, 1), np.float32), "y": np.float32([[1], [3]])}
    data = ft.simulation.ClientData.from_arrays(rows, ["lima", "oslo"])
    return data, data


def epochs_of(client_id):
    return len(client_id) - 2


CONFIG = {
    "rounds": 1,
    "backend": "numpy",
    "data": {"kind": two_towns},
    "client_optimizer": {"learning_rate": 0.25},
    "model": {
        "layers": [{"kind": "Dense", "units": 1, "use_bias": False, "kernel_initializer": "zeros"}],
        "loss": "MeanSquaredError",
    },
}
SCHEDULE = "algorithm.client_learning_rate_fn"


@pytest.fixture
def weight(tmp_path):
    def train(overrides):
        (run,) = run_experiment(CONFIG, tmp_path, overrides=overrides)
        assert run_experiment(tmp_path / "config.toml", tmp_path)[0].final == run.final
        return load_file(tmp_path / "weights.safetensors")["dense/kernel"].item()

    return train


@pytest.mark.parametrize(
    ("epochs", "expected"),
    [
        ({"values": {"oslo": 2}, "default": 1}, (0.5 + 2.25) / 2),
        ({"values": [2, 7], "shares": [1, 0]}, 1.5),
        (epochs_of, 1.5),
        (3, 1.75),
    ],
)
def test_each_client_has_its_own_epochs(weight, epochs, expected):
    assert weight({"client.settings.epochs": epochs}) == expected


@pytest.mark.parametrize("algorithm", ["semi_sync", {"kind": "decentralized_sgd", "topology": "complete"}])
def test_settings_reach_the_other_kinds_of_run(weight, algorithm):
    assert weight({"algorithm": algorithm, "client.settings.epochs": 2}) == 1.5


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({"kind": "step", "step_size": 1, "factor": 0.5}, [0.25, 0.125, 0.0625]),
        ({"kind": "cosine", "decay_steps": 2}, [0.25, 0.125, 0]),
        ({"kind": "warmup", "warmup_steps": 2}, [0.125, 0.25, 0.25]),
        (
            {"kind": "warmup", "warmup_steps": 1, "schedule": {"kind": "step", "step_size": 1}},
            [0.25, 0.25, 0.025],
        ),
    ],
)
def test_a_schedule_starts_from_the_optimizers_rate(weight, schedule, rates):
    assert weight({"rounds": 3, SCHEDULE: schedule}) == pytest.approx(
        2 - 2 * np.prod(1 - 2 * np.array(rates))
    )


@pytest.mark.parametrize(
    ("keys", "expected"), [({"clip_norm": 1}, 0.25), ({"momentum": 0.5, "nesterov": True}, 1.5)]
)
def test_clipping_and_nesterov_momentum(weight, keys, expected):
    assert weight({f"client_optimizer.{key}": value for key, value in keys.items()}) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("client.settings", 3, "`client.settings` must be a section"),
        ("client.settings.epochs", [1, 2], "`client.settings.epochs` needs `values`"),
        ("client.settings.epochs", {"values": [1], "share": [1]}, "no key `client.settings.epochs.share`"),
        ("client.settings.epochs", {"values": [1], "shares": [0.5]}, "client.settings.epochs: the shares"),
        (
            "client.settings.epochs",
            {"values": {"olso": 1}},
            "client: the setting 'epochs': there is no client",
        ),
        ("client.settings.epochs", 1.5, "client: the setting 'epochs'"),
        ("client.drop_remainder", "no", "client: `drop_remainder`"),
        ("algorithm.client_settings", {}, "no key `algorithm.client_settings`"),
        (SCHEDULE, 0.1, "client_learning_rate_fn"),
        (SCHEDULE, "cosin", "did you mean 'cosine'"),
        (SCHEDULE, {"kind": "cosine"}, f"`{SCHEDULE}` of the kind 'cosine' needs `decay_steps`"),
        (SCHEDULE, {"kind": "step", "step_size": 0}, f"{SCHEDULE}: `step_size`"),
        (SCHEDULE, {"kind": "step", "learning_rate": 1}, "`client_optimizer.learning_rate` is 0.25"),
        ("client_optimizer.nesterov", True, "client_optimizer: .*momentum"),
        ("client_optimizer.clip_norm", -1, "client_optimizer: `clip_norm`"),
    ],
)
def test_a_mistake_names_its_key(key, value, message):
    with pytest.raises(ft.FedtypesError, match=message):
        run_experiment(CONFIG, overrides={key: value})


@pytest.mark.parametrize(
    "algorithm", ["local_training", {"kind": "ditto", "proximal_strength": 0.0}], ids=["local", "ditto"]
)
def test_personal_models_are_scored_and_exported(tmp_path, algorithm):
    (run,) = run_experiment(CONFIG, tmp_path, overrides={"algorithm": algorithm})
    personal = {name: x.item() for name, x in load_file(tmp_path / "weights.personal.safetensors").items()}
    assert personal == {"lima/dense/kernel": 0.5, "oslo/dense/kernel": 1.5}
    assert dict(zip(run.client_metrics["client_id"], run.client_metrics["test/loss"])) == {
        "lima": 0.25,
        "oslo": 2.25,
    }
    assert run.final["test/loss"] == 1.25
