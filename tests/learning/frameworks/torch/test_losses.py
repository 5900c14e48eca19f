import functools

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import metrics
from tests.learning.frameworks.torch.oracle import F, Net, floats, nn, torch

WEIGHTS = torch.tensor([0.05, 0.1, 0.02])
CLASSES = np.array([[0, 2], [1, -100], [2, 2], [-100, 0]])
SHARES = np.linspace(0, 1, 24, dtype=np.float32).reshape(4, 3, 2)


class Focal(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("alpha", WEIGHTS)

    def forward(self, scores, target):
        each = F.cross_entropy(scores, target, self.alpha, reduction="none")
        return ((1 - (-each).exp()) ** 2 * each).mean()


def next_token(logits, labels):
    return F.cross_entropy(logits[..., :-1].mT.reshape(-1, 3), labels[:, 1:].reshape(-1), label_smoothing=0.1)


def labels_first(y_true, y_pred):
    return F.nll_loss(y_pred.log(), y_true)


def dice(p, y):
    return 1 - (2 * (p * y).sum(dim=(1, 2)) / (p + y).sum(dim=(1, 2))).mean()


def check(loss, y, convert=False, module=None, oracle=None):
    """Compares the loss of a batch, and its gradient."""
    torch.manual_seed(0)
    module = module or nn.Sequential(nn.Linear(2, 2), nn.Sigmoid())
    batch = {"x": floats(4, 3, 2), "y": y}
    model = ft.learning.from_torch_module(module, ft.type_from_tensors(batch), loss, convert=convert)
    output, gradients = model.loss_and_gradients(model.initial_weights, batch)
    target = torch.tensor(y if y.dtype.kind == "f" else y.astype(np.int64))
    expected = (oracle or loss)(module(torch.tensor(batch["x"])), target)
    assert output.loss == pytest.approx(expected.item(), rel=1e-5)
    for found, wanted in zip(
        gradients, torch.autograd.grad(expected, list(module.parameters())), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.CrossEntropyLoss(), CLASSES),
        (nn.CrossEntropyLoss(WEIGHTS), CLASSES),
        (nn.CrossEntropyLoss(label_smoothing=0.2), CLASSES),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2), CLASSES),
        (nn.CrossEntropyLoss(ignore_index=2), np.maximum(CLASSES, 0).astype(np.uint8)),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2), SHARES),
        (nn.NLLLoss(WEIGHTS), CLASSES),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0, 0.5])), SHARES),
        (nn.BCEWithLogitsLoss(WEIGHTS[:2], pos_weight=WEIGHTS[:, None]), SHARES),
        (nn.BCELoss(WEIGHTS[:2]), SHARES),
        (nn.HuberLoss(delta=0.2), SHARES),
        (F.smooth_l1_loss, SHARES),
        (nn.KLDivLoss(reduction="batchmean"), SHARES),
        (functools.partial(F.cross_entropy, weight=WEIGHTS, label_smoothing=0.1), CLASSES),
        (Focal(), CLASSES),
        (next_token, CLASSES.astype(np.int32)),
        (dice, SHARES),
        (lambda output, y: (abs(output - y) / (1 + y)).mean(), SHARES),
        (lambda p, target: (abs(p - target) / (1 + target)).mean(), SHARES),
    ],
)
def test_values_and_gradients_are_pytorchs(loss, y):
    check(loss, y)


def test_a_converted_module_trains_under_a_loss_in_pytorch():
    check(Focal(), CLASSES, convert=True)


def test_the_name_of_the_first_parameter_may_put_the_labels_first():
    check(labels_first, CLASSES, oracle=lambda p, y: labels_first(y, p))


def test_a_loss_takes_all_outputs():
    module = Net(lambda net, x: (net.head(x), net.head(x).square()), head=nn.Linear(2, 2))
    check(lambda outputs, y: F.cross_entropy(outputs[0], y) + 0.1 * outputs[1].mean(), CLASSES, module=module)


def test_classes_may_come_last_where_nothing_else_fits():
    y = np.array([[0, 1, -100]] * 4)
    check(nn.CrossEntropyLoss(), y, oracle=lambda p, y: F.cross_entropy(p.mT, y))


def test_ignored_labels_count_in_no_metric_and_a_batch_of_them_has_no_loss():
    accuracy, types = metrics.SparseCategoricalAccuracy(), {"x": "float32[?,3]", "y": "int64[?]"}
    model = ft.learning.from_torch_module(nn.Identity(), types, nn.CrossEntropyLoss(), [accuracy])
    output = model.evaluate(model.initial_weights, {"x": np.eye(3), "y": [0, -100, 0]})
    assert model.finalize_metrics(output.metrics)["accuracy"] == 0.5
    assert model.evaluate(model.initial_weights, {"x": np.eye(3), "y": [-100] * 3}).loss == 0


def with_features_from_a_hook(net):
    features = []
    net.register_forward_hook(lambda layer, inputs, output: features.append(output))
    return lambda p, y: F.cross_entropy(p, y) + features[-1].square().mean()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_features_from_a_hook, "activations besides the predictions"),
        (lambda net: lambda p, y: F.cross_entropy(p, y) + net.weight.norm(), "uses parameters"),
        (lambda net: lambda p, y: F.cross_entropy(F.dropout(p), y), "draws random numbers"),
        (lambda net: lambda p, y: F.cross_entropy(p.lgamma(), y), "`lgamma`"),
        (lambda net: lambda p, y: F.cross_entropy(p[y > 0], y[y > 0]), "cannot be converted"),
        (lambda net: lambda a, b: F.cross_entropy(b, a), "takes the predictions and the labels"),
        (lambda net: lambda y, p: p if np.sum(y) > 0 else -p, "need a value"),
        (lambda net: lambda a, b: a.sum() if b.sum() > 0 else b.sum(), "depends on the values"),
    ],
)
def test_mistakes(make, message):
    module = nn.Linear(3, 3)
    with pytest.raises(ft.FedtypesError, match=message):
        ft.learning.from_torch_module(
            module, {"x": "float32[?,3]", "y": "int64[?]"}, make(module), convert=False
        )
