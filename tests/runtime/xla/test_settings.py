"""How the back end is chosen and set, and what it gives a GPU."""

import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fedtypes as ft
from fedtypes.cli import main
from fedtypes.learning import optimizers
from fedtypes.runtime.xla import compilation
from tests.runtime.rounds import ROWS, WEIGHTS, datasets, train
from tests.runtime.xla.comparing import assert_on_device, xla
from tests.simulation.experiments.conftest import SMALL


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 999}, "999 devices are asked for"),
        ({"devices": []}, "different devices of one platform"),
        ({"devices": [0, 1]}, "different devices of one platform"),
        ({"devices": jax.local_devices()[:1] * 2}, "different devices of one platform"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"clients_per_step": 0}, "clients_per_step must be an integer of at least 1"),
        ({"client_mesh": ft.Mesh(2)}, "takes none"),
        ({"backend": "numba", "precision": "tf32"}, "need backend='xla'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ft.FedtypesError, match=message):
        ft.LocalExecutor(**{"backend": "xla", **settings})


def test_without_jax_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ft.FedtypesError, match=r"fedtypes\[gpu\]"):
        ft.LocalExecutor(backend="xla")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without an accelerator")
def test_it_warns_if_it_finds_no_accelerator():
    with pytest.warns(UserWarning, match="no accelerator"):
        executor = ft.LocalExecutor(1, backend="xla")
    assert executor.devices == 1 and executor.hardware.startswith("1 × cpu")


def test_the_environment_chooses_the_default_executor(monkeypatch):
    monkeypatch.setenv("FEDTYPES_BACKEND", "xla")
    with ft.profile() as profile:
        train(WEIGHTS, 0.1, datasets(37))
    assert "one XLA program for the clients in lockstep" in profile.by_kernel
    monkeypatch.setenv("FEDTYPES_BACKEND", "cuda")
    with pytest.raises(ft.FedtypesError, match="FEDTYPES_BACKEND must be"):
        train(WEIGHTS, 0.1, [])


def test_a_run_says_its_hardware_and_resumes_on_another_back_end(tmp_path, capsys):
    config = tmp_path / "small.toml"
    config.write_text(f'backend = "xla"\n{SMALL}')
    command = ["run", str(config), "--out", str(tmp_path / "run"), "--devices", "1"]
    assert main(command) == 0
    assert "Running on 1 × " in capsys.readouterr().out
    assert main([*command, "--set", "rounds=4", "--set", "backend=numpy"]) == 0
    assert "Running on" not in (output := capsys.readouterr().out) and "Resumed from" in output
    assert main([*command, "--set", "rounds=5", "--set", "backend=numpy", "--backend", "xla"]) == 0
    assert "Running on 1 × " in capsys.readouterr().out
    assert main([*command, "--set", "backend=cuda"]) == 2
    assert "`backend` must be one of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("precision", "shown", "errors"),
    [("highest", "HIGHEST]", (0, 1e-5)), ("tf32", "HIGH]", (0, 1e-2)), ("bfloat16", "xbf16>", (1e-4, 5e-2))],
)
def test_precision_reaches_products_and_convolutions(precision, shown, errors, compilations):
    def both(x, y):
        def total(x, y):
            return np.sum(np.sin(ft.ops.conv2d(x.reshape(1, 2, 2, 3), y.reshape(1, 1, 3, 3))))

        return x @ y, ft.grad(total, (0, 1))(x, y)

    with ft.LocalExecutor(backend="numpy"):
        expected = ft.numpy_computation(both)(ROWS[:4], ROWS[:3])
    with xla(precision=precision):
        found = ft.numpy_computation(both)(ROWS[:4], ROWS[:3])
    for ours, theirs in zip(ft.tree_leaves(found), ft.tree_leaves(expected)):
        assert ours.dtype == np.float32 and errors[0] <= np.abs(ours - theirs).max() < errors[1]
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", compilations[-1])
    assert len(products) == 4 and all(shown in line.replace(">]", "]") for line in products)


class _Exported(Exception):
    pass


def export_clients(process, state, cohort, monkeypatch, lanes):
    """The text of the clients' program for an NVIDIA GPU. Nothing is compiled for the clients, or run."""
    original = compilation.Function.__call__

    def export(function, static, *args):
        if not hasattr(args[-1], "positions"):
            return original(function, static, *args)
        with jax.enable_x64(True):
            exported = jax.export.export(jax.jit(function._define(*static)), platforms=["cuda"])(*args)
        raise _Exported(exported.mlir_module())

    with monkeypatch.context() as patch, xla(clients_per_step=lanes), pytest.raises(_Exported) as raised:
        patch.setattr(compilation.Function, "__call__", export)
        process.next(state, cohort)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "op", "least"), [("resnet18_gn", "convolution", 59), ("cifar_cnn", "reduce_window", 1)]
)
def test_a_round_exports_for_cuda(name, op, least, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the extra `torch`")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    task = pytest.importorskip("paper_models").TASKS[name]
    client = ft.Dataset.from_tensor_slices(dict(zip("xy", task.client_examples()[0]))).batch(task.batch_size)
    model = ft.learning.from_torch_module(task.build(), client.element_type, torch.nn.CrossEntropyLoss())
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.01))
    with xla():
        assert_on_device(process)
        state = process.initialize()
    small, large = (export_clients(process, state, [client] * count, monkeypatch, 50) for count in (4, 100))
    # Each of ResNet-18's 20 layers has two gradients, but for the one that reads the images.
    assert large.count(f"stablehlo.{op}") >= least
    assert "callback" not in large and "custom_call" not in large
    assert "tensor<50x" in large and "tensor<50x" not in small
    assert large.count("stablehlo.") == small.count("stablehlo.")
