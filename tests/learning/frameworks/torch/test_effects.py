"""What a module does besides computing its result is kept, by the conversion or by running it in PyTorch."""

import copy
import random
from typing import NamedTuple

import numpy as np
import pytest

import fedtypes as ft
from tests.learning.frameworks.torch.oracle import (
    F,
    Net,
    adopt,
    assert_agrees,
    assert_converts,
    floats,
    nn,
    tokens,
    torch,
    train_step,
)

X = floats(6, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def two_layers(between, **parts):
    """The dropout never drops, but hides from no trial what `between` does."""

    def forward(net, x):
        return net.head(F.dropout(between(net, net.body(x)), 1e-12, net.training))

    return Net(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 2), **parts)


def frozen_features(net, x):
    with torch.no_grad():
        return net.inner(x).relu_()


def updated_in_place(net, x):
    if net.training:
        with torch.no_grad():
            net.centre.mul_(0.9).add_(0.1 * x.mean(0))
    return x - net.centre


def updated_through_data(net, x):
    if net.training:
        net.centre.data[:2] += x.data.mean(0)[:2]
        net.centre.data = 0.9 * net.centre.data
    return x - net.centre


def assigned_anew(net, x):
    if net.training:
        net.centre = 0.9 * net.centre + 0.1 * x.detach().mean(0)
    return x - net.centre


@pytest.mark.parametrize("between", [frozen_features, updated_in_place, updated_through_data, assigned_anew])
def test_blocks_without_gradients_and_buffers_are_converted(between):
    assert_converts(two_layers(between, inner=nn.Linear(4, 4), centre=torch.ones(4)), X)


def test_forward_hooks_are_converted():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    module[0].register_forward_hook(lambda layer, inputs, output: output.clamp(max=6))
    module[1].register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])
    assert_converts(module, X, 50 * X)


def test_a_pruned_module_trains_only_what_is_left():
    from torch.nn.utils import prune

    module = nn.Linear(4, 3)
    prune.l1_unstructured(module, "weight", amount=0.5)
    model = adopt(module, X)
    assert model.converted, model.description
    np.testing.assert_allclose(
        model.predict(model.initial_weights, X), module(torch.tensor(X)).detach(), atol=1e-6
    )
    np.testing.assert_array_equal(train_step(model, X)["weight_orig"] != 0, module.weight_mask)


