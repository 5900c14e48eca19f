import codecs
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers

ROOT = Path(ft.__file__).parent
EXAMPLES = Path(__file__).parents[3] / "examples" / "configs"


def test_the_demo_reaches_94_percent_and_writes_nothing(compiled_shell):
    before = sorted(Path().iterdir())
    output = compiled_shell.ok("run")
    assert "@CLIENTS" in output and "->" in output and "round 30/30" in output
    assert max(map(len, output.splitlines())) <= 120
    assert float(re.fullmatch(r"Held-out accuracy: (.*)%", output.splitlines()[-1])[1]) >= 94
    assert sorted(Path().iterdir()) == before
    assert (EXAMPLES / "digits.toml").read_text() == (
        ROOT / "simulation" / "experiments" / "digits.toml"
    ).read_text()


@pytest.mark.parametrize("name", ["adaptive_decay", "scaffold", "niid_bench_iid", "niid_bench_dirichlet"])
def test_the_examples_run(shell, name):
    Path("noise.py").write_text(
        "import numpy as np\n"
        "def images(): return {'x': np.ones((50, 28, 28, 1), 'f'), 'y': np.arange(50) % 10}\n"
    )
    small = ["data={kind='noise:images'}", "client.epochs=1", "partition.num_clients=2"] * name.startswith(
        "niid"
    )
    shell.ok("run", EXAMPLES / f"{name}.toml", "--out", "run", set=["rounds=2", *small])
    rows = shell.rows("run")
    assert len(rows) == 3 and rows[2]["test/loss"] != rows[0]["test/loss"]
    if name == "adaptive_decay":
        assert rows[2]["state/client_work/rule/learning_rate"] == "0.2"
    if small:
        assert sum(x.size for x in safetensors.numpy.load_file("run/weights.safetensors").values()) == 44426


def test_a_config_means_what_the_same_python_does(shell):
    settings = ["seed=3", "client.epochs=2", "sampler.size=2", "client_optimizer.momentum=.9"]
    shell.ok(
        "run",
        "small.toml",
        "--out",
        "run",
        set=[*settings, "server_optimizer={kind='adam', learning_rate=0.01}"],
    )
    simulation = ft.simulation
    train, _ = simulation.load_digits(test_fraction=0.9, seed=3)
    data = simulation.ClientData.from_partition(train, simulation.partition_iid(train["y"], 4, seed=3))
    sampler = simulation.UniformSampler(4, 2, seed=3)
    selection = simulation.ClientSelection(data, sampler, batch_size=20, epochs=2, shuffle=True, seed=3)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ft.learning.from_layers([layers.Dense(10)], selection.element_type, loss, seed=3)
    process = ft.algorithms.build_weighted_fed_avg(
        model, optimizers.build_sgdm(0.1, 0.9), optimizers.build_adam(0.01)
    )
    with ft.LocalExecutor(1):
        expected = process.get_model_weights(simulation.run_training_process(process, selection, 3))
    ft.tree_map(
        np.testing.assert_array_equal, simulation.load_weights("run/weights.safetensors", model), expected
    )


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm={kind='weighted_fed_prox', proximal_strength=1}"],
        ["algorithm=weighted_mime_lite", "client_optimizer.momentum=0.5"],
        ["algorithm={kind='fed_pa', num_epochs=2}"],
        ["algorithm={kind='weighted_fed_avg_with_optimizer_schedule', client_learning_rate_fn='numpy:cos'}"],
        [
            "aggregator={kind='clipping', inner='mean'}",
            "aggregator.clipping_norm={initial_estimate=0.1, target_quantile=0.5, learning_rate=0.2}",
        ],
        ["aggregator={kind='mean', value_sum_factory={kind='top_k', fraction=0.1}}"],
        ["algorithm=unweighted_fed_avg", "aggregator={kind='krum', num_byzantine=0}"],
        ["partition={kind='power_law', num_clients=4}"],
        ["model.layers.0.activation=numpy:tanh"],
    ],
)
def test_each_kind_of_part_is_reached(shell, settings):
    assert shell.ok("run", "small.toml", set=settings)[-60:] != shell.ok("run", "small.toml")[-60:]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ronds=3", r"no key `ronds`\nhint: did you mean 'rounds'"),
        ("clint.epochs=3", "did you mean 'client'"),
        (
            "client_optimizer.learning_rte=1",
            "`client_optimizer.learning_rte`\nhint: did you mean 'learning_rate'",
        ),
        ("model.layers.0.unit=3", "`model.layers.0.unit`\nhint: did you mean 'units'"),
        ("model.layers.0=dense", "did you mean 'Dense'"),
        ("model.layers.1.units=3", "no position in a list of 1"),
        ("model.layers.0.units=0", "model.layers.0: `units` must be at least 1"),
        ("algorithm.kind=weighted_fedavg", "did you mean 'weighted_fed_avg'"),
        ("algorithm=fed_sgd", r"takes no \[client_optimizer\]"),
        ("algorithm=weighted_fed_prox", "needs `proximal_strength`"),
        ("aggregator.clip=1", "`aggregator` needs a `kind`"),
        ("data={kind='csv', path='a.csv', lable='y'}", "did you mean 'label'"),
        ("data=missing_module:f", "cannot import missing_module"),
        ("model=numpy:zeroes", "did you mean 'zeros'"),
        ("data=builtins:object", "`data` must give ClientData"),
        ("client.shuffle=False", "must be true or false"),
        ("client=3", "must be a section"),
        ("rounds=many", "`rounds` must be a number"),
        ("rounds=1.5", "`rounds` must be an integer"),
        ("rounds", "needs a key and a value"),
        ("seed=-1", "at least 0"),
        ("version=2", "configs of version 1"),
        ("test.fraction=0.1", "has its own test part"),
        ("sampler.size=5", "sampler: cannot sample 5"),
        ("privacy.delta=1e-5", "not differentially private"),
        ("early_stopping.patience=0", "early_stopping: `patience` must be"),
    ],
)
def test_a_mistake_is_named_before_anything_is_recorded(shell, setting, message):
    output = shell.fails("run", "small.toml", "--out", "run", set=[setting])
    assert re.search(message, output), output
    assert not list(Path("run").glob("[!.]*"))


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("# Größe" + text).encode("cp1252"),
    ],
)
def test_a_config_as_windows_saves_it(shell, encode):
    Path("other.toml").write_bytes(encode(Path("small.toml").read_text()))
    assert shell.ok("run", "other.toml") == shell.ok("run", "small.toml")


