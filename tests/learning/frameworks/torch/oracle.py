"""Holds a model to the PyTorch module that it came from."""

import copy

import numpy as np
import pytest

import fedtypes as ft

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    """A module from a forward function and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x, unused=None):
        assert unused is None
        return self.function(self, x)


def floats(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tokens(*shape, vocabulary=11, seed=1):
    return np.random.default_rng(seed).integers(vocabulary, size=shape)


def wavy_loss(y, predictions):
    """A loss for any predictions, in which no symmetry of a model cancels an error."""
    return sum(np.sum(np.sin(p + 1)) for p in ft.tree_leaves(predictions))


def adopt(module, x, unknown=(0,), loss=wavy_loss, **options):
    def open_type(leaf):
        return ft.TensorType(leaf.dtype, [None if i in unknown else n for i, n in enumerate(leaf.shape)])

    return ft.learning.from_torch_module(
        module, {"x": ft.tree_map(open_type, x), "y": "int32[?]"}, loss, **options
    )


def train_step(model, x, key=0):
    """The gradients and the new non-trainable weights, by name."""
    batch = {"x": x, "y": np.zeros(len(ft.tree_leaves(x)[0]), np.int32)}
    output, gradients = model.loss_and_gradients(model.initial_weights, batch, key=key)
    return model.weights_by_name(ft.learning.ModelWeights(gradients, output.non_trainable))


def assert_agrees(model, module, x, switch=True):
    """Compares predictions in inference, and gradients and buffers in training."""

    def assert_close(found, expected, name):
        expected = np.asarray(expected.detach())
        scale = np.abs(expected).max(initial=0)
        np.testing.assert_allclose(
            found, expected, rtol=1e-3, atol=2e-5 + 2e-4 * scale, err_msg=name, strict=True
        )

    def call(module):
        inputs = ft.tree_map(torch.tensor, x)
        result = module(**inputs) if isinstance(x, dict) else module(inputs)
        return ft.tree_leaves(getattr(result, "logits", result))

    with ft.LocalExecutor(backend="numpy"):
        predictions, found = model.predict(model.initial_weights, x), train_step(model, x)
    pairs = zip(ft.tree_leaves(predictions), call(copy.deepcopy(module).eval()), strict=True)
    for i, pair in enumerate(pairs):
        assert_close(*pair, f"output {i}")
    module = copy.deepcopy(module).train() if switch else copy.deepcopy(module)
    sum((p + 1).sin().sum() for p in call(module)).backward()
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        assert_close(found[name], gradient if name in model.weight_names.trainable else tensor, name)


def assert_converts(module, *samples, unknown=(0,)):
    model = adopt(module, samples[0], unknown)
    assert model.converted, model.description
    for x in samples:
        assert_agrees(model, module, x)
    return model