class ClipGradient(torch.autograd.Function):
    """The bound is one that no trial reaches."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-100, 100)


def hooked_activation(net, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return x


def clamped_unseen(net, x):
    x.data.clamp_(-1e4, 1e4)
    return x


def with_backward_hook():
    module = two_layers(lambda net, x: x)
    module.head.register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0].clamp(-100, 100),))
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: two_layers(lambda net, x: ClipGradient.apply(x)), "`ClipGradient` has a backward pass"),
        (lambda: two_layers(hooked_activation), "gradient hook on a tensor"),
        (with_backward_hook, "head has a backward hook"),
        (lambda: two_layers(clamped_unseen), "unseen by its gradient"),
        (lambda: two_layers(lambda net, x: x if random.random() > 1e-9 else -x), "changes `random`"),
        (lambda: two_layers(lambda net, x: x if np.random.rand() > 1e-9 else -x), "changes `np.random`"),
        (lambda: two_layers(lambda net, x: x if x.shape[0] < 100 else -x), "branches on a size"),
        (lambda: two_layers(lambda net, x: x if x.shape[0] < 9000 else -x), "at 9000 rows"),
        (lambda: two_layers(lambda net, x: x if x.shape[0] % 7 else -x), "branches on a size"),
        (lambda: two_layers(lambda net, x: -x if x.shape[0] == 1 else x), "other predictions"),
        (lambda: two_layers(lambda net, x: torch.stack([row + 1 for row in x])), "depends on a size"),
        (lambda: two_layers(lambda net, x: x.bfloat16().float()), "bfloat16"),
    ],
)
def test_what_an_export_would_lose_runs_in_pytorch(make, reason):
    module = make()
    model = adopt(module, X)
    assert not model.converted and reason in model.description
    assert_agrees(model, module, floats(140, 4))


def test_a_counter_in_python_is_not_frozen_into_the_graph():
    def warm_up(net, x):
        net.steps += 1
        return x * (net.steps > 1000)

    module = two_layers(warm_up)
    module.steps = 0
    assert "changes `steps`" in adopt(module, X).description


def test_state_in_a_plain_attribute_is_not_frozen_into_the_graph():
    def assigned(net, x):
        net.steps = net.steps + 1
        return x * (net.steps > 1000)

    def only_written(net, x):
        net.steps = x.detach().sum()
        return x

    for between, description in [
        (assigned, "carries `steps` from call to call"),
        (lambda net, x: x * (net.steps.add_(1) > 1000), "attribute that is no buffer"),
        (only_written, "was converted"),
    ]:
        module = two_layers(between)
        module.steps = torch.zeros(())
        assert description in adopt(module, X).description


def test_a_hook_that_reaches_into_the_original_is_refused():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[0].register_forward_hook(lambda layer, inputs, output: output * module[1].bias)
    with pytest.raises(ft.FedtypesError, match=r"reaches 1\.bias in your module"):
        adopt(module, X)


def test_a_length_too_large_to_try_is_refused_when_it_comes():
    model = adopt(Net(lambda net, x: 2 * x if x.shape[1] <= 9000 else x), X, unknown=(0, 1))
    assert (model.predict(model.initial_weights, np.ones((1, 9000), np.float32)) == 2).all()
    with pytest.raises(ft.FedtypesError, match="sizes below 9001 on axis 1"):
        model.predict(model.initial_weights, np.ones((1, 9001), np.float32))


@pytest.mark.parametrize("is_other", [lambda n: n > 100, lambda n: n < 20])
def test_a_branch_on_the_length_is_found_in_a_module_that_takes_only_round_ones(is_other):
    def forward(net, x):
        blocks = x.view(x.shape[0], -1, 16).sum(1)
        return -blocks if is_other(x.shape[1]) else blocks

    assert "branches on a size" in adopt(Net(forward), floats(2, 32), unknown=(0, 1)).description


def test_a_hook_on_a_parameter_masks_its_gradient():
    module = nn.Linear(4, 1, bias=False)
    module.weight.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0, 1, 0]))
    model = adopt(module, X)
    assert "weight has a gradient hook" in model.description
    assert (train_step(model, X)["weight"] != 0).tolist() == [[True, False, True, False]]

    module.weight.register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(ft.FedtypesError, match="hook on its accumulated gradient"):
        adopt(module, X)


def backbone():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


@pytest.mark.parametrize("convert", [True, False])
def test_parts_that_the_user_switched_to_eval_stay_so(convert):
    module = nn.Sequential(
        backbone().eval().requires_grad_(False), backbone(), nn.Dropout().eval(), backbone()
    )
    module[1][1].eval()
    model = adopt(module, X, convert=convert)
    assert model.converted == convert and "training leaves 0, 1.1, 2 in eval()" in model.description
    assert_agrees(model, module, X, switch=False)


def test_a_pretrained_module_in_eval_trains():
    assert_converts(nn.Sequential(backbone().requires_grad_(False), backbone()).eval(), X)
    with pytest.warns(UserWarning, match=r"`0` is in eval\(\) but has trainable parameters"):
        assert_converts(nn.Sequential(backbone().eval(), nn.Linear(4, 2)), X)


@pytest.mark.parametrize("convert", [True, False])
def test_batch_norm_on_one_row_gives_its_bias_and_keeps_its_statistics(convert):
    module = backbone()
    nn.init.constant_(module[1].bias, 0.5)
    after = train_step(adopt(module, X, convert=convert), X[:1])
    np.testing.assert_allclose(after["1.bias"], np.cos(1.5), rtol=1e-5)
    assert (
        not after["0.weight"].any()
        and not after["1.running_mean"].any()
        and (after["1.running_var"] == 1).all()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_widened_and_written_back(dtype):
    module = backbone().to(dtype)
    module[0].bias.requires_grad_(False)
    model = adopt(module, X)
    assert model.converted and f"{str(dtype)[6:]} weights were widened to float32" in model.description
    assert_agrees(model, copy.deepcopy(module).float(), X)
    model.write_weights(ft.tree_map(np.ones_like, model.initial_weights))
    assert module[0].weight.dtype == dtype and (module[0].weight == 1).all()


class Heads(NamedTuple):
    scores: object
    features: object


@pytest.mark.parametrize("convert", [True, False])
@pytest.mark.parametrize("pack", [Heads, lambda a, b: {"a": a, "b": [b, None]}])
def test_predictions_may_be_structs(pack, convert):
    module = Net(lambda net, x: pack(net.head(x), net.head(x).tanh()[:, :1]), head=nn.Linear(4, 3))
    model = adopt(module, X, convert=convert)
    assert model.converted == convert
    assert type(model.predict(model.initial_weights, X)) is type(pack(0, 0))
    assert_agrees(model, module, X)


@pytest.mark.parametrize("convert", [True, False])
def test_predictions_need_not_start_with_the_rows(convert):
    module = Net(lambda net, x: net.head(x).view(-1, 2), head=nn.Linear(4, 6))
    model = adopt(module, X, convert=convert)
    assert model.converted == convert
    assert_agrees(model, module, X[:1])


def test_logits_are_the_predictions():
    module = Net(lambda net, x: {"cache": object(), "logits": net.head(x)}, head=nn.Linear(4, 3))
    model = adopt(module, X, loss=nn.CrossEntropyLoss())
    assert model.converted and model.predict(model.initial_weights, X).shape == (6, 3)


def test_the_trial_sees_a_wrong_rule_behind_dropout_zeros_and_large_values(monkeypatch):
    from fedtypes.learning.frameworks.aten.rules import RULES

    def forward(net, x):
        hidden = F.dropout(x.float(), 0.5, net.training)
        return (hidden.sin() if net.training else hidden) * net.gate + net.gate * hidden.atan().cos()

    x, module = tokens(4, 3).astype(np.uint8), Net(forward, gate=nn.Parameter(torch.zeros(3)))
    assert adopt(module, x).converted
    for name, wrong in [("sin", np.tanh), ("to", lambda x, *_: x.astype(np.int8))]:
        with monkeypatch.context() as patch:
            patch.setitem(RULES, name, wrong)
            assert "a conversion gave other predictions" in adopt(module, x).description
