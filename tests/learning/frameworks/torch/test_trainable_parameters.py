"""A module's trainable parameters are held once, and still no write to one holder reaches another."""

import copy
import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import optimizers

torch = pytest.importorskip("torch")

BATCH = {"x": np.arange(8), "y": np.arange(8) % 2}


def classifier():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(1000, 100), torch.nn.Linear(100, 2))


def model_of(module, convert=True):
    batch_type = {"x": "int64[?]", "y": "int64[?]"}
    model = ft.learning.from_torch_module(module, batch_type, torch.nn.CrossEntropyLoss(), convert=convert)
    assert model.converted == convert
    return model


def fed_avg(model):
    return ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))


def take_step(module, **options):
    torch.nn.functional.cross_entropy(module(torch.tensor(BATCH["x"])), torch.tensor(BATCH["y"])).backward()
    torch.optim.SGD(module.parameters(), 0.1, **options).step()


def test_neither_a_model_nor_a_process_copies_them():
    module = torch.nn.Sequential(torch.nn.Embedding(40_000, 100), torch.nn.Linear(100, 2))
    model = model_of(module)
    assert torch._C._data_address(module[0].weight) == model.initial_weights.trainable[0].ctypes.data
    fed_avg(model)  # The first build also imports modules.
    tracemalloc.start()
    fed_avg(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < module[0].weight.nbytes / 2


@pytest.mark.parametrize("convert", [True, False])
def test_the_module_and_the_process_each_train_on_their_own(convert, backend):
    module, expected = classifier(), classifier()
    process = fed_avg(model_of(module, convert))
    take_step(module, fused=True)
    take_step(expected)
    for _ in range(2):
        state, _ = process.next(process.initialize(), [[BATCH]])
        np.testing.assert_allclose(
            state.global_model_weights.trainable[0], expected[0].weight.detach(), atol=1e-6
        )
    torch.testing.assert_close(module.state_dict(), expected.state_dict())


@pytest.mark.parametrize("is_earlier", [True, False])
@pytest.mark.parametrize("view_of", [lambda tensor: tensor, np.asarray, np.from_dlpack])
def test_a_write_through_a_view_reaches_only_the_module(view_of, is_earlier):
    module, first = classifier(), classifier()[0].weight.detach()
    view = view_of(module[0].weight.detach()) if is_earlier else None
    model = model_of(module, convert=False)
    view = view if is_earlier else view_of(module[0].weight.detach())
    view += 1
    np.testing.assert_array_equal(model.initial_weights.trainable[0], first)
    np.testing.assert_array_equal(module[0].weight.detach(), first + 1)


@pytest.mark.parametrize("is_frozen_first", [True, False])
def test_a_state_may_be_written_to_even_if_another_model_has_them_frozen(is_frozen_first):
    module, models = classifier(), {}
    first = copy.deepcopy(module[0].weight).detach()
    for is_frozen in (is_frozen_first, not is_frozen_first):
        module[0].requires_grad_(not is_frozen)
        models[is_frozen] = model_of(module, convert=False)
    process = fed_avg(models[False])
    process.initialize().global_model_weights.trainable[0][:] = 0
    np.testing.assert_array_equal(process.initialize().global_model_weights.trainable[0], first)
    np.testing.assert_array_equal(models[True].initial_weights.non_trainable[0], first)
    np.testing.assert_array_equal(module[0].weight.detach(), first)
