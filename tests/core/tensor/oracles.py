"""What `ft.ops` should give, in the plainest NumPy."""

import math

import numpy as np


def _windows(x, sizes, steps, padding):
    """The shape of the result, and for each of its positions the cells of the window that lie inside `x`."""
    counts, befores = [], []
    for length, size, step in zip(x.shape[1:3], sizes, steps):
        count = -(-length // step) if padding == "same" else max(0, (length - size) // step + 1)
        counts.append(count)
        befores.append(max(0, (count - 1) * step + size - length) // 2 if padding == "same" else 0)

    def cells(row, column):
        for i, j in np.ndindex(*sizes):
            r, c = row * steps[0] + i - befores[0], column * steps[1] + j - befores[1]
            if 0 <= r < x.shape[1] and 0 <= c < x.shape[2]:
                yield i, j, x[:, r, c]

    return (len(x), *counts), [(row, column, list(cells(row, column))) for row, column in np.ndindex(*counts)]


def conv2d(x, kernel, steps, padding):
    shape, windows = _windows(x, kernel.shape[:2], steps, padding)
    out = np.zeros((*shape, kernel.shape[3]), np.result_type(x, kernel))
    for row, column, cells in windows:
        out[:, row, column] = sum(pixels @ kernel[i, j] for i, j, pixels in cells)
    return out


def grouped_conv1d(x, kernel, step, gap, groups):
    """With "same" padding. A dilated kernel is one with zeros between its cells."""
    spread = np.zeros(((len(kernel) - 1) * gap + 1, 1, *kernel.shape[1:]), kernel.dtype)
    spread[::gap, 0] = kernel
    pairs = zip(np.split(x[:, :, None], groups, -1), np.split(spread, groups, -1))
    return np.concatenate([conv2d(*pair, (step, 1), "same") for pair in pairs], -1)[:, :, 0]


def conv2d_transpose(x, kernel, step):
    """With a window that is as large as the steps, each pixel becomes a tile."""
    tiles = np.einsum("nhwc,ijfc->nhiwjf", x, kernel)
    return tiles.reshape(len(x), x.shape[1] * step, x.shape[2] * step, kernel.shape[2])


def attention(query, key, value, bias=0):
    weights = np.exp(query @ key.mT / math.sqrt(query.shape[-1]) + bias)
    return weights / weights.sum(-1, keepdims=True) @ value


def erf(x):
    return np.array([math.erf(number) for number in x], x.dtype)


def pool2d(reduce, x, sizes, steps, padding):
    shape, windows = _windows(x, sizes, steps, padding)
    out = np.zeros((*shape, x.shape[3]), reduce(np.ones(1, x.dtype)).dtype)
    for row, column, cells in windows:
        out[:, row, column] = reduce([pixels for _, _, pixels in cells], axis=0)
    return out


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def added_at(x, index, values):
    x = x.copy()
    np.add.at(x, index, np.asarray(values, x.dtype))
    return x


def scan(step, state, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        state, y = step(state, x)
        ys.append(y)
    if not ys:
        y = np.asarray(step(state, np.zeros(xs.shape[1:], xs.dtype))[1])
        return state, np.zeros((0, *y.shape), y.dtype)
    return state, np.stack(ys[::-1] if reverse else ys)