def test_a_file_that_is_missing_or_no_toml(shell):
    assert "cannot read none.toml" in shell.fails("run", "none.toml")
    Path("bad.toml").write_text('[data]\npath = "C:\\Users\\data.csv"\n')
    assert re.search(r"line 2.*\npath = .*\nhint: .*single quotes", shell.fails("run", "bad.toml"))
    Path("empty.toml").touch()
    assert "no [data] section" in shell.fails("run", "empty.toml")


def test_the_users_own_data_model_and_algorithm(shell):
    Path("project").mkdir()
    Path("project/mine.py").write_text(
        "import numpy as np, fedtypes as ft\n"
        "def data(seed, partition):\n"
        "    assert partition == 'all'\n"
        "    x = np.random.default_rng(seed).normal(size=(60, 1)).astype('f')\n"
        "    return ft.simulation.ClientData.from_arrays({'x': x, 'y': 3 * x}, np.arange(60) % 3)\n"
        "def line(input_type, start):\n"
        "    forward = lambda weights, batch, **_: batch['x'] * weights.trainable['slope']\n"
        "    loss = ft.learning.losses.MeanSquaredError()\n"
        "    return ft.learning.Model({'slope': np.float32(start)}, input_type, forward, loss)\n"
        "def algorithm(model, rate):\n"
        "    return ft.algorithms.build_fed_sgd(model, ft.learning.optimizers.build_sgdm(rate))\n"
    )
    Path("project/own.toml").write_text(
        "rounds = 20\ndata = {kind = 'mine:data', partition = 'all'}\n"
        "model = {kind = 'mine:line', start = 1}\n"
        "algorithm = {kind = 'mine:algorithm', rate = 0.3}"
    )
    shell.ok("run", "project/own.toml", "--out", "run")
    (slope,) = safetensors.numpy.load_file("run/weights.safetensors").values()
    assert slope == pytest.approx(3, abs=1e-3)


def write_table(path, rows):
    lines = [f"=site{n % 3};{n},5;{'ab'[n % 2]};{['no', 'yes'][n % 2]}" for n in rows]
    Path(path).write_text("\n".join(["site;size;kind;sick", *lines]))


