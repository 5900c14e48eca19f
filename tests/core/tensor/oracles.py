"""What `ft.ops` should give, in the plainest NumPy."""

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
