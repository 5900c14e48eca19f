import copy

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms.simple_fedavg import build_federated_averaging_process
from fedtypes.learning import losses, optimizers
from tests.learning.frameworks.torch.oracle import F, Net, nn, torch

CROSS_ENTROPY = losses.SparseCategoricalCrossentropy(from_logits=True)


def batch_of(shape, rows=4, seed=0):
    """Floats of that shape, or for a number that many tokens."""
    rng = np.random.default_rng(seed)
    x = (
        rng.integers(0, 7, (rows, shape))
        if isinstance(shape, int)
        else rng.standard_normal((rows, *shape), np.float32)
    )
    return {"x": x, "y": rng.integers(0, 3, rows)}


def adopt(module, shape, loss=CROSS_ENTROPY, **options):
    input_type = ft.Dataset.from_tensor_slices(batch_of(shape)).batch(3).element_type
    return ft.learning.from_torch_module(module, input_type, loss, **options)


def assert_matches_source(model, module, batch):
    x, y, module = torch.tensor(batch["x"]), torch.tensor(batch["y"]), copy.deepcopy(module)
    close = {"rtol": 1e-3, "atol": 1e-5}
    with ft.LocalExecutor(backend="numpy"):
        predictions = model.predict(model.initial_weights, batch["x"])
        output, gradients = model.loss_and_gradients(model.initial_weights, batch)
    np.testing.assert_allclose(predictions, module.eval()(x).detach(), **close)
    loss = F.cross_entropy(module.train()(x), y)
    loss.backward()
    assert output.loss == pytest.approx(loss.item(), rel=1e-4)
    tensors = module.state_dict(keep_vars=True)
    for name, gradient in zip(model.weight_names.trainable, gradients, strict=True):
        expected = tensors[name].grad
        np.testing.assert_allclose(gradient, 0 if expected is None else expected, **close, err_msg=name)
    for name, value in zip(model.weight_names.non_trainable, output.non_trainable, strict=True):
        np.testing.assert_allclose(value, tensors[name].detach(), **close, err_msg=name)
        assert value.dtype == tensors[name].detach().numpy().dtype


def custom_cnn():
    def forward(net, x):
        x = F.max_pool2d(F.relu(net.conv(x), inplace=True), 2)
        return net.head(x.view(x.size(0), -1))

    return Net(forward, conv=nn.Conv2d(2, 4, 5, padding=2), head=nn.Linear(4 * 3 * 3, 3))


def residual_cnn():
    def forward(net, x):
        x = x + net.norm(net.conv(x)).relu_()
        x = torch.cat([F.avg_pool2d(x, 3, 2, 1), net.pool(net.group(x))], dim=1)
        return net.head(F.adaptive_avg_pool2d(x, 2).view(-1, 16))

    parts = {"conv": nn.Conv2d(2, 2, (2, 3), padding="same", bias=False), "norm": nn.BatchNorm2d(2)}
    return Net(forward, **parts, group=nn.GroupNorm(1, 2), pool=nn.MaxPool2d(3, 2, 1), head=nn.Linear(16, 3))


def activations():
    kinds = [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ELU(0.5), nn.LeakyReLU(), nn.Softplus(2), nn.ReLU6()]
    kinds += [nn.Tanh(), nn.Sigmoid(), nn.Hardtanh(), nn.Softmax(1), nn.LogSoftmax(-1), nn.LayerNorm(3)]
    return Net(
        lambda net, x: sum(f(net.head(5 * x)) for f in net.kinds),
        head=nn.Linear(5, 3),
        kinds=nn.ModuleList(kinds),
    )


def stacked_lstm():
    def forward(net, x):
        output, (h, c) = net.rnn(net.embed(x))
        return net.head(output[:, -1] + torch.cat([h[-1], c[0]], 1))

    rnn = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    return Net(forward, embed=nn.Embedding(7, 3, padding_idx=0), rnn=rnn, head=nn.Linear(8, 3))


def gru_with_a_first_state():
    def forward(net, x):
        return net.rnn(x.transpose(0, 1), x[:, 0, :3].unsqueeze(0).contiguous())[1].squeeze(0)

    return Net(forward, rnn=nn.GRU(4, 3))


def tied_attention():
    def forward(net, x):
        q, k, v = net.qkv(net.embed(x) + net.position).chunk(3, dim=-1)
        scores = (q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5).masked_fill(
            torch.ones(5, 5).tril() == 0, -1e9
        )
        return net.head((scores.softmax(-1) @ v).mean(1))[:, :3]

    net = Net(
        forward,
        embed=nn.Embedding(7, 4),
        position=torch.randn(5, 4),
        qkv=nn.Linear(4, 12),
        head=nn.Linear(4, 7),
    )
    net.head.weight = net.embed.weight
    net.qkv.bias.requires_grad_(False)
    return net


def conv1d():
    stack = [nn.Conv1d(2, 4, 3, 2, 1), nn.BatchNorm1d(4, momentum=None), nn.MaxPool1d(2), nn.Flatten()]
    return nn.Sequential(*stack, nn.Linear(8, 3))