TABLE = (
    "data={kind='csv', path='train.csv', client_column='site', label='sick', categorical=['kind', 'sick'], "
    "scaling='standard', dtypes={kind='int32'}}"
)


@pytest.fixture
def table(shell):
    pytest.importorskip("pyarrow")
    write_table("train.csv", range(30))
    text = Path("small.toml").read_text()
    Path("small.toml").write_text(re.sub(r"\[partition\][^[]*", "", text))
    return lambda *more, run=shell.ok, out="run": run("run", "small.toml", "--out", out, set=[TABLE, *more])


def test_a_table_is_fitted_on_its_training_part_and_the_schema_is_saved(shell, table):
    write_table("test.csv", range(1000, 1004))
    table("test.path=test.csv")
    schema = ft.simulation.TableSchema.from_json(Path("run/schema.json").read_text())
    assert schema["size"].center == pytest.approx(15) and schema["sick"].vocabulary == ("no", "yes")
    assert shell.rows("run")[0]["test/num_examples"] == "4"
    assert Path("run/clients.csv").read_text().splitlines()[:2] == [
        "client_id,examples,label_0,label_1",
        "'=site0,10,5,5",
    ]
    source = "data={kind='csv', path='train.csv', client_column='site', schema='run/schema.json'}"
    table(source, "test.path=test.csv", out="again")
    assert shell.weights("again") == shell.weights("run")


def test_changed_data_is_refused(shell, table):
    table("test.clients=1")
    write_table("train.csv", range(3, 33))
    assert "the data has changed" in table("test.clients=1", "rounds=4", run=shell.fails)


def test_local_weights_are_used_in_evaluation(shell, table):
    table("algorithm.local_weights=['dense/kernel', 'dense/bias']")  # So the global model never changes.
    test_losses = [float(row["test/loss"]) for row in shell.rows("run")]
    assert test_losses[3] < test_losses[1] < test_losses[0]


def test_a_play_trains_a_recurrent_model(shell, table):
    Path("play.txt").write_text("ANN:\nabababab abababab\n\nBEN:\nbabababa babababa\n\n" * 3)
    embedding = "{kind='Embedding', input_dim=128, output_dim=2}"
    network = f"model.layers=[{embedding}, {{kind='GRU', units=2, return_sequences=true}}, 'Dense']"
    table("data={kind='play', path='play.txt', sequence_length=4}", network, "test.shuffle=false")
    assert float(shell.rows("run")[3]["test/loss"]) < float(shell.rows("run")[0]["test/loss"])


def test_data_without_clients_needs_a_partition(shell, table):
    np.savez("rows.npz", x=np.eye(20, dtype=np.float32), y=np.arange(20) % 2)
    source = "data={kind='npz', path='rows.npz'}"
    assert "nothing divides the data" in table(source, run=shell.fails)
    table(source, "partition={kind='shards', num_clients=2}", "test.fraction=0.5")
    assert [shell.rows("run")[1][name] for name in ("uploads", "train/num_examples")] == ["2", "10"]


def test_noise_is_calibrated_to_a_target_and_then_the_rounds_are_fixed(shell):
    pytest.importorskip("dp_accounting")
    command, settings = ("run", EXAMPLES / "private.toml", "--out", "run"), ["partition.num_clients=20"]
    said = shell.ok(*command, set=[*settings, "rounds=3"])
    assert "Not covered: train/loss" in said and "clients.csv" in said
    assert 7.9 < float(shell.rows("run")[3]["privacy/epsilon"]) <= 8
    assert "calibrated" in shell.fails(*command, set=[*settings, "rounds=4"])


def without_new_keys(now, then):
    """A maker may have gained keywords, whose defaults are written out too."""
    if isinstance(then, dict):
        return {key: without_new_keys(now[key], value) for key, value in then.items()}
    return (
        [without_new_keys(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now
    )


def test_the_stored_config_of_version_1_keeps_its_meaning(shell):
    stored = Path(__file__).parent / "stored"
    shell.ok("run", stored / "config.toml", "--out", "run")
    resolved = tomllib.loads((stored / "resolved.toml").read_text())
    written = tomllib.loads(Path("run/config.toml").read_text())
    assert without_new_keys(written, resolved) == resolved
    assert json.loads(Path("run/run.json").read_text())["config"] == written
    assert "Resumed" in shell.ok("run", stored / "resolved.toml", "--out", "run")
