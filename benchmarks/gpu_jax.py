"""Four models of `paper_models.py` written by hand in JAX, and a round that trains all clients under `vmap`.

The weights are a dict with PyTorch's names. Kernels and matrices are transposed to the layouts of JAX.
"""

import jax
import jax.numpy as jnp
import numpy as np


def from_torch(module):
    def own_layout(name, x):
        if x.ndim == 4:
            return x.transpose(2, 3, 1, 0)
        return x.T if x.ndim == 2 and name not in ("embed.weight", "positions") else x

    return {name: own_layout(name, x.detach().numpy()) for name, x in module.named_parameters()}


def linear(w, name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def conv(w, name, x, stride=1, padding=0):
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, w[f"{name}.weight"], (stride, stride), [(padding, padding)] * 2, dimension_numbers=layouts
    )


def normalized(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5)


def group_norm(w, name, x):
    groups = normalized(x.reshape(*x.shape[:3], 2, -1), (1, 2, 4))
    return groups.reshape(x.shape) * w[f"{name}.weight"] + w[f"{name}.bias"]


def layer_norm(w, name, x):
    return normalized(x, -1) * w[f"{name}.weight"] + w[f"{name}.bias"]


def cifar_cnn(w, x):
    x = jax.nn.relu(conv(w, "0", x) + w["0.bias"])
    x = jax.nn.relu(conv(w, "2", x) + w["2.bias"])
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return linear(w, "8", jax.nn.relu(linear(w, "6", x.transpose(0, 3, 1, 2).reshape(len(x), -1))))


def resnet18_gn(w, x):
    x = jax.nn.relu(group_norm(w, "1", conv(w, "0", x, padding=1)))
    for block in range(3, 11):
        stride = 2 if f"{block}.shortcut.0.weight" in w else 1
        y = jax.nn.relu(group_norm(w, f"{block}.body.1", conv(w, f"{block}.body.0", x, stride, 1)))
        y = group_norm(w, f"{block}.body.4", conv(w, f"{block}.body.3", y, padding=1))
        if stride == 2:
            x = group_norm(w, f"{block}.shortcut.1", conv(w, f"{block}.shortcut.0", x, stride))
        x = jax.nn.relu(x + y)
    return linear(w, "13", x.mean((1, 2)))


def transformer(w, tokens):
    x = w["embed.weight"][tokens] + w["positions"]
    for block in (f"blocks.{i}" for i in range(4)):
        qkv = linear(w, f"{block}.qkv", layer_norm(w, f"{block}.first", x)).reshape(*x.shape[:2], 3, 4, -1)
        attended = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2])
        x = x + linear(w, f"{block}.out", attended.reshape(x.shape))
        hidden = linear(w, f"{block}.up", layer_norm(w, f"{block}.second", x))
        x = x + linear(w, f"{block}.down", jax.nn.gelu(hidden, approximate=False))
    return linear(w, "head", x.mean(1))


def lstm(w, layer, x):
    def cell(carry, projected):
        h, c = carry
        i, f, g, o = jnp.split(projected + h @ w[f"lstm.weight_hh_l{layer}"], 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    projected = x @ w[f"lstm.weight_ih_l{layer}"] + w[f"lstm.bias_ih_l{layer}"] + w[f"lstm.bias_hh_l{layer}"]
    zeros = jnp.zeros((x.shape[1], projected.shape[-1] // 4))
    return jax.lax.scan(cell, (zeros, zeros), projected)[1]


def char_lstm(w, tokens):
    x = lstm(w, 1, lstm(w, 0, w["embed.weight"][tokens.T]))
    return linear(w, "head", linear(w, "project", x)).swapaxes(0, 1)


MODELS = {model.__name__: model for model in (cifar_cnn, resnet18_gn, transformer, char_lstm)}


def padded(task):
    """The images or tokens, labels and masks as `[clients, steps, batch, ...]`."""

    def pad(a):
        out = np.zeros((task.batches * task.batch_size, *a.shape[1:]), a.dtype)
        out[: len(a)] = a
        return out.reshape(task.batches, task.batch_size, *a.shape[1:])

    rows = [
        (pad(x.transpose(0, 2, 3, 1) if x.ndim == 4 else x), pad(y), pad(np.ones(len(y), np.float32)))
        for x, y in task.client_examples()
    ]
    return [np.stack(column) for column in zip(*rows)]


def fed_avg_round(model, learning_rate):
    def loss(w, x, y, mask):
        picked = jnp.take_along_axis(jax.nn.log_softmax(model(w, x)), y[..., None], -1)
        return -jnp.sum(picked.reshape(len(y), -1).mean(1) * mask) / mask.sum()

    def sgd(w, batch):
        return jax.tree.map(lambda a, g: a - learning_rate * g, w, jax.grad(loss)(w, *batch)), None

    @jax.jit
    def next_round(w, data):
        trained = jax.vmap(lambda batches: jax.lax.scan(sgd, w, batches)[0])(data)
        return jax.tree.map(lambda a: a.mean(0), trained)  # All clients are of one size.

    return next_round