def transformer(dropout=0.0):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    return Net(
        lambda net, x: net.head(net.encoder(net.embed(x)).mean(1)),
        embed=nn.Embedding(7, 8),
        encoder=encoder,
        head=nn.Linear(8, 3),
    )


def with_head(function, **parts):
    return lambda: Net(lambda net, x: function(net, net.head(x)), head=nn.Linear(5, 3), **parts)


def without_gradient(net, x):
    with torch.no_grad():
        scale = x.square().sum(1, keepdim=True)
    return x / scale


def through_a_view(net, x):
    x[:, :1].mul_(2)
    return x


def counting(net, x):
    if net.training:
        net.calls.add_(1)
    return x


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(5, 3), (5,)),
        (custom_cnn, (2, 7, 7)),
        (residual_cnn, (2, 7, 7)),
        (activations, (5,)),
        (stacked_lstm, 5),
        (gru_with_a_first_state, (5, 4)),
        (tied_attention, 5),
        (conv1d, (2, 8)),
        (transformer, 5),
        (with_head(without_gradient), (5,)),
        (with_head(through_a_view), (5,)),
        (with_head(counting, calls=torch.tensor(0)), (5,)),
    ],
)
@pytest.mark.parametrize("convert", [True, False])
def test_outputs_gradients_and_buffers_match_the_source(make, shape, convert):
    module = make()
    model = adopt(module, shape, convert=convert)
    assert model.converted == convert, model.description
    assert_matches_source(model, module, batch_of(shape))


@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (with_head(lambda net, x: x if x.sum() > 0 else -x), (5,), "depends on the values in a tensor"),
        (with_head(lambda net, x: x.lgamma()), (5,), "no counterpart of `lgamma`"),
        (
            lambda: nn.Sequential(nn.MaxPool2d(3, dilation=2), nn.Flatten(), nn.Linear(2, 3)),
            (2, 7, 7),
            "dilation",
        ),
    ],
)
def test_what_cannot_be_converted_runs_in_pytorch_with_the_reason(make, shape, reason):
    module = make()
    model = adopt(module, shape)
    assert not model.converted
    assert reason in model.description
    assert_matches_source(model, module, batch_of(shape))


@pytest.mark.parametrize("convert", [True, False])
def test_dropout_follows_the_key_and_leaves_the_global_generator(convert):
    module = nn.Sequential(nn.Dropout2d(0.25), nn.Flatten(), nn.Dropout(0.5))
    model = adopt(module, (50, 4, 4), convert=convert)
    assert model.converted == convert
    batch, before = {"x": np.ones((8, 50, 4, 4), np.float32), "y": [0] * 8}, torch.get_rng_state()
    first, again, other = (
        model.forward(model.initial_weights, batch, training=True, key=key).predictions for key in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()
    assert np.unique(first) == pytest.approx([0, 1 / 0.75 / 0.5])
    assert first.reshape(400, 16).any(axis=1).mean() == pytest.approx(0.75, abs=0.07)
    assert (model.predict(model.initial_weights, batch["x"]) == 1).all()
    assert torch.equal(torch.get_rng_state(), before)


def one_round(model, shape, devices=2):
    process = build_federated_averaging_process(model)
    clients = [[batch_of(shape, rows, seed) for rows in (4, 2)] for seed in range(6)]
    with ft.LocalExecutor(devices=devices):
        return process.next(process.initialize(), clients)[0].model


def test_an_opaque_model_with_dropout_gives_the_same_bits_on_any_number_of_devices():
    model = adopt(transformer(dropout=0.3), 5, convert=False)
    ft.tree_map(np.testing.assert_array_equal, one_round(model, 5, devices=1), one_round(model, 5, devices=8))


def test_a_transformer_trains_as_an_opaque_model_under_differential_privacy():
    model = adopt(transformer(dropout=0.1), 5, convert=False)
    private = ft.algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.05, 4, clip=0.25)
    process = ft.algorithms.build_unweighted_fed_avg(
        model, optimizers.build_sgdm(0.3), model_aggregator=private
    )
    batch = batch_of(5, rows=8)
    state, history = process.initialize(), [model.initial_weights]
    for _ in range(8):
        state, _ = process.next(state, [[batch] * 2] * 4)
        history.append(process.get_model_weights(state))
    assert not model.converted
    assert model.evaluate(history[-1], batch).loss < 0.7 * model.evaluate(history[0], batch).loss
    # The first update is clipped to 0.25, and the noise adds about 0.08 at right angles to it.
    step = np.concatenate([np.ravel(b - a) for a, b in zip(history[0].trainable, history[1].trainable)])
    assert 0.2 < np.linalg.norm(step) < 0.27


@pytest.mark.parametrize("convert", [True, False])
def test_explain_says_which_way_a_model_runs(convert):
    model = adopt(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)), (5,), convert=convert)
    text = ft.explain(build_federated_averaging_process(model).next)
    assert model.description in text
    assert ("Outside Numba" not in text) == convert


