"""The ready-made models against their papers' sizes, and against the same networks in PyTorch."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import models

pytestmark = pytest.mark.usefixtures("evaluator")

RNG = np.random.default_rng(0)
CIFAR, MNIST = ({"x": x, "y": "int32[?]"} for x in ("float32[?,32,32,3]", "float32[?,784]"))
TEXT = dict.fromkeys("xy", "int32[?,?]")
TOKENS = np.array([[3, 1, 4, 1, 5], [2, 6, 5, 0, 0]], np.int32)


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: models.cnn(MNIST, 10), 1_663_370),
        (lambda: models.resnet(CIFAR, 10, depth=20), 272_474),
        (lambda: models.resnet(CIFAR, 1000, norm="group", stem="imagenet"), 11_689_512),
        (lambda: models.shakespeare_lstm(TEXT, 90), 820_522),
    ],
)
def test_the_number_of_parameters(make, count):
    assert sum(w.size for w in make().initial_weights.trainable) == count


def assert_trains_as(forward, model, batch):
    """`forward(take, x)` is the network in PyTorch. `take()` gives the model's weights in their order."""
    torch = pytest.importorskip("torch")
    weights = [torch.tensor(w, requires_grad=True) for w in model.initial_weights.trainable]
    logits, labels = (
        forward(iter(weights).__next__, torch.tensor(batch["x"])),
        torch.tensor(batch["y"]).long(),
    )
    if labels.ndim == 2:
        logits, labels = logits[batch["x"] != 0], labels[batch["x"] != 0]
    loss = torch.nn.functional.cross_entropy(logits, labels)
    output, gradients = model.loss_and_gradients(model.initial_weights, batch)
    assert output.loss == pytest.approx(loss.item(), rel=1e-5)
    for found, expected in zip(gradients, torch.autograd.grad(loss, weights), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_resnet(norm):
    f = pytest.importorskip("torch").nn.functional

    def forward(take, x):
        def unit(x, stride=1):
            kernel = take().permute(3, 2, 0, 1)
            x = f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
            return (
                f.group_norm(x, 2, take(), take())
                if norm == "group"
                else f.batch_norm(x, None, None, take(), take(), True)
            )

        x = f.relu(unit(x.permute(0, 3, 1, 2)))
        for stride in (1, 1, 1, 2, 1, 1, 2, 1, 1):
            x = f.relu(unit(f.relu(unit(x, stride))) + (x if stride == 1 else unit(x, stride)))
        return x.mean((2, 3)) @ take() + take()

    # On sizes that stay odd, "same" pads both sides alike, as PyTorch does.
    batch = {"x": RNG.standard_normal((3, 9, 9, 2)), "y": np.array([0, 3, 1])}
    assert_trains_as(forward, models.resnet(ft.type_from_tensors(batch), 4, depth=20, norm=norm), batch)


@pytest.mark.parametrize("labels", [np.roll(TOKENS, 1), TOKENS[:, 0]], ids=["each step", "each sequence"])
def test_transformer(labels):
    torch = pytest.importorskip("torch")
    f = torch.nn.functional

    def forward(take, tokens):
        kept = tokens != 0
        allowed = (
            kept[:, None, None] & (torch.ones(5, 5).tril() > 0) if labels.ndim == 2 else kept[:, None, None]
        )
        x = take()[tokens] + take()[:5]
        for _ in range(2):
            h = f.layer_norm(x, [8], take(), take())
            q, k, v = (torch.einsum("btd,dhk->bhtk", h, take()) + take()[:, None] for _ in range(3))
            x = (
                x
                + torch.einsum("bhtk,hkd->btd", f.scaled_dot_product_attention(q, k, v, allowed), take())
                + take()
            )
            x = x + f.gelu(f.layer_norm(x, [8], take(), take()) @ take() + take()) @ take() + take()
        x = f.layer_norm(x, [8], take(), take())
        x = x if labels.ndim == 2 else (x * kept[..., None]).sum(1) / kept.sum(1, keepdim=True)
        return x @ take() + take()

    input_type = {"x": "int32[?,?]", "y": "int32[?,?]" if labels.ndim == 2 else "int32[?]"}
    model = models.transformer(input_type, 7, width=8, num_heads=2, max_length=6)
    assert_trains_as(forward, model, {"x": TOKENS, "y": labels})
    with pytest.raises(ft.FedtypesError, match="longer than `max_length`"):
        model.predict(model.initial_weights, np.ones((1, 7), np.int32))


def test_the_lstm_predicts_after_each_step_or_after_the_last():
    each, last = (models.shakespeare_lstm(TEXT | {"y": y}, 7, units=4) for y in ("int32[?,?]", "int32[?,1]"))
    logits = each.predict(each.initial_weights, TOKENS)
    np.testing.assert_allclose(last.predict(last.initial_weights, TOKENS), logits[[0, 1], [4, 2]], rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.resnet(CIFAR, 10, depth=50), "18 or 20"),
        (lambda: models.resnet(CIFAR, 10, norm="groups"), "no norm 'groups'"),
        (lambda: models.cnn(MNIST | {"x": "float32[?,10]"}, 10), "square number"),
        (lambda: models.cnn(MNIST, 0), "num_classes"),
        (lambda: models.shakespeare_lstm(MNIST), "tokens must be integers"),
        (lambda: models.transformer(TEXT), "steps is unknown"),
        (lambda: models.transformer(TEXT, width=10, max_length=4), "does not split into 4 heads"),
        (lambda: models.transformer(dict.fromkeys("xy", "int32[?,5]"), max_length=4), "longer than"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ft.FedtypesError, match=message):
        make()
