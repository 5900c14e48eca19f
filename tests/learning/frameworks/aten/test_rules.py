"""Each operator against PyTorch, in values and in gradients."""

import numpy as np
import pytest

from tests.learning.frameworks.torch.oracle import F, Net, adopt, assert_converts, floats, nn, torch


def scaled(function, **parts):
    """A module that applies `function` behind a trainable factor, so that gradients pass through it."""

    def forward(net, x):
        results = function(x * net.factor, *(getattr(net, name) for name in parts))
        return [r.float() for r in results]

    return Net(forward, factor=nn.Parameter(torch.linspace(0.5, 1.5, 6)), **parts)


def written(x, write):
    x = x.clone()
    seen_before = x[:, 1]
    write(x)
    return torch.cat([x.flatten(1), seen_before], 1)


def assign(index, value):
    return lambda x: x.__setitem__(index, value(x))


def order(x):
    return x.argsort(-1)


# Functions of `[rows, 4, 6]`.
FUNCTIONS = {
    "arithmetic": lambda x: [
        *(
            1 - x,
            torch.add(x, x[:, :1], alpha=2),
            torch.sub(x, 2, alpha=3),
            2 / (x * x + 1),
            -x,
            2 ** x.tanh(),
        ),
        *(
            x**2,
            x**3,
            (x.abs() + 1) ** -0.5,
            x % 0.7,
            x.fmod(0.7),
            x.detach() // 0.7,
            x.lerp(x[:, :1], 0.3),
            x.square(),
        ),
        *(x.div(0.7, rounding_mode=mode) for mode in ("floor", "trunc")),
    ],
    "functions": lambda x: [
        *(
            getattr(x.tanh() / 2, name)()
            for name in ("exp", "expm1", "log1p", "sinh", "cosh", "tan", "asin", "atanh")
        ),
        *(
            getattr(x, name)()
            for name in ("sin", "cos", "atan", "erf", "sign", "floor", "ceil", "round", "trunc")
        ),
        *(getattr(x * x + 1, name)() for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")),
    ],
    "integers": lambda x: [
        *(
            order(x) / 4,
            order(x) * x,
            order(x) * 0.5,
            order(x) // 4,
            (order(x) - 3).div(2, rounding_mode="trunc"),
        ),
        *(
            order(x) > x,
            order(x).exp(),
            (x > 0).sum(1),
            (x > 0) + 1,
            (x > 0) * x,
            order(x).to(torch.uint8) * 100,
        ),
        *(
            ~(x > 0) | (x > 1),
            (x > 0) & (x < 1),
            (x > 0) ^ (x < 1),
            x.long(),
            x.double(),
            order(x).type_as(x),
        ),
    ],
    "activations": lambda x: [
        *(
            f(3 * x)
            for f in (F.hardswish, F.hardsigmoid, F.mish, F.selu, F.logsigmoid, F.softsign, F.relu6, F.glu)
        ),
        *(
            F.celu(x, 2),
            F.softshrink(x),
            F.tanhshrink(x),
            F.threshold(x, 0.1, 2),
            F.prelu(x, torch.arange(4.0)),
        ),
        F.hardswish(x * 1, inplace=True),
    ],
    "ties": lambda x: [
        *((x - x.detach()).clamp(0, 1), x.clamp(max=0.5), x.clamp_min(x[:, :1] - 1), (x - x.detach()).relu()),
        *(
            torch.maximum(x, x.detach()),
            torch.min(x, -x),
            (x - x.detach()).max(1)[0],
            (x - x.detach()).amax(1),
        ),
        *(F.adaptive_max_pool1d(x - x.detach(), 1), (x - x.detach()).norm(dim=1)),
    ],
    "choices": lambda x: [
        *(torch.where(x > 0, x, 0.5), torch.where(x > 0, 1, 2), x.masked_fill(x[:, :1] > 0, -2), x.isnan()),
        *(x.tril(), x.triu(1), x.nan_to_num(), torch.logical_or(x > 1, x < 0)),
    ],
    "reductions": lambda x: [
        *(
            x.sum((1, 2)),
            x.mean(-1, True),
            x - x.mean(),
            x.amin(1),
            x - x.max(),
            *x.min(-1, True),
            x.argmax(1),
        ),
        *(x.var(1), x.std(-1, unbiased=False), x.var((1, 2), correction=2), x.tanh().prod(1), x.cumsum(1)),
        *(
            x.logsumexp(1),
            x.norm(1, 2),
            F.normalize(x, dim=-1),
            (x > 0).any(1),
            (x > -1).all(2),
            *torch.var_mean(x, 1),
        ),
        *(
            *x.sort(1, descending=True),
            *x.topk(2),
            F.cosine_similarity(x, x.flip(1)),
            x.softmax(1),
            x.log_softmax(1),
        ),
    ],
    "shapes": lambda x: [
        *(x.unflatten(2, (2, -1)), x.movedim(1, 2), x.mT, x[:, :1].expand(-1, 3, -1), x[:, :1].expand_as(x)),
        *(
            x.repeat(1, 2, 1),
            x.repeat_interleave(2, 1),
            x.roll(1, 2),
            *x.unbind(1),
            *x.split(4, 2),
            *x.chunk(3, 1),
        ),
        *(
            *x.split([1, 3], 1),
            x.narrow(2, -3, 2),
            torch.stack([x, order(x)], 2),
            x.unfold(2, 3, 2),
            x[:, None].squeeze(1),
        ),
        *(
            F.pixel_shuffle(x[..., None], 2),
            x.reshape(-1, 6).view_as(x),
            x[:, ::2, -4:-1],
            x.diff(),
            x.diagonal(0, 1, 2),
        ),
    ],
    "padding": lambda x: [
        *(F.pad(x, (1, 2), value=3), F.pad(x, (-1, 2, 1, -2))),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "lookups": lambda x: [
        *(x[:, [2, 0]], x[torch.arange(x.shape[0]), order(x)[:, 0, 0] % 4], x.gather(2, order(x)[:, :3, :2])),
        *(
            x.index_select(1, torch.tensor([3, 3])),
            F.one_hot(order(x), 6),
            x.scatter(2, order(x)[..., :2], 1.0),
        ),
        *(x.scatter(2, order(x), 2 * x), x.scatter_add(2, order(x) // 2, x)),
    ],
    "writes": lambda x: [
        written(x, write)
        for write in (
            assign(np.s_[:, 1], lambda x: x[:, 0] * 2),
            assign(np.s_[..., ::2], lambda x: 3),
            assign(np.s_[:, [1, 2]], lambda x: x[:, :1] + 1),
            lambda x: x.__setitem__(x > 0, 0.5),
            lambda x: x.transpose(1, 2)[:, 2:].mul_(3),
            lambda x: x.narrow(1, 0, 2).zero_(),
            lambda x: x.transpose(1, 2).reshape(-1, 24).add_(1),
            lambda x: x.flatten(1).add_(1).relu_(),
            lambda x: x.masked_fill_(x < 0, 2).clamp_(max=1),
        )
    ],
    "creation": lambda x: [
        *(
            x + torch.eye(4, 6),
            x * torch.linspace(0, 1, 6),
            x + torch.arange(1, 13, 2),
            x + x.new_full((6,), 2),
        ),
        *(
            x + torch.full_like(x, 2),
            x + x.new_zeros(x.shape[0], 1, 1),
            x / x.shape[0],
            x * x.shape[0] ** -0.5,
        ),
        *(x * torch.tensor(2.0), x / x.numel()),
    ],
    "products": lambda x: [
        *(
            x @ x.mT,
            torch.baddbmm(x[..., :4], x, x.mT, beta=0.5, alpha=2),
            torch.einsum("bij,bkj->bik", x, x),
        ),
        *(
            x @ torch.ones(6),
            torch.addmm(torch.ones(2), x[:, 0], torch.ones(6, 2)),
            F.bilinear(x, x, torch.ones(2, 6, 6)),
        ),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(q, k, 2 * k, **options)
        for q, k in [(x.tanh()[:, None].expand(-1, 4, -1, -1), x.tanh().flip(2)[:, None])]
        for options in (
            {"is_causal": True, "enable_gqa": True},
            {"attn_mask": torch.ones(4, 4).tril(-1).bool(), "scale": 0.3},
            {"attn_mask": x[:, None, :, :4].tanh()},
        )
    ],
    "normalization": lambda x: [
        F.rms_norm(x, (6,)),
        F.layer_norm(x, (4, 6)),
        F.group_norm(x, 2),
        F.instance_norm(x),
    ],
    "pooling": lambda x: [
        *(
            F.max_pool1d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool1d(x, 3, 2, 1, True),
            F.adaptive_avg_pool1d(x, 4),
        ),
        *(
            F.avg_pool2d(x[:, None], 3, 2, 1, ceil, count)
            for ceil in (False, True)
            for count in (False, True)
        ),
        *(
            F.avg_pool2d(x[:, None], 2, divisor_override=3),
            F.max_pool2d(x[:, None], 3, ceil_mode=True),
            F.max_pool2d(x, 2),
        ),
        *(F.adaptive_avg_pool2d(x[:, None], (3, 7)), F.adaptive_max_pool2d(x[:, None], (3, 2))),
    ],
    "resizing": lambda x: [
        *(F.interpolate(x, 9, mode=mode) for mode in ("nearest", "nearest-exact", "linear")),
        *(
            F.interpolate(x[:, None], scale_factor=f, mode=mode)
            for f in (2, 1.6)
            for mode in ("nearest", "bilinear")
        ),
        F.interpolate(x[:, None], (7, 3), mode="bilinear", align_corners=True),
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert_converts(scaled(FUNCTIONS[name]), floats(5, 4, 6), floats(1, 4, 6))


# Layers for `[rows, 4, 6]`, and then for `[rows, 4, 6, 6]`.
LAYERS = {
    "sequences": lambda: [
        nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2),
        nn.Conv1d(4, 2, 3, padding=1, padding_mode="circular"),
        nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2),
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        nn.BatchNorm1d(4, affine=False, track_running_stats=False),
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2)),
        nn.RMSNorm(6),
        nn.PReLU(),
    ],
    "recurrent": lambda: [
        nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
        nn.GRU(6, 3, 2, bias=False, batch_first=True),
        nn.RNN(6, 3, batch_first=True),
        nn.RNN(6, 3, nonlinearity="relu"),
    ],
    "images": lambda: [
        nn.Conv2d(4, 8, (3, 2), (2, 1), (1, 0), groups=4),
        nn.Conv2d(4, 2, 2, padding="same", dilation=3),
        nn.ConvTranspose2d(4, 2, 3, (2, 3), 1, (1, 0), dilation=2),
        nn.BatchNorm2d(4, momentum=None),
        nn.GroupNorm(4, 4),
        nn.Upsample(scale_factor=2),
    ],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    def apply(x, layers):
        return [y[0] if isinstance(y, tuple) else y for y in (layer(x) for layer in layers)]

    torch.manual_seed(0)
    shape = (4, 6, 6) if name == "images" else (4, 6)
    assert_converts(scaled(apply, layers=nn.ModuleList(LAYERS[name]())), floats(5, *shape), floats(1, *shape))


def test_cells():
    def apply(x, lstm, gru):
        return [*lstm(x[:, 1], lstm(x[:, 0])), gru(x[:, 1], gru(x[:, 0]))]

    torch.manual_seed(0)
    assert_converts(scaled(apply, lstm=nn.LSTMCell(6, 3), gru=nn.GRUCell(6, 3)), floats(5, 4, 6))


def drop_path(x):
    return x * x.new_empty(x.shape[0], 1).bernoulli_(0.8).div_(0.8)


def attention_dropout(x):
    """Each query weighs each of 50 keys by 1/50, and the values show the weights."""
    queries = x[:, None, :, None]
    mask = torch.ones(50, 50, dtype=torch.bool)
    return 50 * F.scaled_dot_product_attention(queries, queries, torch.eye(50), mask, dropout_p=0.2)[:, 0, 0]


@pytest.mark.parametrize(
    ("function", "mean", "deviation"),
    [
        (lambda x: x + 2 * torch.randn_like(x), 1, 2),
        (lambda x: torch.rand(x.shape) - torch.rand_like(x), 0, 6**-0.5),
        (
            lambda x: torch.empty_like(x).uniform_(1, 3) + torch.empty_like(x).normal_(1, 0.1),
            3,
            (1 / 3 + 0.01) ** 0.5,
        ),
        (lambda x: torch.bernoulli(0.2 * x.abs().clamp(max=1)), 0.2, 0.4),
        (drop_path, 1, 0.5),
        (attention_dropout, 1, 0.5),
    ],
)
def test_random_draws_follow_the_key(function, mean, deviation):
    batch = {"x": np.ones((400, 50), np.float32), "y": np.zeros(400, np.int32)}
    model = adopt(Net(lambda net, x: function(x)), batch["x"])
    assert model.converted, model.description
    first, again, other = (
        model.forward(model.initial_weights, batch, training=True, key=key).predictions for key in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06)