def test_both_ways_train_alike_and_write_back_by_name():
    module = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    before = copy.deepcopy(module.state_dict())
    model = adopt(module, (5,))
    weights, opaque = one_round(model, (5,)), one_round(adopt(module, (5,), convert=False), (5,))
    ft.tree_map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), weights, opaque)
    torch.testing.assert_close(module.state_dict(), before)

    twin = copy.deepcopy(module)
    model.write_weights(weights, twin)
    torch.testing.assert_close(module.state_dict(), before)
    model.write_weights(weights)
    named = {name: torch.tensor(value) for name, value in model.weights_by_name(weights).items()}
    for target in (module, twin):
        torch.testing.assert_close(dict(target.state_dict()), named)
    assert module[1].num_batches_tracked == 2
    with pytest.raises(ft.FedtypesError, match=r"0.weight: \(4, 5\) here, \(9, 5\) there"):
        model.write_weights(weights, nn.Sequential(nn.Linear(5, 9)))


@pytest.mark.parametrize("convert", [True, False])
@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"input2": b, "input1": a}])
def test_several_inputs(pack, convert):
    class Difference(nn.Linear):
        def forward(self, input1, input2):
            return super().forward(input1 - 2 * input2)

    module, (a, b) = Difference(2, 3), np.random.default_rng(0).random((2, 4, 2))
    input_type = {"x": pack("float64[?,2]", "float64[?,2]"), "y": "int32[?]"}
    model = ft.learning.from_torch_module(module, input_type, CROSS_ENTROPY, convert=convert)
    assert model.converted == convert
    expected = module(torch.tensor(a).float(), torch.tensor(b).float()).detach()
    np.testing.assert_allclose(model.predict(model.initial_weights, pack(a, b)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        *(
            (loss, np.array([[0, 2], [1, 1]]))
            for loss in (nn.CrossEntropyLoss(), F.cross_entropy, nn.NLLLoss())
        ),
        *(
            (loss, np.linspace(0, 1, 12, dtype=np.float32).reshape(2, 3, 2))
            for loss in (nn.CrossEntropyLoss(), nn.MSELoss(), F.l1_loss, nn.BCELoss(), nn.BCEWithLogitsLoss())
        ),
    ],
)
def test_the_losses_of_pytorch_have_counterparts(loss, y):
    batch = {"x": batch_of((3, 2), rows=2)["x"], "y": y}
    model = ft.learning.from_torch_module(nn.Sigmoid(), ft.type_from_tensors(batch), loss)
    expected = loss(torch.tensor(batch["x"]).sigmoid(), torch.tensor(y)).item()
    assert model.evaluate(model.initial_weights, batch).loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear, {}, "expected a torch.nn.Module"),
        (nn.Linear(4, 3), {}, r"fails on float32\[\?,5\]"),
        (nn.LazyLinear(3), {}, "no shape yet"),
        (nn.Linear(5, 3, dtype=torch.complex64), {}, "complex64"),
        (nn.Linear(5, 3, device="meta"), {}, "has no values"),
        (nn.GRU(5, 3), {}, "must return one tensor"),
        (nn.Linear(5, 1), {"loss": nn.HuberLoss()}, "HuberLoss fails on .* target size"),
        (nn.Linear(5, 3), {"loss": nn.CrossEntropyLoss(reduction="sum")}, "with reduction='sum'"),
        (nn.Linear(5, 3), {"loss": nn.CrossEntropyLoss(torch.ones(4))}, "4 weights for 3 classes"),
        (nn.Linear(5, 3), {"device": "cuda:99", "convert": False}, "cannot use the device"),
    ],
)
def test_mistakes(module, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        adopt(module, (5,), **options)


@pytest.mark.parametrize("convert", [True, False])
def test_a_squeezed_output_keeps_its_batch_axis_on_a_batch_of_one(convert):
    module = Net(lambda net, x: net.head(x).squeeze(), head=nn.Linear(5, 1))
    process = build_federated_averaging_process(adopt(module, (5,), nn.MSELoss(), convert=convert))
    _, measured = process.next(process.initialize(), [[{"x": np.zeros((1, 5)), "y": [2]}]])
    assert measured["loss"] == pytest.approx((module.head.bias.item() - 2) ** 2)


def test_a_bad_label_in_an_opaque_model_names_the_client():
    process = build_federated_averaging_process(adopt(nn.Linear(5, 3), (5,), convert=False, device="cpu"))
    good = batch_of((5,))
    with pytest.raises(ft.FedtypesError, match=r"client 1: .*-1 is out of range"):
        process.next(process.initialize(), [[good], [{**good, "y": [0, 1, -1, 0]}]])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    module = transformer()
    on_gpu, on_cpu = (
        one_round(adopt(module, 5, device="cuda", convert=False), 5),
        one_round(adopt(module, 5), 5),
    )
    ft.tree_map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), on_gpu, on_cpu)
    assert torch.cuda.max_memory_allocated() > 0
    model = adopt(transformer(dropout=0.3), 5, device="cuda", convert=False)
    ft.tree_map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        one_round(model, 5, 1),
        one_round(model, 5, 8),
    )
