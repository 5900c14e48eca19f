"""A module's frozen parameters, converted or not: held once, never uploaded, and used as they are set."""

import copy
import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import ModelWeights, optimizers

torch = pytest.importorskip("torch")

BATCH = {"x": np.arange(8), "y": np.arange(8) % 2}
TABLE_BYTES = 10_000 * 100 * 4
EITHER_WAY = pytest.mark.parametrize("convert", [True, False])


def classifier(**options):
    torch.manual_seed(0)
    table = torch.nn.Embedding(10_000, 100, **options).requires_grad_(False)
    return torch.nn.Sequential(table, torch.nn.Linear(100, 2))


def fed_avg(module, convert):
    batch_type = {"x": "int64[?]", "y": "int64[?]"}
    model = ft.learning.from_torch_module(module, batch_type, torch.nn.CrossEntropyLoss(), convert=convert)
    assert model.converted == convert
    return model, ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))


def after_one_step(module):
    module = copy.deepcopy(module)
    torch.nn.functional.cross_entropy(module(torch.tensor(BATCH["x"])), torch.tensor(BATCH["y"])).backward()
    torch.optim.SGD(module[1].parameters(), 0.1).step()
    return module


@EITHER_WAY
def test_a_round_neither_uploads_nor_copies_them(convert, backend):
    module = classifier()
    expected, (model, process) = after_one_step(module), fed_avg(module, convert)
    traffic = ft.analyze_traffic(process.next)
    assert traffic.download_once == TABLE_BYTES and max(traffic.download, traffic.upload) < 1000
    process.next(process.initialize(), [[BATCH]] * 2)
    tracemalloc.start()
    state, _ = process.next(process.initialize(), [[BATCH]] * 2)
    model.write_weights(process.get_model_weights(state))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < TABLE_BYTES / 2
    assert torch._C._data_address(module[0].weight) == state.global_model_weights.non_trainable[0].ctypes.data
    torch.testing.assert_close(module.state_dict(), expected.state_dict())


@EITHER_WAY
def test_values_that_a_program_sets_are_used_and_written(convert):
    module, doubled = classifier(), classifier()
    doubled[0].weight.data *= 2
    model, process = fed_avg(module, convert)
    first = model.initial_weights
    weights = ModelWeights(first.trainable, (2 * first.non_trainable[0],))
    for given, source in ((weights, doubled), (first, module)):
        wanted = source(torch.tensor(BATCH["x"])).detach()
        np.testing.assert_allclose(model.forward(given, BATCH).predictions, wanted, atol=1e-5)
    with ft.LocalExecutor(backend="numpy"):
        state, _ = process.next(process.set_model_weights(process.initialize(), weights), [[BATCH]])
        model.write_weights(process.get_model_weights(state))
    torch.testing.assert_close(module.state_dict(), after_one_step(doubled).state_dict())
    np.testing.assert_array_equal(first.non_trainable[0], classifier()[0].weight)


def test_one_that_the_pass_writes_to_is_averaged():
    module = classifier(max_norm=1.0)
    model, process = fed_avg(module, False)
    with ft.LocalExecutor(backend="numpy"):
        state, _ = process.next(process.initialize(), [[BATCH]])
    assert ft.analyze_traffic(process.next).upload > TABLE_BYTES
    found = state.global_model_weights.non_trainable[0]
    np.testing.assert_allclose(found, after_one_step(module)[0].weight, atol=1e-6)
    np.testing.assert_array_equal(model.initial_weights.non_trainable[0], classifier()[0].weight)


def test_a_write_that_the_trial_did_not_see_is_refused():
    def on_large_batches(table, inputs):
        if len(inputs[0]) == 8:
            table.weight.data += 1

    module = classifier()
    module[0].register_forward_pre_hook(on_large_batches)
    model, _ = fed_avg(module, False)
    with pytest.raises(ft.FedtypesError, match=r"changed its weight 0\.weight"):
        model.loss_and_gradients(model.initial_weights, BATCH)
